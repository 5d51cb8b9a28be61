"""Protection of cache entries against a backward step of the system clock.

An entry records the difference between the system clock and the monotonic clock. If that has decreased since, the
system clock has been set back, and the entry's expiry moves back by the same amount.
"""

import functools
import time
from pathlib import Path
lazy import platform

from msgspec.structs import replace

from .base import CacheEntry

_TOLERANCE = 0.25
"""A smaller decrease, in seconds, is ignored, since the two clocks cannot be read atomically."""


def add_clock_reference(entry: CacheEntry) -> CacheEntry:
    """Return `entry` with this machine's current clock offset."""
    return replace(entry, clock_id=_get_clock_id(), clock_offset=time.time() - time.monotonic())


def correct_expiry(entry: CacheEntry) -> CacheEntry:
    """Return `entry`, with an earlier `expires_at` if the system clock was set back after `add_clock_reference`."""
    step = entry.clock_offset + time.monotonic() - time.time()
    if step < _TOLERANCE or entry.clock_id != _get_clock_id():
        return entry
    return replace(entry, expires_at=entry.expires_at - step, clock_offset=entry.clock_offset - step)


@functools.cache
def _get_clock_id() -> str:
    """Return an id that is equal for processes with the same monotonic clock."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return platform.node()
