"""Apps for `mcpguard serve` to import."""

import asyncio
import atexit
import os

from mcp.server import MCPServer

from mcpguard import Guard, current_principal

server = MCPServer("served", log_level="WARNING")

atexit.register(print, "exit handlers ran", flush=True)


@server.tool()
async def whoami(delay: float = 0) -> str:
    print("whoami started", flush=True)
    await asyncio.sleep(delay)
    return f"{current_principal().subject} {os.getpid()}"


app = server.streamable_http_app()
guarded_app = Guard(app, resource="http://127.0.0.1:1/mcp", issuer="http://127.0.0.1:1")


def create_app():
    return app


async def timeout_app(scope, receive, send):
    if scope["type"] == "http":
        raise TimeoutError


async def websocket_app(scope, receive, send):
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": (await receive())["text"]})
