"""The `mcpguard call` command: send one request to an MCP server, using the stored login and the client cache."""

from .command import call

__all__ = ["call"]
