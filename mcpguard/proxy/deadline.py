"""A timeout that is restarted for every request without creating a timer each time."""

import asyncio
import contextvars
from collections.abc import Callable


class DeadlineTimer:
    """Calls `on_expiry` when its deadline passes. A timer of `loop` that fires earlier is scheduled again."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_expiry: Callable[[], object]) -> None:
        self._loop = loop
        self._on_expiry: Callable[[], object] | None = on_expiry
        self._deadline: float | None = None
        self._handle: asyncio.TimerHandle | None = None

    def restart(self, timeout: float | None) -> None:
        """Set the deadline to `timeout` seconds from now, or clear it for None. It must not precede an earlier one."""
        self._deadline = None if timeout is None else self._loop.time() + timeout
        if self._handle is None:
            self._check_deadline()

    def close(self) -> None:
        """Stop permanently, and release `on_expiry`, which usually refers to this object's owner."""
        self._on_expiry = None
        if self._handle is not None:
            self._handle.cancel()

    def _check_deadline(self) -> None:
        self._handle = None
        if self._deadline is None or self._on_expiry is None:
            return
        if self._loop.time() >= self._deadline:
            self._on_expiry()
        else:
            # With an empty context, the timer keeps no reference to the current request.
            self._handle = self._loop.call_at(self._deadline, self._check_deadline, context=contextvars.Context())
