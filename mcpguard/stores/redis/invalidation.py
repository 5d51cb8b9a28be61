"""Synchronization of one process's local cache with the invalidations of all processes.

Redis holds the time of each tag's last invalidation. Reading an entry waits for a new synchronization, and reading a
generation accepts one from within a short lease. An idle process therefore sends nothing. Pub/Sub or a blocking read
could not replace this, because a stalled connection is indistinguishable from one without invalidations.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Sequence
from itertools import batched

from ..base import MAX_GENERATION_LAG, CacheBackend, StoreError
from .availability import AvailabilityMonitor, is_running
from .client import LUA_RUN_ID, RedisClient

logger = logging.getLogger("mcpguard")

GLOBAL_TAG = -1
"""The tag that every entry has."""
CACHE_TIMEOUT = 0.2
"""Maximum time, in seconds, that a request waits for one cache operation in Redis."""

# KEYS: a sorted set of tags, scored by invalidation time in microseconds. ARGV: the latest time that the process
# has seen, then the tags to invalidate. Times strictly increase. The script invalidates the global tag if Redis may
# have lost an invalidation: it has restarted, changed its role, or rejected a write. The first ZADD is unconditional,
# so a server that would reject another process's invalidation does not renew this process's lease either.
_SYNC_SCRIPT = f"""
local time, last_seen = redis.call('TIME'), tonumber(ARGV[1])
local latest = tonumber(redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2] or 0)
local now = string.format('%.0f', math.max(time[1] * 1000000 + time[2], latest + 1, last_seen + 1))
local errors = tostring(redis.pcall('INFO', 'errorstats'))
local epoch = {LUA_RUN_ID} .. (tostring(redis.pcall('INFO', 'replication')):match('master_replid:%w+') or '')
for _, name in ipairs({{'OOM', 'READONLY', 'NOREPLICAS', 'MISCONF'}}) do
    epoch = epoch .. (errors:match(name .. ':count=%d+') or '')
end
if redis.call('ZADD', KEYS[1], 0, epoch) == 1 or latest < last_seen then
    redis.call('DEL', KEYS[1])
    redis.call('ZADD', KEYS[1], 0, epoch, now, {GLOBAL_TAG})
end
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], now, ARGV[i]) end
if redis.call('TTL', KEYS[1]) < 6 * 86400 then redis.call('EXPIRE', KEYS[1], 7 * 86400) end
return table.concat(redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], '+inf', 'WITHSCORES'), ' ')
"""


class InvalidationSynchronizer:
    """Publish this process's invalidations to `redis_key`, and apply those of all processes to `local_cache`."""

    def __init__(self, url: str, redis_key: str, local_cache: CacheBackend) -> None:
        self._client = RedisClient(url, max_connections=1, timeout=CACHE_TIMEOUT)
        self._redis_key = redis_key
        self._local_cache = local_cache
        self._monitor = AvailabilityMonitor(
            self._probe_redis, "The cache is disabled until Redis recovers.", self._resume_sharing
        )
        self._lease_expires_at = 0.0
        self._invalidation_times: dict[int, int] = {}
        self._latest_invalidation_time = 0
        self._pending_tags: set[int] = set()
        self._inflight_tags: set[int] = set()
        self._latest_task: asyncio.Task[None] | None = None
        self._has_latest_task_started = False

    def get_shared_generation(self, tags: Sequence[int]) -> int | None:
        """Return the latest invalidation time of `tags`, or None if it is unknown or one is not yet published."""
        if not (self._pending_tags.isdisjoint(tags) and self._inflight_tags.isdisjoint(tags)):
            return None
        return max(self._invalidation_times.get(tag, 0) for tag in tags) or None

    async def ensure_synchronized(self) -> bool:
        """Renew the lease if it has expired. Return False if Redis is unavailable."""
        return time.monotonic() < self._lease_expires_at or await self.wait_for_sync()

    async def publish_invalidation(self, tags: Sequence[int]) -> None:
        """Invalidate `tags` locally and in Redis. If Redis is unavailable, they are published after it recovers."""
        self._pending_tags.update(tags)
        await self._local_cache.invalidate(tags)
        await self.wait_for_sync()

    async def aclose(self) -> None:
        """Stop the background tasks, and make a last attempt to publish the pending invalidations."""
        if self._latest_task is not None and is_running(self._latest_task):
            await asyncio.wait([self._latest_task])
        await self._monitor.aclose()
        if self._pending_tags:
            with contextlib.suppress(StoreError):
                await self._sync_invalidations()
        self._lease_expires_at = 0
        await self._client.aclose()

    async def wait_for_sync(self) -> bool:
        """Wait for a synchronization that starts after this call. Return False if Redis is unavailable."""
        if await self._monitor.check_availability():
            await asyncio.wait([self._schedule_sync()])
        return not self._monitor.is_degraded

    def _schedule_sync(self) -> asyncio.Task[None]:
        """Return a task that has not yet sent its command. Concurrent callers share it."""
        task = self._latest_task if is_running(self._latest_task) else None
        if task is None or self._has_latest_task_started:
            self._has_latest_task_started = False
            task = self._latest_task = asyncio.create_task(self._run_sync(task), context=contextvars.Context())
        return task

    async def _run_sync(self, previous_task: asyncio.Task[None] | None) -> None:
        if previous_task is not None:
            await asyncio.wait([previous_task])
        self._has_latest_task_started = True
        if self._monitor.is_degraded:
            return
        started_at = time.monotonic()
        try:
            await self._sync_invalidations()
            self._lease_expires_at = started_at + MAX_GENERATION_LAG
        except StoreError as error:
            self._lease_expires_at = 0
            self._monitor.record_failure(error)

    async def _probe_redis(self) -> None:
        # Another process may have failed to publish an invalidation during the outage, and may have exited since.
        self._pending_tags.add(GLOBAL_TAG)
        await self._sync_invalidations()

    def _resume_sharing(self) -> None:
        logger.warning("The cache is shared through Redis again.")
        if self._pending_tags:
            self._schedule_sync()

    async def _sync_invalidations(self) -> None:
        """Publish the pending tags, and apply all invalidations since the previous synchronization."""
        tags = self._inflight_tags = self._pending_tags
        self._pending_tags = set()
        try:
            reply = await self._client.run_script(
                _SYNC_SCRIPT, [self._redis_key], self._latest_invalidation_time, *tags
            )
            new_times = {int(tag): int(float(score)) for tag, score in batched(reply.split(), 2, strict=True)}
            tags.clear()
        except ValueError, OverflowError:
            raise StoreError(f"Redis: the key {self._redis_key} holds invalid data; delete it") from None
        finally:
            self._pending_tags |= tags
        if new_times:
            self._invalidation_times |= new_times
            self._latest_invalidation_time = max(self._latest_invalidation_time, *new_times.values())
            await self._local_cache.invalidate(list(new_times))
