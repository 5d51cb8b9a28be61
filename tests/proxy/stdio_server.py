"""A stdio server built with the MCP SDK. It serves the protocol revision of its first request."""

import os
from pathlib import Path

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("stdio-server")


@server.tool()
def get_pid() -> int:
    return os.getpid()


@server.tool()
async def report_progress(label: str, context: Context) -> str:
    for step in 1, 2:
        await context.report_progress(step, 2, label)
        await anyio.sleep(0.02)
    return label


@server.tool()
async def wait_for_cancellation(path: str) -> None:
    Path(path).write_text("started")
    try:
        await anyio.sleep_forever()
    finally:
        Path(path).write_text("cancelled")


@server.tool()
async def add_tool(context: Context) -> None:
    server.add_tool(lambda: None, name="added")
    await context.notify_tools_changed()


server.run()
