"""The local store: results in this process's memory, and invalidations and records in the state directory."""

import sys
from pathlib import Path

from ...crypto import Secret
from ..base import CacheBackend, RecordTable, Store
from ..memory import MemoryStore
from .cache import LocalCacheBackend
from .directory import StateDirectory
lazy from ..sqlite import SQLiteStore

DATABASE_FILE_NAME = "records.sqlite3"


class LocalStore:
    """A `Store` that the processes with the same `directory` share. `secret` seals its records."""

    def __init__(self, directory: StateDirectory, secret: Secret | None) -> None:
        self.directory = directory
        self._secret = secret
        self._record_stores: dict[Path | None, Store] = {None: MemoryStore()}

    def create_cache_backend(self, max_size: int) -> CacheBackend:
        return LocalCacheBackend(max_size, self.directory)

    def get_record_table(self, table: str, capacity: int) -> RecordTable:
        return _LocalRecordTable(self, table, capacity)

    def get_record_store(self) -> Store:
        """Return the database in the directory, or this process's memory if there is no writable directory."""
        path = self.directory.get_path()
        if path is not None and path not in self._record_stores:
            self._record_stores[path] = SQLiteStore(str(path / DATABASE_FILE_NAME), "", self._secret)
        return self._record_stores[path]

    async def aclose(self) -> None:
        for store in list(self._record_stores.values()):
            await store.aclose()


class _LocalRecordTable:
    """A `RecordTable` that resolves its database on each use, because the directory is opened lazily."""

    def __init__(self, store: LocalStore, table: str, capacity: int) -> None:
        self._store = store
        self._table = table
        self._capacity = capacity

    async def get(self, key: str) -> bytes | None:
        return await self._resolve_table().get(key)

    async def compare_and_swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float = 0) -> bool:
        return await self._resolve_table().compare_and_swap(key, expected, new, ttl)

    async def get_last_data_loss_time(self) -> float:
        loss_time = await self._resolve_table().get_last_data_loss_time()
        self._store.directory.verify_directory()
        file = self._store.directory.generation_file
        # Without a directory, other processes' records are invisible, so there is no time since which none is missing.
        return sys.float_info.max if file is None else max(loss_time, file.get_last_data_loss_time())

    async def get_database_id(self) -> str:
        return await self._resolve_table().get_database_id()

    def _resolve_table(self) -> RecordTable:
        return self._store.get_record_store().get_record_table(self._table, self._capacity)
