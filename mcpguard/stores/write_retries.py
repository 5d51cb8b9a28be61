"""Store writes that must not be lost: they are retried in the background until the store recovers."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .._utils.single_flight import SingleFlight
from .base import StoreError

logger = logging.getLogger("mcpguard")

RETRY_INTERVAL = 0.25
DRAIN_TIMEOUT = 10.0
"""Maximum time, in seconds, that a shutdown waits for the store to accept the pending writes."""


class _PendingWrite(NamedTuple):
    function: Callable[[], Awaitable[object]]
    deadline: float


class WriteRetrier:
    """Hold at most one pending write for each key. A write must be idempotent.

    Callers schedule a write only after another store operation has succeeded, so an outage adds no more of them
    than there were requests in progress when it began.
    """

    def __init__(self) -> None:
        self._writes: dict[str, _PendingWrite] = {}
        self._tasks = SingleFlight[str, None]()

    def schedule_write(self, key: str, function: Callable[[], Awaitable[object]], deadline: float) -> None:
        """Call `function` until it raises no `StoreError`, or until the Unix time `deadline`."""
        self._writes[key] = _PendingWrite(function, deadline)
        self._tasks.start_task(key, functools.partial(self._retry_write, key))

    async def flush_write(self, key: str) -> None:
        """Attempt the pending write for `key` now, if there is one. Raise `StoreError` if it fails."""
        if write := self._writes.get(key):
            await write.function()
            if self._writes.get(key) is write:
                del self._writes[key]

    async def drain_writes(self) -> None:
        """Wait up to `DRAIN_TIMEOUT` for the pending writes, and discard those that remain."""
        tasks = [self._tasks.start_task(key, functools.partial(self._retry_write, key)) for key in self._writes]
        if tasks and (unfinished := (await asyncio.wait(tasks, timeout=DRAIN_TIMEOUT))[1]):
            logger.warning("Discarded %d writes, because the store did not recover before shutdown.", len(unfinished))
            self._writes.clear()
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished)

    async def _retry_write(self, key: str) -> None:
        while write := self._writes.get(key):
            if write.deadline <= time.time():
                del self._writes[key]
                logger.warning("A write was discarded, because the store did not recover before it expired.")
                return
            with contextlib.suppress(StoreError):
                await self.flush_write(key)
                continue
            await asyncio.sleep(RETRY_INTERVAL)
