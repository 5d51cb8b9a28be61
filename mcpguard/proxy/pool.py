"""The idle connections to one upstream, in one event loop."""

import asyncio
import contextvars
import functools
import ssl
from collections import deque

from ..oauth.urls import split_url
from ..wire.errors import BadGateway, Reason
from .connection import Connection

CONNECT_TIMEOUT = 5
# Common servers close an idle connection after 2 to 5 seconds, and a request that fails on one is not retried.
KEEPALIVE_TIMEOUT = 1.5


class ConnectionPool:
    """Opens connections to the host of `url`, without a limit: with one, open streams would block other requests."""

    def __init__(self, url: str) -> None:
        parts = split_url(url)
        self.loop = asyncio.get_running_loop()
        self._host = parts.hostname or ""
        self._uses_tls = parts.scheme == "https"
        self._port = parts.port or (443 if self._uses_tls else 80)
        self._idle_connections = deque[Connection]()
        self._expiry_task: asyncio.Task[None] | None = None

    async def acquire_connection(self) -> Connection:
        """Return the most recently used idle connection, or a new one. Raise `BadGateway` if none can be opened."""
        while self._idle_connections:
            connection = self._idle_connections.pop()
            if connection.is_open and self.loop.time() < connection.idle_since + KEEPALIVE_TIMEOUT:
                return connection
            connection.close()
        return await self.open_connection()

    async def open_connection(self) -> Connection:
        tls_context = self._tls_context if self._uses_tls else None
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                _, connection = await self.loop.create_connection(Connection, self._host, self._port, ssl=tls_context)
        except OSError as error:
            log_fields = {"cause": str(error) or "connect timeout"}
            message = "The upstream server is unreachable."
            raise BadGateway(Reason.UPSTREAM_UNREACHABLE, message, log_fields=log_fields) from None
        return connection

    def release_connection(self, connection: Connection) -> None:
        """End the connection's request, and keep the connection if it can be reused."""
        if not connection.end_request():
            connection.close()
            return
        self._idle_connections.append(connection)
        if self._expiry_task is None:
            self._expiry_task = asyncio.create_task(self._expire_connections(), context=contextvars.Context())
            # A loop that shuts down cancels its tasks, so the sockets are closed while that is still possible.
            self._expiry_task.add_done_callback(lambda _: self._close_idle_connections())

    async def aclose(self) -> None:
        if self._expiry_task is not None:
            self._expiry_task.cancel()
            await asyncio.wait([self._expiry_task])

    @functools.cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def _expire_connections(self) -> None:
        connections = self._idle_connections
        while connections:
            await asyncio.sleep(KEEPALIVE_TIMEOUT)
            while connections and self.loop.time() > connections[0].idle_since + KEEPALIVE_TIMEOUT:
                connections.popleft().close()

    def _close_idle_connections(self) -> None:
        self._expiry_task = None
        while self._idle_connections:
            self._idle_connections.pop().close()
