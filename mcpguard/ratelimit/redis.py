"""Rate limit counters in Redis."""

import logging
import time
from collections.abc import Sequence

from ..stores import StoreError
from ..stores.redis.availability import AvailabilityMonitor
from ..stores.redis.client import KEY_PREFIX, RedisClient
from .limit_set import RateLimitBucket

logger = logging.getLogger("mcpguard")

CONSUME_TIMEOUT = 0.25
"""Maximum time, in seconds, that a request waits for Redis to count it against one limit."""

# KEYS: counter. ARGV: window duration in seconds. Returns the count and the window's remaining milliseconds.
_INCREMENT_SCRIPT = """
local count = redis.call('INCR', KEYS[1])
if count == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
return {count, redis.call('PTTL', KEYS[1])}
"""


class RedisRateCounter:
    """Fixed-window counters that all processes with the same `namespace_id` share."""

    def __init__(self, url: str, namespace_id: str) -> None:
        self._client = RedisClient(url, timeout=CONSUME_TIMEOUT)
        self._key_prefix = f"{KEY_PREFIX}:{namespace_id}:limits"
        self._monitor = AvailabilityMonitor(
            # The probe writes, because a full or read-only server still responds to PING.
            lambda: self._increment_counter("probe", 1),
            "Rate limits fall back to this process's counters.",
            lambda: logger.warning("Rate limits are shared through Redis again."),
        )

    async def consume(self, buckets: Sequence[RateLimitBucket]) -> tuple[RateLimitBucket, float] | None:
        """Count one request against each of `buckets`, in order, and stop at the first that is exhausted.

        Returns:
            The exhausted bucket and the Unix time at which it resets, or None if no bucket is exhausted.

        Raises:
            StoreError: Redis failed or exceeded `CONSUME_TIMEOUT`, now or recently.
        """
        if not await self._monitor.check_availability():
            raise StoreError("Redis has not recovered")
        try:
            for bucket in buckets:
                rate = bucket.limit.rate_item
                count, remaining_ms = await self._increment_counter(rate.key_for(bucket.key), rate.get_expiry())
                if count > rate.amount:
                    return bucket, time.time() + remaining_ms / 1000
        except StoreError as error:
            self._monitor.record_failure(error)
            raise
        return None

    async def aclose(self) -> None:
        await self._monitor.aclose()
        await self._client.aclose()

    async def _increment_counter(self, name: str, duration: int) -> list[int]:
        return list(await self._client.run_script(_INCREMENT_SCRIPT, [f"{self._key_prefix}:{name}"], duration))
