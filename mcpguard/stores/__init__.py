"""Storage for cached results and small records: memory, SQLite and Redis behind one interface."""

from ..crypto import Secret
from ..policy.store import MEMORY_STORE, SQLITE_PREFIX, validate_store_url
from .base import CacheBackend, CacheEntry, RecordTable, Store, StoreError, StoreFull
from .memory import MemoryStore
lazy from .redis import RedisStore
lazy from .sqlite import SQLiteStore

__all__ = ["CacheBackend", "CacheEntry", "MemoryStore", "RecordTable", "Store", "StoreError", "StoreFull", "open_store"]


def open_store(url: str | None = None, *, namespace: str = "", secret: Secret | None = None) -> Store:
    """Create the store at `url`. It does not connect until its first use.

    Args:
        url: A `sqlite:///`, `redis://` or `rediss://` URL, or None or `"memory"` for this process's memory.
        namespace: Isolates this store's cached results and records from others in the same database.
        secret: Seals the stored values. Stores with different secrets do not share cached results.

    Returns:
        A memory, SQLite or Redis store.

    Raises:
        ValueError: `url` is not a valid store URL.
    """
    if url is None or url == MEMORY_STORE:
        return MemoryStore()
    validate_store_url(url)
    if url.startswith(SQLITE_PREFIX):
        return SQLiteStore(url.removeprefix(SQLITE_PREFIX), namespace, secret)
    return RedisStore(url, namespace, secret)
