"""Degraded mode: requests do not wait for a Redis that has failed, and a background probe detects its recovery."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable

from ..base import StoreError

logger = logging.getLogger("mcpguard")

PROBE_INTERVAL = 0.25
"""Time, in seconds, between a failure and the next probe."""


class AvailabilityMonitor:
    """Run `probe` after a failure until it no longer raises `StoreError`, and then call `on_recovery`.

    `failure_message` is logged when degraded mode starts.
    """

    def __init__(
        self, probe: Callable[[], Awaitable[object]], failure_message: str, on_recovery: Callable[[], object]
    ) -> None:
        self.is_degraded = False
        self._probe = probe
        self._failure_message = failure_message
        self._on_recovery = on_recovery
        self._next_probe_at = 0.0
        self._task: asyncio.Task[None] | None = None

    def record_failure(self, error: StoreError) -> None:
        """Enter degraded mode, and start probing."""
        if not self.is_degraded:
            logger.warning("%s %s", self._failure_message, error)
        self.is_degraded, self._next_probe_at = True, time.monotonic() + PROBE_INTERVAL
        if not is_running(self._task):
            self._task = asyncio.create_task(self._probe_until_recovery(), context=contextvars.Context())

    async def check_availability(self) -> bool:
        """Return False in degraded mode."""
        # On a host with one event loop per request, the background probe ends with its loop, so requests must probe.
        if self.is_degraded and not is_running(self._task) and time.monotonic() >= self._next_probe_at:
            self._next_probe_at = time.monotonic() + PROBE_INTERVAL
            await self._run_probe()
        return not self.is_degraded

    async def aclose(self) -> None:
        await cancel_task(self._task)
        self._next_probe_at = 0

    async def _probe_until_recovery(self) -> None:
        while self.is_degraded:
            await asyncio.sleep(PROBE_INTERVAL)
            await self._run_probe()

    async def _run_probe(self) -> None:
        try:
            await self._probe()
        except StoreError as error:
            self.record_failure(error)
        else:
            self.is_degraded = False
            self._on_recovery()


def is_running(task: asyncio.Task[None] | None) -> bool:
    """Return True if `task` is unfinished and belongs to the running event loop."""
    return task is not None and not task.done() and task.get_loop() is asyncio.get_running_loop()


async def cancel_task(task: asyncio.Task[None] | None) -> None:
    """Cancel `task` and wait for it, if it is running."""
    if task is not None and is_running(task):
        task.cancel()
        await asyncio.wait([task])
