"""ASGI apps that forward to an HTTP or stdio MCP server, so that `Guard` can protect a server in any language."""

from .stdio import StdioProxy

# It needs the `serve` extra.
lazy from .app import Proxy

__all__ = ["Proxy", "StdioProxy"]
