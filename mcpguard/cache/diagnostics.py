"""Telling the operator why results are not cached."""

import logging

from cachetools import LRUCache

from .directives import NotCachedReason

logger = logging.getLogger("mcpguard")

_MAX_ENTRIES = 1024
_FIXES = {
    NotCachedReason.NO_TTL: "no stateless result from the server has a positive ttlMs. Give it a cache hint, or add "
    '[cache.hints."{method}"] with ttl = "60s" to the policy (`hints` in a client)',
    NotCachedReason.TOO_LARGE: "it is over an eighth of the cache. Increase the cache setting `max_size`",
}


class NotCachedLog:
    """Log each fixable reason once per method, at `level`, and remember the last reason for each request."""

    def __init__(self, level: int) -> None:
        self._level = level
        self._logged: set[tuple[str | None, NotCachedReason]] = set()
        self._last_reasons = LRUCache[bytes, NotCachedReason | None](_MAX_ENTRIES)

    def get_last_reason(self, base_key: bytes, default: NotCachedReason | None) -> NotCachedReason | None:
        return self._last_reasons.get(base_key, default)

    def record_reason(self, base_key: bytes, method: str | None, reason: NotCachedReason | None) -> None:
        self._last_reasons[base_key] = reason
        if reason in _FIXES and method != "server/discover" and (method, reason) not in self._logged:
            self._logged.add((method, reason))
            logger.log(self._level, "A %s result is not cached: %s.", method, _FIXES[reason].format(method=method))
