"""Finding the limits and buckets that a request counts against."""

import hashlib
import math
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, get_args

import msgspec

from .._utils.memoize import memoize_bounded
from ..authorization.selector_index import SelectorIndex
from ..oauth.client_address import get_address_key
from ..oauth.principal import Principal
from ..policy.limits import Limit, LimitScope
from ..policy.selectors import TARGET_TYPES
from ..wire.constants import TARGET_TYPE_BY_METHOD
from ..wire.requests import JSONRPCRequest


class RateLimitBucket(msgspec.Struct, frozen=True):
    """Identifies one counter of `limit`: that of a subject, a client, a client address, or all requests."""

    limit: Limit
    key: str
    is_per_address: bool = False


class RateLimitExceeded(Exception):
    """A bucket of `limit` is exhausted until the Unix time `reset_time`. `retry_after` is in whole seconds."""

    def __init__(self, limit: Limit, reset_time: float) -> None:
        self.limit = limit
        self.retry_after = max(1, math.ceil(reset_time - time.time()))


class RateLimitSet:
    """A policy's rate limits, indexed by the methods and targets that they select."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits = limits
        self._numbers_by_identity = {limit.identity: number for number, limit in enumerate(limits, 1)}
        self._selector_indexes = {target_type: SelectorIndex(limits, target_type) for target_type in TARGET_TYPES}
        self._catch_all_indices = {index for index, limit in enumerate(limits) if not limit.get_selected_types()}
        self._match_limits_memoized = memoize_bounded(self._match_limits)

    def find_limits(self, request: JSONRPCRequest | None) -> list[Limit]:
        """Return the limits that `request` counts against: first per subject, then per client, then global."""
        if request is None or request.method is None:
            return self._match_limits_memoized("", "")
        target_name = request.name if request.method in TARGET_TYPE_BY_METHOD else None
        return self._match_limits_memoized(request.method, target_name or "")

    def get_limit_number(self, limit: Limit) -> int:
        """Return the 1-based index of `limit` in the policy."""
        return self._numbers_by_identity[limit.identity]

    def _match_limits(self, method: str, target_name: str) -> list[Limit]:
        indices = self._catch_all_indices | self._selector_indexes["methods"].find_matching_indices(method)
        if method in TARGET_TYPE_BY_METHOD:
            indices |= self._selector_indexes[TARGET_TYPE_BY_METHOD[method]].find_matching_indices(target_name)
        matching_limits = (self._limits[index] for index in sorted(indices))
        return sorted(matching_limits, key=lambda limit: get_args(LimitScope).index(limit.per))


def is_shared_limit(limit: Limit, principal: Principal | None) -> bool:
    """Return True if `principal` shares its bucket of `limit` with other users."""
    if limit.per == "client":
        return principal is not None and principal.client is not None
    return limit.per == "all"


def get_bucket(limit: Limit, principal: Principal | None, client: Sequence[Any] | None) -> RateLimitBucket:
    """Return the bucket of `limit` for `principal`, or if that is None, for the ASGI scope's `client` address."""
    if limit.per == "all":
        return RateLimitBucket(limit, _compute_bucket_key(limit.identity))
    if principal is None:
        key = _compute_bucket_key(limit.identity, get_address_key(client))
        return RateLimitBucket(limit, key, is_per_address=True)
    if is_shared_limit(limit, principal):
        return RateLimitBucket(limit, _compute_bucket_key(limit.identity, principal.issuer, "client", principal.client))
    return RateLimitBucket(limit, _compute_bucket_key(limit.identity, principal.issuer, "subject", principal.subject))


@lru_cache(maxsize=4096)
def _compute_bucket_key(*parts: str | None) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
