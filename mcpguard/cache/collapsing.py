"""Request collapsing: concurrent cache misses share one upstream request.

Whether a response can be shared is known only when it arrives. The scope of the previous response serves as a
prediction, so that a request is not delayed by a response that it cannot use.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
from cachetools import LRUCache

from .keys import CacheLookup

COLLAPSE_TIMEOUT = 30.0
"""Maximum total time, in seconds, that a request waits for in-flight requests whose response it expects to share."""
UNKNOWN_SCOPE_TIMEOUT = 0.35
"""Maximum time, in seconds, that a request waits for another principal's response that is not known to be public."""
_MAX_PREDICTIONS = 4096

type ResponseScope = Literal["public", "private", "uncacheable"]


class ScopePrediction(msgspec.Struct, frozen=True, gc=False):
    """The predicted scope and `Vary` headers of a response. `scope` is None if there is no prediction."""

    scope: ResponseScope | None = None
    vary: tuple[bytes, ...] = ()


class InflightRequest:
    """The state of an upstream request that other requests can wait for."""

    def __init__(self, tags: tuple[int, ...]) -> None:
        self.tags = tags
        self.completed = asyncio.Event()
        self.is_unshareable = False
        """True if the response was not stored. Waiting for another request would then not help either."""

    def complete(self, *, is_unshareable: bool = False) -> None:
        """Release the waiters. Only the first call has an effect."""
        if not self.completed.is_set():
            self.is_unshareable = is_unshareable
            self.completed.set()


class RequestCollapser:
    """Track the in-flight requests by cache key, and predict the scope of their responses."""

    def __init__(self) -> None:
        self._inflight_by_key: dict[bytes, InflightRequest] = {}
        self._predictions = LRUCache[bytes | tuple[str, str | None], ScopePrediction](_MAX_PREDICTIONS)

    def find_inflight(self, lookup: CacheLookup, elapsed: float) -> tuple[InflightRequest, float] | None:
        """Return a request whose response may serve `lookup`, and the remaining timeout after `elapsed` seconds."""
        prediction = self._predict_scope(lookup)
        if prediction.scope == "uncacheable":
            return None
        public_timeout = {"public": COLLAPSE_TIMEOUT, "private": 0, None: UNKNOWN_SCOPE_TIMEOUT}[prediction.scope]
        candidates = (lookup.partition.private, COLLAPSE_TIMEOUT), (lookup.partition.public, public_timeout)
        for partition_id, timeout in candidates:
            if partition_id is None or elapsed >= timeout:
                continue
            inflight = self._inflight_by_key.get(lookup.build_key(partition_id, prediction.vary))
            if inflight is not None and not inflight.completed.is_set():
                return inflight, timeout - elapsed
        return None

    @contextlib.contextmanager
    def register_inflight(self, lookup: CacheLookup, tags: tuple[int, ...]) -> Iterator[InflightRequest]:
        """Register an upstream request for the duration of the block.

        It replaces any earlier request with the same keys, so that later requests do not wait for one that hangs.
        """
        inflight = InflightRequest(tags)
        keys = lookup.build_variant_keys(self._predict_scope(lookup).vary)
        self._inflight_by_key.update(dict.fromkeys(keys, inflight))
        try:
            yield inflight
        finally:
            inflight.complete()
            for key in keys:
                if self._inflight_by_key.get(key) is inflight:
                    del self._inflight_by_key[key]

    def release_waiters(self, tags: Iterable[int]) -> None:
        """Release the waiters of every request whose response is outdated by an invalidation of `tags`."""
        invalidated_tags = set(tags)
        for inflight in self._inflight_by_key.values():
            if not invalidated_tags.isdisjoint(inflight.tags):
                inflight.complete()

    def record_scope(self, lookup: CacheLookup, scope: ResponseScope, vary: tuple[bytes, ...]) -> None:
        """Update the predictions for this request, and for other requests with the same method."""
        self._predictions[lookup.base_key] = ScopePrediction(scope, vary)
        # One private result suggests that the method's other results are private. A public one implies nothing.
        method_prediction = ScopePrediction("private" if scope == "private" else None, vary)
        self._predictions[lookup.server, lookup.request.method] = method_prediction

    def _predict_scope(self, lookup: CacheLookup) -> ScopePrediction:
        return (
            self._predictions.get(lookup.base_key)
            or self._predictions.get((lookup.server, lookup.request.method))
            or ScopePrediction()
        )
