"""Fail-fast behaviour for a dependency that has timed out."""

import math
import time
from collections.abc import Callable


class CircuitBreaker:
    """Stay open for `cooldown` seconds after each recorded failure, as measured by `clock`."""

    def __init__(self, cooldown: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._cooldown = cooldown
        self._clock = clock
        self._open_until = -math.inf

    @property
    def is_open(self) -> bool:
        """True while callers should fail immediately instead of waiting for the dependency."""
        return self._clock() < self._open_until

    def record_failure(self) -> None:
        """Open the breaker, starting now."""
        self._open_until = self._clock() + self._cooldown
