"""The store in this process's memory."""

import os
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from cachetools import LRUCache, TLRUCache

from .base import ENTRY_SIZE_DIVISOR, OWNER_QUOTA_DIVISOR, CacheBackend, CacheEntry, RecordTable, StoreFull
from .clock import add_clock_reference, correct_expiry


@dataclass(slots=True)
class _OwnerUsage:
    """One owner's keys, oldest first, and the total size of their entries."""

    keys: dict[bytes, None] = field(default_factory=dict)
    size: int = 0


class _FairLRUCache(LRUCache[bytes, CacheEntry]):
    """An LRU cache in which an owner that exceeds its quota evicts its own entries (see `OWNER_QUOTA_DIVISOR`)."""

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size, getsizeof=attrgetter("size"))
        self._usage_by_owner: dict[str, _OwnerUsage] = {}

    def add_entry(self, key: bytes, entry: CacheEntry) -> None:
        self.pop(key, None)
        while self.currsize + entry.size > self.maxsize:
            usage = self._usage_by_owner.get(entry.owner)
            if usage is None or usage.size + entry.size <= self.maxsize / OWNER_QUOTA_DIVISOR:
                break
            del self[next(iter(usage.keys))]
        self[key] = entry
        usage = self._usage_by_owner.setdefault(entry.owner, _OwnerUsage())
        usage.keys[key] = None
        usage.size += entry.size

    def __delitem__(self, key: bytes, *_: Any) -> None:
        entry = self[key]
        super().__delitem__(key)
        usage = self._usage_by_owner[entry.owner]
        del usage.keys[key]
        usage.size -= entry.size
        if not usage.keys:
            del self._usage_by_owner[entry.owner]


class MemoryCacheBackend:
    """A `CacheBackend` for one process. A generation is the sum of its tags' invalidation counts."""

    is_in_memory = True

    def __init__(self, max_size: int) -> None:
        self.max_entry_size = max_size // ENTRY_SIZE_DIVISOR
        self._entries = _FairLRUCache(max_size)
        self._invalidation_counts = defaultdict[int, int](int)
        self._lock = threading.Lock()  # The event loops of several threads can share a client's cache.

    async def get(self, *keys: bytes) -> CacheEntry | None:
        latest_entry = None
        with self._lock:
            for key in keys:
                if key not in self._entries:
                    continue
                entry = correct_expiry(self._entries[key])
                if entry.generation != self._compute_generation(entry.tags):
                    del self._entries[key]
                elif latest_entry is None or entry.expires_at > latest_entry.expires_at:
                    latest_entry = entry
        return latest_entry

    async def put(self, key: bytes, entry: CacheEntry) -> bool:
        if entry.size > self.max_entry_size or entry.generation != self._compute_generation(entry.tags):
            return False
        with self._lock:
            self._entries.add_entry(key, add_clock_reference(entry))
        return True

    async def delete_entry(self, key: bytes) -> None:
        with self._lock:
            self._entries.pop(key, None)

    async def list_entries(self) -> list[CacheEntry]:
        with self._lock:
            entries = list(self._entries.values())
        return [entry for entry in entries if entry.generation == self._compute_generation(entry.tags)]

    async def erase_entries(self, owner: str | None) -> None:
        with self._lock:
            for key in [key for key, entry in self._entries.items() if owner in (None, entry.owner)]:
                del self._entries[key]

    async def get_generation(self, tags: Sequence[int]) -> int | None:
        return self._compute_generation(tags)

    async def invalidate(self, tags: Sequence[int]) -> None:
        for tag in tags:
            self._invalidation_counts[tag] += 1

    def _compute_generation(self, tags: Sequence[int]) -> int | None:
        return sum(map(self._invalidation_counts.__getitem__, tags))


class _MemoryRecord(NamedTuple):
    value: bytes
    ttl: float


class MemoryRecordTable:
    """A `RecordTable` for one process."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._id = secrets.token_urlsafe(12)
        self._records = TLRUCache[str, _MemoryRecord](capacity, lambda _, record, now: now + record.ttl, time.time)

    async def get(self, key: str) -> bytes | None:
        return self._get_value(key)

    async def compare_and_swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float = 0) -> bool:
        if self._get_value(key) != expected:
            return False
        if new is None:
            self._records.pop(key, None)
        elif expected is None and self._records.currsize >= self._capacity:
            raise StoreFull(f"the record table is at its capacity of {self._capacity} records")
        else:
            self._records[key] = _MemoryRecord(new, ttl)
        return True

    async def get_last_data_loss_time(self) -> float:
        return 0  # The table covers only this process, and loses nothing while the process runs.

    async def get_database_id(self) -> str:
        return f"{self._id} {os.getpid()}"  # A fork copies the table, and the copies then diverge.

    def _get_value(self, key: str) -> bytes | None:
        record = self._records.get(key)
        return None if record is None else record.value


class MemoryStore:
    """A `Store` that is not shared with other processes and does not survive a restart."""

    def __init__(self) -> None:
        self._tables: dict[str, MemoryRecordTable] = {}

    def create_cache_backend(self, max_size: int) -> CacheBackend:
        return MemoryCacheBackend(max_size)

    def get_record_table(self, table: str, capacity: int) -> RecordTable:
        if table not in self._tables:
            self._tables[table] = MemoryRecordTable(capacity)
        return self._tables[table]

    async def aclose(self) -> None:
        pass
