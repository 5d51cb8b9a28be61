"""`StdioProxy`, which serves a stdio MCP server over Streamable HTTP."""

from .app import StdioProxy

__all__ = ["StdioProxy"]
