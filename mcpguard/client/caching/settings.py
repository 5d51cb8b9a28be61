"""The settings and the counters of a `CachingTransport`."""

from collections import Counter
from dataclasses import dataclass, field

from ...policy import CacheSettings
from ...policy.field_types import Seconds


class TransportSettings(CacheSettings):
    """The keys of a policy's `[cache]` section, and three options that only `CachingTransport` has."""

    share_public: bool = False
    stale_on_error: Seconds = 0
    partition: str = ""


@dataclass
class CacheStats:
    """The request counters of a `CachingTransport`."""

    hits: int = 0
    """Requests served from the cache, immediately or after waiting for an identical in-flight request."""
    misses: int = 0
    """Cacheable requests that were sent to the server."""
    stale: int = 0
    """Misses that failed and were served an expired result."""
    not_cached: Counter[str] = field(default_factory=Counter)
    """For each reason, such as `"no-ttl"`, how many requests with a cacheable method could not be cached."""
