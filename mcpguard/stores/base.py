"""The interface of every store: a cache backend for results, and tables of small records."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import msgspec

ENTRY_SIZE_DIVISOR = 8
"""A cache entry may occupy at most `max_size // ENTRY_SIZE_DIVISOR` bytes."""
OWNER_QUOTA_DIVISOR = 4
"""In a full cache, an owner with more than `max_size / OWNER_QUOTA_DIVISOR` bytes evicts its own oldest entries.

Each backend implements this rule: `_FairLRUCache` in Python, `SQLiteCacheBackend._evict_entries` in SQL, and
`_PUT_SCRIPT` in Lua.
"""
MAX_GENERATION_LAG = 0.1
"""Maximum time, in seconds, for which `get_generation` can be unaware of another process's invalidation."""

_ENTRY_OVERHEAD_BYTES = 1200
"""The memory that an entry's key, its object and its index entries occupy in addition to its value."""


class StoreError(Exception):
    """The store cannot complete the operation at present."""


class StoreFull(StoreError):
    """A record table is at capacity and cannot accept a new key."""


class CacheEntry(msgspec.Struct, frozen=True, gc=False):
    """A cached value, or a Vary marker. The encoded field names are a stored format."""

    value: bytes
    expires_at: float = msgspec.field(name="expires")
    """Unix time. A backend may return an expired entry, so the reader must check this field."""
    tags: tuple[int, ...] = msgspec.field(name="topics")
    """The invalidation tags. Their range is bounded, so a backend can keep a counter for each."""
    generation: int = msgspec.field(name="stamp")
    """`get_generation(tags)` from before the value was requested. The entry is invalid once that changes."""
    owner: str
    """The owner whose quota the entry counts against."""
    vary: tuple[bytes, ...] = ()
    """If not empty, this is a Vary marker: it has no value, and names the request headers that select a variant."""
    requested_at: float = 0
    """The Unix time at which the value was requested from the server."""
    description: tuple[str, ...] = ()
    """The server, the method and the URI of the request, for listing a client's entries."""
    clock_id: str = ""
    clock_offset: float = 0
    """Backends set this and `clock_id` to detect a backward step of the system clock (see `stores.clock`)."""

    @property
    def size(self) -> int:
        """The number of bytes that the entry counts against a backend's `max_size`."""
        return len(self.value) + len(self.owner) + _ENTRY_OVERHEAD_BYTES


class CacheBackend(Protocol):
    """Cache entries with a bounded total size. No method raises: a storage failure is a cache miss."""

    max_entry_size: int
    is_in_memory: bool
    """True if an invalidation needs no I/O, and every process observes it at once."""

    async def get(self, *keys: bytes) -> CacheEntry | None:
        """Return the entry that expires last among those under `keys` that have not been invalidated."""

    async def put(self, key: bytes, entry: CacheEntry) -> bool:
        """Store `entry` unless it is too large or its generation is outdated. Return True if it was stored."""

    async def delete_entry(self, key: bytes) -> None:
        """Delete the entry under `key`, if any, for every process that shares the backend."""

    async def get_generation(self, tags: Sequence[int]) -> int | None:
        """Return a number that changes whenever one of `tags` is invalidated, or None if the storage has failed."""

    async def invalidate(self, tags: Sequence[int]) -> None:
        """Invalidate every entry that has one of `tags`."""


@runtime_checkable
class EnumerableCacheBackend(Protocol):
    """A cache backend whose entries stay on this machine after they expire. A storage failure raises `StoreError`."""

    async def list_entries(self) -> list[CacheEntry]:
        """Return the entries that have not been invalidated."""

    async def erase_entries(self, owner: str | None) -> None:
        """Delete the entries of `owner`, or all if it is None, and overwrite the space that they used."""


class RecordTable(Protocol):
    """Small values that must be retained until they expire. A storage failure raises `StoreError`.

    A table never evicts an unexpired record.
    """

    async def get(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is absent or expired."""

    async def compare_and_swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float = 0) -> bool:
        """Atomically set `key` to `new` for `ttl` seconds if its current value equals `expected`.

        `expected=None` requires that the key is absent; `new=None` deletes it.

        Returns:
            True if the value was replaced.

        Raises:
            StoreFull: The key is new and the table is at capacity.
        """

    async def get_last_data_loss_time(self) -> float:
        """Return the Unix time after which no record has been lost, for example by a Redis restart."""

    async def get_database_id(self) -> str:
        """Return an id that is equal for tables that share their records, and differs between unrelated databases."""


class Store(Protocol):
    """A factory for cache backends and record tables that share one database."""

    def create_cache_backend(self, max_size: int) -> CacheBackend:
        """Return a backend that holds at most `max_size` bytes."""

    def get_record_table(self, table: str, capacity: int) -> RecordTable:
        """Return the table named `table`, limited to `capacity` records. Equal names give the same records."""

    async def aclose(self) -> None:
        """Close connections and stop background tasks. The store reconnects if it is used again."""
