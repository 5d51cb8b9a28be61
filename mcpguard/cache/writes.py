"""Read-your-own-writes for a cache that many users share.

A user's write must not invalidate a shared entry for everyone. It only increments that user's tag, which every
process can read. A process that sees the tag change hides all earlier entries from that user.

With a backend that needs I/O, writes are not published while the cache is unused. A writer sets one flag and then
reads the other, and so does a process that is about to store a result, so at least one of them notices the other.
"""

import asyncio
import math
import time

import msgspec

from ..stores import CacheBackend
from ..stores.base import MAX_GENERATION_LAG
from .tags import BASELINE_TAG, IN_USE_TAG, UNPUBLISHED_WRITES_TAG, get_failure_tag

NOTIFICATION_DELAY = 0.05
"""Seconds by which a change notification may arrive after the response to the call that caused it."""


class LastWrite(msgspec.Struct, frozen=True, gc=False):
    """When this process learned of a user's last write and last failed write, as `WriteTracker.read_clock` times."""

    write_generation: int | None
    written_at: float
    failure_generation: int | None
    failed_at: float
    notification_deadline: float = -math.inf
    """The `time.monotonic` value by which the notifications that the write caused have arrived."""

    async def wait_for_notifications(self) -> None:
        if (delay := self.notification_deadline - time.monotonic()) > 0:
            await asyncio.sleep(delay)


class WriteTracker:
    """Publish and observe the writes of users through the tags of `backend`."""

    def __init__(self, backend: CacheBackend) -> None:
        self._backend = backend
        self._last_writes: dict[int, LastWrite] = {}
        self._last_time = 0.0
        self._is_in_use = False
        # A flag is set again when the baseline changes, because the backend may have lost it.
        self._in_use_baseline: int | None = None
        self._unpublished_baseline: int | None = None
        self._all_writes_published_at = -math.inf

    def read_clock(self) -> float:
        """Return the Unix time, increased if necessary so that each call returns more than the previous one."""
        self._last_time = max(time.time(), math.nextafter(self._last_time, math.inf))
        return self._last_time

    async def is_cache_in_use(self) -> bool:
        """Return True if any process may have stored a result."""
        if not self._is_in_use:
            is_flag_set = await self._read_flag(IN_USE_TAG)
            if is_flag_set is None:
                return True
            self._is_in_use |= is_flag_set
        return self._is_in_use

    async def must_track_writes(self) -> bool:
        """Like `is_cache_in_use`, but after False, no process stores a result that was requested before this call.

        A backend in memory makes no such promise, because its writes are always published.
        """
        is_in_use = await self.is_cache_in_use()
        if is_in_use or self._backend.is_in_memory:
            return is_in_use
        baseline = await self._backend.get_generation((BASELINE_TAG,))
        if baseline == self._unpublished_baseline:
            return False
        await self._backend.invalidate((UNPUBLISHED_WRITES_TAG,))
        self._unpublished_baseline = baseline
        return await self.is_cache_in_use()

    async def announce_cache_use(self, requested_at: float) -> bool:
        """Make `is_cache_in_use` true in every process. Return whether a result requested then may be stored."""
        self._is_in_use = True
        baseline = await self._backend.get_generation((BASELINE_TAG,))
        if baseline != self._in_use_baseline:
            await self._backend.invalidate((IN_USE_TAG,))
            if await self._read_flag(UNPUBLISHED_WRITES_TAG) is not False:
                self._all_writes_published_at = self.read_clock() + MAX_GENERATION_LAG
            self._in_use_baseline = baseline
        return requested_at > self._all_writes_published_at

    async def record_write(self, user_tag: int, *, has_failed: bool) -> None:
        """Publish that a request which may have changed the user's results has completed."""
        if self._backend.is_in_memory or await self.must_track_writes():
            await self._backend.invalidate((user_tag, get_failure_tag(user_tag)) if has_failed else (user_tag,))
            if self._is_in_use:
                await self.get_last_write(user_tag)  # Otherwise the write would get the time of the next lookup.

    async def get_last_write(self, user_tag: int) -> LastWrite:
        """Return the user's last write. A write in another process gets the time at which this one detects it."""
        generation = await self._backend.get_generation((user_tag,))
        last_write = self._last_writes.get(user_tag)
        if last_write is None:
            baseline = await self._backend.get_generation((BASELINE_TAG,))
            last_write = self._last_writes.setdefault(user_tag, LastWrite(baseline, -math.inf, baseline, -math.inf))
        if last_write.write_generation != generation:
            return await self._observe_write(user_tag, generation)
        return last_write

    async def _observe_write(self, user_tag: int, generation: int | None) -> LastWrite:
        failure_generation = await self._backend.get_generation((get_failure_tag(user_tag),))
        previous, now = self._last_writes[user_tag], self.read_clock()
        failed_at = previous.failed_at if failure_generation == previous.failure_generation else now
        deadline = time.monotonic() + NOTIFICATION_DELAY
        last_write = self._last_writes[user_tag] = LastWrite(generation, now, failure_generation, failed_at, deadline)
        return last_write

    async def _read_flag(self, tag: int) -> bool | None:
        """Return whether any process has incremented `tag`, or None if the backend has failed."""
        generation = await self._backend.get_generation((tag,))
        return None if generation is None else generation != await self._backend.get_generation((BASELINE_TAG,))
