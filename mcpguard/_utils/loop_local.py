"""A value for each event loop, for objects such as connections that work only in the loop that created them."""

import asyncio
from collections.abc import Callable


class LoopLocal[T]:
    """Call `factory` once in each event loop that asks for the value. The values of closed loops are discarded."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: dict[asyncio.AbstractEventLoop, T] = {}

    def get_value(self) -> T:
        """Return the value of the running loop, and create it if there is none."""
        loop = asyncio.get_running_loop()
        if loop not in self._values:
            for closed_loop in [other for other in self._values.copy() if other.is_closed()]:
                self._values.pop(closed_loop, None)
            self._values[loop] = self._factory()
        return self._values[loop]

    def pop_value(self) -> T | None:
        """Remove and return the value of the running loop, if it has one."""
        return self._values.pop(asyncio.get_running_loop(), None)
