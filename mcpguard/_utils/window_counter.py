"""In-memory fixed-window counting."""

import time

import msgspec
from cachetools import LRUCache


class Window(msgspec.Struct, gc=False):
    """The mutable count for one key, valid until the Unix time `ends_at`."""

    count: int
    ends_at: float


class FixedWindowCounter[K]:
    """Keep a window for each of at most `max_keys` keys, and evict the least recently used."""

    def __init__(self, max_keys: int) -> None:
        self._windows = LRUCache[K, Window](max_keys)

    def get_window(self, key: K, duration: float) -> Window:
        """Return the current window for `key`. If there is none, start one that lasts `duration` seconds."""
        now = time.time()
        try:
            window = self._windows[key]
        except KeyError:
            window = self._windows[key] = Window(0, now + duration)
        if window.ends_at <= now:
            window.count, window.ends_at = 0, now + duration
        return window
