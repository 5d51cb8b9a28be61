"""Discovery of the primary through Sentinel.

A former primary accepts writes for seconds after a replica is promoted, and then discards them. Only the Sentinel that
leads a failover knows of it before the promotion, so every Sentinel is queried.
"""

import asyncio
import contextlib
import contextvars
import math
import time
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from ..._utils.io_timeout import io_timeout

MAX_STATE_AGE = 0.05
"""Seconds for which a query's result is used. Sentinel takes at least twice as long to start a promotion."""

_QUERY_TIMEOUT = 0.5
_RETRY_INTERVAL = 1.0
_PROMOTED_STATES = "reconf_slaves", "update_config"


class _ServiceState(NamedTuple):
    """What one Sentinel reports. Of several states, the greatest is the most recent."""

    config_epoch: int
    is_promotion_pending: bool
    primary: tuple[str, int]


class _SentinelNode:
    """One Sentinel. `clients` has one client for each set of credentials that it may accept."""

    def __init__(self, clients: list[Redis], service_name: str) -> None:
        self.state: _ServiceState | None = None
        self.error: Exception | None = None
        self._task: asyncio.Task[None] | None = None
        self._started_at = -math.inf
        self._clients = clients
        self._service_name = service_name

    def start_query(self, min_start_time: float) -> asyncio.Task[None] | None:
        """Return the running query. If there is none, start one, unless the last began after `min_start_time`."""
        if self._task is None and self._started_at < min_start_time:
            self._started_at = time.monotonic()
            self._task = asyncio.create_task(self._update_state(), context=contextvars.Context())
        return self._task

    async def aclose(self) -> None:
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
        for client in self._clients:
            with contextlib.suppress(RedisError, OSError):
                await client.aclose()

    async def _update_state(self) -> None:
        try:
            async with io_timeout(_QUERY_TIMEOUT):
                self.state, self.error = await self._fetch_state(), None
        except (RedisError, OSError) as error:
            self.state, self.error = None, error.with_traceback(None)
        finally:
            self._task = None

    async def _fetch_state(self) -> _ServiceState:
        client: Any = self._clients[0]
        try:
            services = await client.sentinel_masters()
        except AuthenticationError, ResponseError:
            self._clients.reverse()
            client = self._clients[0]
            services = await client.sentinel_masters()
        if (service := services.get(self._service_name)) is None:
            raise ResponseError(f"Sentinel does not monitor the service {self._service_name!r}")
        host, port = service["ip"], service["port"]
        is_promoted = service.get("failover-state") in _PROMOTED_STATES
        if is_promoted:  # SENTINEL MASTERS names the former primary until all replicas are reconfigured.
            host, port = await client.sentinel_get_master_addr_by_name(self._service_name, return_responses=True)
        return _ServiceState(service["config-epoch"], "failover-state" in service and not is_promoted, (host, port))


class PrimaryResolver:
    """Find the primary of `service_name`. `options` are the keyword arguments of the client of each of `nodes`."""

    def __init__(self, nodes: list[tuple[str, int]], service_name: str, options: dict[str, Any]) -> None:
        variants: list[dict[str, Any]] = [options | {"decode_responses": True}]
        if options["password"] is not None:  # A Sentinel without a password rejects AUTH.
            variants.append(variants[0] | {"username": None, "password": None})
        self._nodes = [
            _SentinelNode([Redis(host=host, port=port, **variant) for variant in variants], service_name)
            for host, port in nodes
        ]
        self._last_state: _ServiceState | None = None
        self._is_closed = False

    async def resolve_primary(self) -> tuple[str, int]:
        """Return the primary's address as of at most `MAX_STATE_AGE` ago, or the last known if no Sentinel responds.

        Raises:
            ConnectionError: A failover is in progress, or no Sentinel has named a primary.
        """
        min_start_time = time.monotonic() - MAX_STATE_AGE
        while not self._is_closed and (queries := self._start_queries(min_start_time)):
            await asyncio.wait(queries)
        if self._is_closed:
            raise ConnectionError("the connections to Sentinel are closed")
        state = self._last_state = max((node.state for node in self._nodes if node.state), default=self._last_state)
        if state is None:
            raise ConnectionError(f"no Sentinel named a primary: {[node.error for node in self._nodes]}")
        if state.is_promotion_pending:
            raise ConnectionError("a failover is in progress")
        return state.primary

    async def aclose(self) -> None:
        self._is_closed = True
        for node in self._nodes:
            await node.aclose()

    def _start_queries(self, min_start_time: float) -> list[asyncio.Task[None]]:
        """Return the queries to wait for. A Sentinel that has failed is retried without delaying commands."""
        queries = []
        for node in self._nodes:
            if node.error is not None:
                node.start_query(min_start_time - _RETRY_INTERVAL)
            elif query := node.start_query(min_start_time):
                queries.append(query)
        return queries
