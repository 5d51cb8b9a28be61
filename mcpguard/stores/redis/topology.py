"""Connections to the primary of a single server, a cluster, or a Sentinel deployment."""

import asyncio
import contextlib
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from ...policy.store import RedisAddress
from .sentinel import PrimaryResolver

_discovered_nodes: dict[tuple[tuple[str, int], ...], list[tuple[str, int]]] = {}
"""The nodes of each cluster, by the nodes in its URL."""


class RedisConnections:
    """The connection pools of one event loop. Nothing connects until its first use."""

    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._redis: Redis | RedisCluster | None = None
        self._resolver: PrimaryResolver | None = None
        if address.topology == "sentinel":
            self._resolver = PrimaryResolver(list(address.nodes), address.service_name, _build_options(address))
        self._primary = address.nodes[0]

    def remember_cluster_nodes(self) -> None:
        """Let later connections to the same cluster start at any of its nodes, since those in the URL can fail."""
        if isinstance(self._redis, RedisCluster) and (nodes := self._redis.get_nodes()):
            _discovered_nodes[tuple(self._address.nodes)] = [(node.host, int(node.port)) for node in nodes]

    async def discover_primary(self) -> tuple[str, int]:
        """Return the address to which commands go. With Sentinel, raise `ConnectionError` during a failover."""
        if self._resolver is None:
            return self._primary
        primary = await self._resolver.resolve_primary()
        if primary != self._primary:
            self._primary, previous_redis, self._redis = primary, self._redis, None
            await _close_client(previous_redis)
        return primary

    async def get_redis(self) -> Redis | RedisCluster:
        """Return the client. Raise `RedisError` or `OSError` if a cluster has no responsive node."""
        if self._redis is not None:
            return self._redis
        options = _build_options(self._address)
        if self._address.topology == "cluster":
            nodes = {*self._address.nodes, *_discovered_nodes.get(tuple(self._address.nodes), ())}
            host, port = await _find_responsive_node(nodes, options)
            # A concurrent call may have created the client in the meantime.
            self._redis = self._redis or RedisCluster(host, port, require_full_coverage=False, **options)
        else:
            self._redis = Redis(host=self._primary[0], port=self._primary[1], db=self._address.database, **options)
        return self._redis

    async def aclose(self) -> None:
        self.remember_cluster_nodes()
        await _close_client(self._redis)
        await _close_client(self._resolver)


def _build_options(address: RedisAddress) -> dict[str, Any]:
    # A command is never sent again after a connection error, because the server may have executed it.
    options = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "ssl": address.uses_tls, **address.tls_options}
    # redis-py's `socket_timeout` would count event loop lag, so the caller applies the only timeout.
    options |= {"socket_timeout": None, "socket_connect_timeout": None}
    return options | {"username": address.username, "password": address.password}


async def _find_responsive_node(nodes: set[tuple[str, int]], options: dict[str, Any]) -> tuple[str, int]:
    """Return the first of `nodes` to respond. redis-py tries them in sequence, so a hung node would block it."""

    async def ping_node(host: str, port: int) -> tuple[str, int]:
        async with Redis(host=host, port=port, **options) as redis:
            await redis.ping()
        return host, port

    tasks = [asyncio.create_task(ping_node(*node)) for node in nodes]
    try:
        for ping in asyncio.as_completed(tasks):
            with contextlib.suppress(RedisError, OSError):
                return await ping
        return tasks[0].result()  # Every task has failed, so this raises an error.
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _close_client(client: Redis | RedisCluster | PrimaryResolver | None) -> None:
    if client is not None:
        with contextlib.suppress(RedisError, OSError):
            await client.aclose()
