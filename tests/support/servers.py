"""Serve ASGI apps with uvicorn on loopback, in the test's event loop."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from mcpguard.testing import loopback_socket, serving


async def wait_until(condition, timeout=10):
    """Poll `condition()` until it is truthy and return its value. Raise TimeoutError after `timeout` seconds."""
    async with asyncio.timeout(timeout):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return result


class LiveServer:
    """A server whose `url` is known before its app is created. Connections fail unless it is serving an app."""

    def __init__(self):
        self._socket = loopback_socket()
        self._server = AsyncExitStack()
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def serve(self, app, **uvicorn_options):
        await self.stop()
        await self._server.enter_async_context(serving(app, self._socket, **uvicorn_options))
        return self

    async def stop(self):
        await self.close()
        self._socket = loopback_socket(self.port)

    async def close(self):
        await self._server.aclose()
        self._socket.close()


@pytest.fixture
async def new_live_server():
    servers = []

    def create_server():
        servers.append(LiveServer())
        return servers[-1]

    yield create_server
    await asyncio.gather(*(live_server.close() for live_server in servers))


@pytest.fixture
def live_server(new_live_server):
    return new_live_server()
