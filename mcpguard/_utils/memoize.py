"""Memoization of pure functions whose arguments come from untrusted clients."""

import sys
from collections.abc import Callable

MAX_CACHE_BYTES = 8 * 2**20
"""The maximum estimated size of the keys that one memoized function retains."""

_MAX_ENTRY_BYTES = MAX_CACHE_BYTES // 100
_ENTRY_OVERHEAD_BYTES = 200


def memoize_bounded[T, *Arguments](function: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Return a memoized `function`, which must be pure and take hashable positional arguments.

    Unlike `functools.lru_cache`, the cache is bounded by the size of its keys instead of their count. It is cleared
    when it reaches `MAX_CACHE_BYTES`, and arguments over 1% of that size are not cached. Exceptions are not cached.
    """

    def call_memoized(*arguments: *Arguments) -> T:
        return cache[arguments]

    cache = _BoundedCache(function)
    return call_memoized


class _BoundedCache[T, *Arguments](dict[tuple[*Arguments], T]):
    """A plain dict without eviction order, because a hit in a cachetools cache takes several times as long."""

    def __init__(self, function: Callable[[*Arguments], T]) -> None:
        self._function = function
        self._total_bytes = 0

    def __missing__(self, arguments: tuple[*Arguments]) -> T:
        result = self._function(*arguments)
        entry_bytes = _ENTRY_OVERHEAD_BYTES + sum(map(sys.getsizeof, arguments))
        if entry_bytes > _MAX_ENTRY_BYTES:
            return result
        if self._total_bytes + entry_bytes > MAX_CACHE_BYTES:
            self.clear()
            self._total_bytes = 0
        self[arguments] = result
        self._total_bytes += entry_bytes
        return result
