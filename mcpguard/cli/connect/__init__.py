"""The `mcpguard connect` command: a stdio server that forwards to a remote server.

`launcher`, `host` and `snapshot` serve a warm start before the HTTP client is imported, so they import little.
`bridge` then routes each message to `stateless`, or to a session from `legacy` or `emulation`.
"""

from .launcher import connect

__all__ = ["connect"]
