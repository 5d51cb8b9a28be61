"""Cache hints for legacy results. A server that supports both eras sends its hints only in stateless results."""

import time

from cachetools import TTLCache

from ..policy.cache import Hint
from ..wire.constants import OWN_REQUEST_META
from .directives import read_hint
from .keys import CacheLookup
from .sessions import FetchResult

PROBE_TTL = 300
"""Seconds for which a private or absent hint is reused without another stateless request."""

_MAX_ENTRIES = 1024


class HintProber:
    """Learn the hint for a legacy request by repeating it as a stateless request with the same credentials."""

    def __init__(self) -> None:
        self._private_hints = TTLCache[bytes, Hint](_MAX_ENTRIES, PROBE_TTL, time.time)
        self._unhinted = TTLCache[tuple[str, str | None], bool](_MAX_ENTRIES, PROBE_TTL, time.time)

    def clear(self) -> None:
        """Discard all hints, because the server may have been replaced."""
        self._private_hints.clear()
        self._unhinted.clear()

    async def get_hint(self, lookup: CacheLookup, fetch_result: FetchResult) -> Hint | None:
        """Return the server's hint for the request of `lookup`, or None if it has none."""
        request = lookup.request
        if hint := self._private_hints.get(lookup.base_key):
            return hint
        if (lookup.server, request.method) in self._unhinted or (lookup.server, None) in self._unhinted:
            return None
        result = await fetch_result(request.method or "", request.params | {"_meta": request.meta | OWN_REQUEST_META})
        if result is None:
            # A failure for one URI, such as a missing resource, says nothing about the others.
            if request.name is None or await fetch_result("server/discover", {"_meta": OWN_REQUEST_META}) is None:
                self._unhinted[lookup.server, None if request.name else request.method] = True
            return None
        hint = read_hint(result)
        if hint is None:
            self._unhinted[lookup.server, request.method] = True
        elif hint.scope == "private":
            # A public hint is never reused: for another principal, the same request may have a private result.
            self._private_hints[lookup.base_key] = hint
        return hint
