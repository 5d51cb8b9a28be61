"""Sharing the event loop during a long loop whose iterations are short."""

import asyncio
import time

TIME_SLICE = 0.005
"""Seconds after which a loop yields to the event loop."""


class TimeSlice:
    """The time that one task may run before it yields. The first slice starts at construction."""

    __slots__ = ("_deadline",)

    def __init__(self) -> None:
        self._deadline = time.perf_counter() + TIME_SLICE

    async def yield_if_expired(self) -> None:
        """Let other tasks run and start a new slice, if the current one has ended."""
        if time.perf_counter() > self._deadline:
            await asyncio.sleep(0)
            self._deadline = time.perf_counter() + TIME_SLICE
