"""Rate limit counters in a memory-mapped file, which the processes of one machine share.

The file is a set-associative hash table. A full set evicts its counter with the lowest count.
"""

import asyncio
import hashlib
import logging
import os
import struct
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from .._utils.circuit_breaker import CircuitBreaker
from ..stores import StoreError
from ..stores.local.files import MappedFile
from .limit_set import RateLimitBucket

logger = logging.getLogger("mcpguard")

LOCK_TIMEOUT = 1.0
"""Maximum time, in seconds, that a request waits for another process to release the file."""
SET_COUNT = 8192
"""The number of sets for principals, and also for client addresses."""

_LOCK_RETRY_INTERVAL = 0.001
_COOLDOWN = 1.0
_SALT_SIZE = 16
_DIGEST_SIZE = 8
_COUNTER_FORMAT = struct.Struct(f"={_DIGEST_SIZE}sdQ")  # The key's digest, the window's end as Unix time, the count.
_SET_SIZE = 16 * _COUNTER_FORMAT.size


class FileRateCounter:
    """Fixed-window counters in the file at `get_path()`, which returns None if there is no writable directory."""

    def __init__(self, get_path: Callable[[], Path | None], namespace_id: str) -> None:
        self._get_path = get_path
        self._namespace_id = namespace_id
        self._file: MappedFile | None = None
        self._process_id = 0
        self._breaker = CircuitBreaker(_COOLDOWN)
        self._is_degraded = False

    async def consume(self, buckets: Sequence[RateLimitBucket]) -> tuple[RateLimitBucket, float] | None:
        """Count one request against each of `buckets`, in order, and stop at the first that is exhausted.

        Returns:
            The exhausted bucket and the Unix time at which it resets, or None if no bucket is exhausted.

        Raises:
            StoreError: The file is inaccessible, or stayed locked for `LOCK_TIMEOUT`, now or recently.
        """
        if self._breaker.is_open:
            raise StoreError("the counter file failed recently")
        try:
            file = await self._lock_file()
        except OSError as error:
            if not self._is_degraded:
                logger.warning("Rate limits fall back to this process's counters: %s.", error)
            self._is_degraded = True
            self._breaker.record_failure()
            raise StoreError(str(error)) from error
        try:
            self._is_degraded = False
            for bucket in buckets:
                if (reset_time := self._increment_counter(file, bucket)) is not None:
                    return bucket, reset_time
            return None
        finally:
            filelock.unlock_descriptor(file.descriptor)

    async def aclose(self) -> None:
        self._file = None

    async def _lock_file(self) -> MappedFile:
        # Counting attempts instead of elapsed time keeps event loop lag from causing a timeout.
        for _ in range(round(LOCK_TIMEOUT / _LOCK_RETRY_INTERVAL)):
            file = self._get_file()
            if filelock.lock_descriptor(file.descriptor, blocking=False):
                return file
            await asyncio.sleep(_LOCK_RETRY_INTERVAL)
        raise TimeoutError(f"another process held the counter file's lock for over {LOCK_TIMEOUT:g} s")

    def _get_file(self) -> MappedFile:
        # A descriptor that is inherited through a fork shares its lock with the parent, so it excludes nobody.
        if self._file is None or self._process_id != os.getpid() or not self._file.is_current():
            if (path := self._get_path()) is None:
                raise OSError("there is no writable state directory")
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._file = MappedFile(path, _SALT_SIZE + 2 * SET_COUNT * _SET_SIZE, os.urandom(_SALT_SIZE))
            self._process_id = os.getpid()
        return self._file

    def _increment_counter(self, file: MappedFile, bucket: RateLimitBucket) -> float | None:
        """Increment the counter of `bucket` and return None, or return its reset time if it is exhausted."""
        memory, now, rate = file.memory, time.time(), bucket.limit.rate_item
        # The salt keeps a client from choosing keys that evict a particular counter.
        key = (self._namespace_id + bucket.key).encode()
        digest = hashlib.blake2b(key, digest_size=_DIGEST_SIZE, salt=memory[:_SALT_SIZE]).digest()
        start = _SALT_SIZE + (int.from_bytes(digest) % SET_COUNT + bucket.is_per_address * SET_COUNT) * _SET_SIZE
        offset = memory.find(digest, start, start + _SET_SIZE)
        if offset >= 0 and (offset - start) % _COUNTER_FORMAT.size == 0:
            _, ends_at, count = _COUNTER_FORMAT.unpack_from(memory, offset)
        else:
            counters = _COUNTER_FORMAT.iter_unpack(memory[start : start + _SET_SIZE])
            counts = [count if ends_at > now else 0 for _, ends_at, count in counters]
            offset, ends_at, count = start + counts.index(min(counts)) * _COUNTER_FORMAT.size, 0.0, 0
        if ends_at <= now:
            ends_at, count = now + rate.get_expiry(), 0
        if count >= rate.amount:
            return float(ends_at)
        _COUNTER_FORMAT.pack_into(memory, offset, digest, ends_at, count + 1)
        return None
