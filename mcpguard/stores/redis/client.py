"""A Redis client with connections per event loop, a timeout, and `StoreError` for every failure."""

import asyncio
import contextlib
import copy
import functools
import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from redis.exceptions import (
    MovedError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisClusterException,
    RedisError,
)

from ..._utils.circuit_breaker import CircuitBreaker
from ..._utils.io_timeout import io_timeout
from ..._utils.loop_local import LoopLocal
from ...policy.store import parse_redis_url
from ..base import StoreError
from .replication import execute_replicated_command
from .topology import RedisConnections

KEY_PREFIX = "mcpguard:1"
"""The prefix of every Redis key, or of its hash tag. The number is the version of the stored format."""

LUA_RUN_ID = "'run ' .. (string.match(tostring(redis.pcall('INFO', 'server')), 'run_id:(%w+)') or '')"
"""A Lua expression for a string that changes when Redis restarts or fails over."""

_MIN_CONNECT_TIMEOUT = 1.0

type _Argument = bytes | str | int


class RedisOutOfMemory(StoreError):
    """Redis rejected a write because it has reached `maxmemory`."""


class _LoopState:
    """What a `RedisClient` keeps for one event loop. A connection works only on the loop that opened it."""

    def __init__(self, max_connections: int) -> None:
        self.semaphore = asyncio.Semaphore(max_connections)
        self.connections: RedisConnections | None = None
        self.is_connected = False
        self._finalizer: AsyncGenerator[None] | None = None

    async def register_finalizer(self) -> None:
        """Arrange for the connections to close when the loop shuts down."""
        if self._finalizer is None:
            self._finalizer = self._close_at_shutdown()
            await anext(self._finalizer)

    async def close_connections(self) -> None:
        connections, self.connections, self.is_connected = self.connections, None, False
        if connections is not None:
            await connections.aclose()

    async def _close_at_shutdown(self) -> AsyncGenerator[None]:
        # `asyncio.run` finalizes suspended async generators before it closes the loop.
        try:
            yield
        finally:
            await self.close_connections()


class RedisClient:
    """Send commands to the deployment at `url`. All keys of one command must have the same hash slot.

    `timeout` excludes event loop lag and the wait for one of the `max_connections`. After a command has exceeded it,
    all commands fail immediately for the same duration.
    """

    def __init__(self, url: str, *, max_connections: int = 16, timeout: float = 1.0) -> None:
        self._address = parse_redis_url(url)
        self._timeout = timeout
        self._breaker = CircuitBreaker(cooldown=timeout)
        self._states = LoopLocal(lambda: _LoopState(max_connections))

    async def execute_command(self, *command: _Argument) -> Any:
        """Return the reply to `command`. Raise `StoreError` if it fails or times out."""
        return await self._send_command(lambda redis: redis.execute_command(*command))

    async def run_script(self, source: str, keys: list[str], *arguments: _Argument) -> Any:
        """Run the Lua script `source`. Raise `StoreError` if it fails or times out."""
        return await self._send_command(lambda redis: _evaluate_script(redis, source, len(keys), *keys, *arguments))

    async def run_replicated_script(self, source: str, keys: list[str], *arguments: _Argument) -> Any:
        """Like `run_script`, but also raise `StoreError` if the reply is not 0 and no replica acknowledges it."""
        command = "EVAL", source, len(keys), *keys, *arguments
        return await self._send_command(lambda redis: execute_replicated_command(redis, keys[0], command))

    async def aclose(self) -> None:
        if state := self._states.pop_value():
            await state.close_connections()

    async def _send_command(self, execute: Callable[[Any], Awaitable[Any]]) -> Any:
        state = self._states.get_value()
        await state.register_finalizer()
        async with state.semaphore:
            while True:
                if self._breaker.is_open:
                    raise StoreError(f"Redis: a recent command timed out after {self._timeout:g} s")
                connections = state.connections = state.connections or RedisConnections(self._address)
                # The first command may need a TLS handshake and a cluster's topology.
                timeout = self._timeout if state.is_connected else max(self._timeout, _MIN_CONNECT_TIMEOUT)
                try:
                    primary = await connections.discover_primary()
                    async with io_timeout(timeout):
                        reply = await execute(await connections.get_redis())
                    # A primary that is being replaced has outdated data, and will discard its latest writes.
                    if await connections.discover_primary() != primary:
                        raise ConnectionError("the primary was replaced during the command")
                except MovedError:
                    # The URL names one node of a cluster. The command was not executed, so it can be sent again.
                    self._address = copy.replace(self._address, topology="cluster")
                    await self._replace_connections(state, connections)
                except TimeoutError as error:
                    self._breaker.record_failure()
                    await self._replace_connections(state, connections)
                    raise StoreError(f"Redis: the command timed out after {timeout:g} s") from error
                except (RedisError, RedisClusterException, OSError) as error:
                    if isinstance(error, ReadOnlyError):
                        await self._replace_connections(state, connections)
                    error_type = RedisOutOfMemory if isinstance(error, OutOfMemoryError) else StoreError
                    raise error_type(f"Redis: {error}") from error
                else:
                    if not state.is_connected:
                        connections.remember_cluster_nodes()
                    state.is_connected = state.connections is connections
                    return reply

    async def _replace_connections(self, state: _LoopState, connections: RedisConnections) -> None:
        """Close `connections`. After a failover, only new ones find the primary."""
        if state.connections is connections:
            await state.close_connections()


async def _evaluate_script(redis: Any, source: str, *arguments: _Argument) -> Any:
    with contextlib.suppress(NoScriptError):
        return await redis.execute_command("EVALSHA", _hash_script(source), *arguments)
    # Unlike SCRIPT LOAD, EVAL goes only to the node that has the keys, and needs no further ACL permission.
    return await redis.execute_command("EVAL", source, *arguments)


@functools.cache
def _hash_script(source: str) -> str:
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
