"""The `mcpguard serve` command: protect an ASGI app, or an HTTP server in any language, without changing its code."""

from .command import serve

__all__ = ["serve"]
