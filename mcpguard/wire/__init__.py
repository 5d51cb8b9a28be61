"""MCP on the wire: messages, headers, SSE events and errors. Nothing here does I/O."""
