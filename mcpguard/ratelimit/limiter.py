"""Fixed-window rate limiting. Requests are counted in this process, and also in counters that processes share."""

from collections.abc import Sequence
from pathlib import Path

from .._utils.window_counter import FixedWindowCounter, Window
from ..crypto import Secret
from ..policy.store import MEMORY_STORE, SQLITE_PREFIX
from ..stores import StoreError
from ..stores.codec import StorageCodec
from ..stores.local import StateDirectory
from .limit_set import RateLimitBucket, RateLimitExceeded
lazy from .file import FileRateCounter
lazy from .redis import RedisRateCounter

MAX_COUNTERS = 100_000
"""Maximum number of counters for principals, and also for client addresses. The least recently used is evicted."""

type _SharedCounter = FileRateCounter | RedisRateCounter


class RateLimiter:
    """Count requests against rate limit buckets.

    `url`, `namespace` and `secret` are those of the store. Without a `url`, the counts are shared in `directory`.
    """

    def __init__(self, url: str | None, directory: StateDirectory, *, namespace: str, secret: Secret | None) -> None:
        # `limits.storage.MemoryStorage` is not used: it is unbounded, and scans all its keys after each increment.
        # Addresses are counted separately so that requests from many addresses cannot evict the principals' counts.
        self._principal_counter = FixedWindowCounter[str](MAX_COUNTERS)
        self._address_counter = FixedWindowCounter[str](MAX_COUNTERS)
        self._url = url
        self._directory = directory
        self._namespace_id = StorageCodec(namespace, secret).derive_storage_key(b"limits")
        self._shared_counter: _SharedCounter | None = None

    async def consume(self, buckets: Sequence[RateLimitBucket]) -> None:
        """Count one request against each of `buckets`, in order.

        Raises:
            RateLimitExceeded: A bucket is exhausted. The error describes the first such bucket.
        """
        # A bucket that is exhausted locally needs no round trip, and consumes nothing from the other buckets.
        windows = [self._check_local_limit(bucket) for bucket in buckets]
        if windows and (counter := self._get_shared_counter()):
            try:
                await self._consume_shared(counter, buckets)
            except StoreError:
                # Only the local counts apply. Concurrent requests may have changed them during the attempt.
                windows = [self._check_local_limit(bucket) for bucket in buckets]
        for window in windows:
            window.count += 1

    async def aclose(self) -> None:
        """Close the connections or the file of the shared counter, if any."""
        if self._shared_counter is not None:
            await self._shared_counter.aclose()

    def _get_shared_counter(self) -> _SharedCounter | None:
        if self._shared_counter is None and self._url != MEMORY_STORE:
            if self._url is None or self._url.startswith(SQLITE_PREFIX):
                self._shared_counter = FileRateCounter(self._get_counter_path, self._namespace_id)
            else:
                self._shared_counter = RedisRateCounter(self._url, self._namespace_id)
        return self._shared_counter

    def _get_counter_path(self) -> Path | None:
        if self._url is not None:
            return Path(f"{Path(self._url.removeprefix(SQLITE_PREFIX)).expanduser().resolve()}-limits-v1")
        directory = self._directory.get_path()
        return None if directory is None else directory / "limits"

    def _get_window(self, bucket: RateLimitBucket) -> Window:
        counter = self._address_counter if bucket.is_per_address else self._principal_counter
        return counter.get_window(bucket.key, bucket.limit.rate_item.get_expiry())

    def _check_local_limit(self, bucket: RateLimitBucket) -> Window:
        """Return the local window of `bucket`, or raise `RateLimitExceeded` if it is exhausted."""
        window = self._get_window(bucket)
        if window.count >= bucket.limit.rate_item.amount:
            raise RateLimitExceeded(bucket.limit, window.ends_at)
        return window

    async def _consume_shared(self, counter: _SharedCounter, buckets: Sequence[RateLimitBucket]) -> None:
        exhausted = await counter.consume(buckets)
        if exhausted is None:
            return
        bucket, reset_time = exhausted
        # Exhaust the local window too, so that retries before `reset_time` do not reach the shared counter.
        window = self._get_window(bucket)
        window.count, window.ends_at = bucket.limit.rate_item.amount, reset_time
        raise RateLimitExceeded(bucket.limit, reset_time)
