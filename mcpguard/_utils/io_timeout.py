"""A timeout that measures a peer's delay, not the event loop's."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_TICK_INTERVAL = 0.01
_LATE_TICK_COST = 0.001
"""The time that a late tick counts as. It is not zero, so that the timeout also expires under constant lag."""


@contextlib.asynccontextmanager
async def io_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout(seconds)`, but exclude the time during which the event loop is blocked.

    A blocked loop cannot read a reply that has arrived, so `asyncio.timeout` would expire although the peer responded.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def process_tick(remaining: float, scheduled_at: float) -> None:
        nonlocal timer
        now = loop.time()
        elapsed = now - scheduled_at
        remaining -= elapsed if elapsed < 2 * _TICK_INTERVAL else _LATE_TICK_COST
        if remaining > 0:
            timer = loop.call_later(_TICK_INTERVAL, process_tick, remaining, now)
        else:
            timeout.reschedule(now)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(_TICK_INTERVAL, process_tick, seconds, loop.time())
        try:
            yield
        finally:
            timer.cancel()
