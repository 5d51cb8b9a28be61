"""Serving an ASGI app on loopback, in the current event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.types import ASGIApp
lazy import uvicorn

from ..policy.base import require_extra


def loopback_socket(port: int = 0) -> socket.socket:
    """Bind a socket for `serving`, so that an app's address is known before the app is created.

    Args:
        port: The port on 127.0.0.1. With 0, the operating system chooses a free one.

    Returns:
        The bound socket, which is not yet listening.

    Raises:
        OSError: `port` cannot be bound.
    """
    # asyncio sets TCP_NODELAY only on sockets whose `proto` is IPPROTO_TCP.
    listener = socket.socket(proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("127.0.0.1", port))
    return listener


@contextlib.asynccontextmanager
async def serving(app: ASGIApp, bound: socket.socket | None = None, **options: Any) -> AsyncIterator[str]:
    """Serve `app` with uvicorn in the current event loop, for the duration of an `async with` block.

    Args:
        app: The ASGI app.
        bound: A socket from `loopback_socket`, which is closed on exit. By default, a free port is used.
        **options: Keyword arguments for `uvicorn.Config`.

    Yields:
        The server's base URL.

    Raises:
        PolicyError: The `demo` extra is not installed.
        RuntimeError: The app failed to start.
    """
    require_extra("demo", "uvicorn")
    started = asyncio.Event()

    class EmbeddedServer(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield  # Leave the signal handlers to the host program.

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # If startup fails, uvicorn logs the cause and raises SystemExit, which would end the host program.
            with contextlib.suppress(SystemExit):
                await super().startup(sockets)
            self.should_exit = not self.started
            started.set()

    defaults: dict[str, Any] = {"log_config": None, "access_log": False, "ws": "none", "timeout_graceful_shutdown": 1}
    server = EmbeddedServer(uvicorn.Config(app, interface="asgi3", **defaults | options))
    with bound or loopback_socket() as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        task.add_done_callback(lambda _: started.set())
        try:
            await started.wait()
            if not server.started:
                raise RuntimeError(
                    f"The app failed to start at {url}. An SDK app starts only once, so create one for each use."
                )
            yield url
        finally:
            server.should_exit = True
            await task
