"""The cache backend and the record tables of a SQLite store."""

import asyncio
import time
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from cachetools import LRUCache

from ...crypto import Secret
from ..base import ENTRY_SIZE_DIVISOR, OWNER_QUOTA_DIVISOR, CacheBackend, CacheEntry, RecordTable, StoreError, StoreFull
from ..clock import add_clock_reference, correct_expiry
from ..codec import StorageCodec
from .database import SQLiteDatabase
from .epoch import EpochFile

_SCHEMA_VERSION = 1
_ALL_OWNERS = "*"
_FINGERPRINT_SIZE = 32
"""An encoded value starts with its authentication tag or checksum, so a prefix of this size identifies it."""

# The table and column names are a stored format. `topics` counts the invalidations of each tag. `totals` holds the
# size in bytes of each owner's entries and of all entries, and the number of records in each record table.
_SCHEMA = [
    "CREATE TABLE IF NOT EXISTS entries (name TEXT PRIMARY KEY, owner TEXT, size INT, packed BLOB)",
    "CREATE INDEX IF NOT EXISTS entries_by_owner ON entries (owner)",
    "CREATE TABLE IF NOT EXISTS records (name TEXT PRIMARY KEY, owner TEXT, expires REAL, packed BLOB)",
    "CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires)",
    "CREATE TABLE IF NOT EXISTS topics (space TEXT, topic INT, changes INT, PRIMARY KEY (space, topic)) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS totals (owner TEXT PRIMARY KEY, total INT) WITHOUT ROWID",
    f"""CREATE TRIGGER IF NOT EXISTS entry_added AFTER INSERT ON entries BEGIN
        INSERT INTO totals VALUES (new.owner, new.size), ('{_ALL_OWNERS}', new.size)
        ON CONFLICT (owner) DO UPDATE SET total = total + new.size;
    END""",
    f"""CREATE TRIGGER IF NOT EXISTS entry_removed AFTER DELETE ON entries BEGIN
        UPDATE totals SET total = total - old.size WHERE owner IN (old.owner, '{_ALL_OWNERS}');
        DELETE FROM totals WHERE owner = old.owner AND total = 0;
    END""",
    """CREATE TRIGGER IF NOT EXISTS record_added AFTER INSERT ON records BEGIN
        INSERT INTO totals VALUES (new.owner, 1) ON CONFLICT (owner) DO UPDATE SET total = total + 1;
    END""",
    """CREATE TRIGGER IF NOT EXISTS record_removed AFTER DELETE ON records BEGIN
        UPDATE totals SET total = total - 1 WHERE owner = old.owner;
    END""",
]


class SQLiteStore:
    """A `Store` in the SQLite database at `path`."""

    def __init__(self, path: str, namespace: str, secret: Secret | None) -> None:
        self._database = SQLiteDatabase(path, _SCHEMA, _SCHEMA_VERSION)
        self._codec = StorageCodec(namespace, secret)

    def create_cache_backend(self, max_size: int) -> CacheBackend:
        return SQLiteCacheBackend(self._database, self._codec, max_size)

    def get_record_table(self, table: str, capacity: int) -> RecordTable:
        return SQLiteRecordTable(self._database, self._codec, table, capacity)

    async def aclose(self) -> None:
        await self._database.aclose()


class _DecodedEntry(NamedTuple):
    fingerprint: bytes
    entry: CacheEntry


class SQLiteCacheBackend:
    """A `CacheBackend` that queries the database on every lookup, but decodes an unchanged entry only once."""

    is_in_memory = False

    def __init__(self, database: SQLiteDatabase, codec: StorageCodec, max_size: int) -> None:
        self.max_entry_size = max_size // ENTRY_SIZE_DIVISOR
        self._max_size = max_size
        self._database = database
        self._codec = codec
        # Only the database's worker thread accesses the next three attributes.
        self._epoch = EpochFile(database.path)
        self._pending_invalidations: set[int] = set()
        self._decoded_entries = LRUCache[str, _DecodedEntry](max_size, lambda decoded: decoded.entry.size)

    async def get(self, *keys: bytes) -> CacheEntry | None:
        def find_entry(db: Connection) -> CacheEntry | None:
            db.execute("BEGIN")
            entries = filter(None, (self._read_entry(db, self._codec.derive_storage_key(key)) for key in keys))
            valid_entries = [entry for entry in entries if entry.generation == self._read_generation(db, entry.tags)]
            return max(map(correct_expiry, valid_entries), key=lambda entry: entry.expires_at, default=None)

        return await self._run_job(find_entry)

    async def put(self, key: bytes, entry: CacheEntry) -> bool:
        if entry.size > self.max_entry_size:
            return False
        storage_key = self._codec.derive_storage_key(key)
        owner_key = self._codec.derive_storage_key(entry.owner.encode())

        def write_entry(db: Connection) -> bool:
            encoded = self._codec.encode_entry(storage_key, add_clock_reference(entry))
            db.execute("BEGIN IMMEDIATE")
            if entry.generation != self._read_generation(db, entry.tags):
                return False
            db.execute("DELETE FROM entries WHERE name = ?", [storage_key])
            self._evict_entries(db, owner_key, entry.size)
            db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", [storage_key, owner_key, entry.size, encoded])
            return True

        return bool(await self._run_job(write_entry))

    async def delete_entry(self, key: bytes) -> None:
        storage_key = self._codec.derive_storage_key(key)
        await self._run_job(lambda db: db.execute("DELETE FROM entries WHERE name = ?", [storage_key]).rowcount)

    async def list_entries(self) -> list[CacheEntry]:
        def read_entries(db: Connection) -> list[CacheEntry]:
            db.execute("BEGIN")
            storage_keys = [name for (name,) in db.execute("SELECT name FROM entries ORDER BY rowid")]
            entries = filter(None, (self._read_entry(db, storage_key) for storage_key in storage_keys))
            return [entry for entry in entries if entry.generation == self._read_generation(db, entry.tags)]

        return await self._database.run_job(read_entries)

    async def erase_entries(self, owner: str | None) -> None:
        owner_key = None if owner is None else self._codec.derive_storage_key(owner.encode())

        def delete_and_vacuum(db: Connection) -> None:
            self._decoded_entries.clear()
            db.execute("DELETE FROM entries WHERE owner = ifnull(?, owner)", [owner_key])
            # Rows that were deleted at any time remain readable in free pages and in the write-ahead log.
            db.execute("VACUUM")
            if _query_value(db, "PRAGMA wal_checkpoint(TRUNCATE)"):
                raise StoreError("SQLite: another process is reading the database, so its log was not erased")

        await self._database.run_job(delete_and_vacuum)

    async def get_generation(self, tags: Sequence[int]) -> int | None:
        return await self._run_job(lambda db: self._read_generation(db, tags))

    async def invalidate(self, tags: Sequence[int]) -> None:
        # The tags stay pending until a job has written them, so a failure or a cancellation cannot lose them.
        def write_invalidations() -> None:
            self._pending_invalidations.update(tags)
            try:
                self._database.execute_job(self._flush_invalidations)
            except StoreError:
                self._epoch.advance_epoch()

        await asyncio.shield(asyncio.wrap_future(self._database.submit_job(write_invalidations)))

    async def _run_job[T](self, job: Callable[[Connection], T]) -> T | None:
        """Write the pending invalidations and then run `job`. Return None if the database fails."""

        def flush_and_run(db: Connection) -> T:
            self._flush_invalidations(db)
            return job(db)

        try:
            return await self._database.run_job(flush_and_run)
        except StoreError:
            return None

    def _flush_invalidations(self, db: Connection) -> None:
        if not self._pending_invalidations:
            return
        statement = "INSERT INTO topics VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET changes = changes + 1"
        db.execute("BEGIN IMMEDIATE")
        db.executemany(statement, [(self._codec.namespace_id, tag) for tag in self._pending_invalidations])
        db.commit()
        self._pending_invalidations.clear()

    def _read_entry(self, db: Connection, storage_key: str) -> CacheEntry | None:
        row_id = _query_value(db, "SELECT rowid FROM entries WHERE name = ? AND typeof(packed) = 'blob'", storage_key)
        if row_id is None:
            return None
        with db.blobopen("entries", "packed", row_id, readonly=True) as blob:
            fingerprint = blob.read(_FINGERPRINT_SIZE)
            decoded = self._decoded_entries.get(storage_key)
            if decoded is not None and decoded.fingerprint == fingerprint:
                return decoded.entry
            blob.seek(0)
            entry = self._codec.decode_entry(storage_key, blob.read())
        if entry is not None and entry.size <= self.max_entry_size:
            self._decoded_entries[storage_key] = _DecodedEntry(fingerprint, entry)
        return entry

    def _read_generation(self, db: Connection, tags: Sequence[int]) -> int | None:
        placeholders = ",".join("?" * len(tags))
        count_query = f"SELECT ifnull(sum(changes), 0) FROM topics WHERE space = ? AND topic IN ({placeholders})"
        # Adding the random database id keeps a generation from a replaced file from matching in the new file.
        generation = _query_value(db, f"SELECT id + ({count_query}) FROM origin", self._codec.namespace_id, *tags)
        return None if generation is None else int(generation) + self._epoch.read_epoch()

    def _evict_entries(self, db: Connection, owner_key: str, size: int) -> None:
        """Delete the oldest entries until `size` more bytes fit. An owner over its quota loses its own entries."""
        while _read_total(db, _ALL_OWNERS) + size > self._max_size:
            is_over_quota = _read_total(db, owner_key) + size > self._max_size / OWNER_QUOTA_DIVISOR
            condition, parameters = ("WHERE owner = ?", [owner_key]) if is_over_quota else ("", [])
            oldest_query = f"SELECT rowid FROM entries {condition} ORDER BY rowid LIMIT 1"
            if not db.execute(f"DELETE FROM entries WHERE rowid = ({oldest_query})", parameters).rowcount:
                break


class SQLiteRecordTable:
    """A `RecordTable` whose rows in `records` have the namespace id and table name as their `owner`."""

    def __init__(self, database: SQLiteDatabase, codec: StorageCodec, table: str, capacity: int) -> None:
        self._database = database
        self._codec = codec
        self._table = f"{codec.namespace_id} {table}"
        self._capacity = capacity

    async def get(self, key: str) -> bytes | None:
        storage_key = self._codec.derive_record_key(self._table, key)
        return await self._database.run_job(lambda db: self._read_record(db, storage_key))

    async def compare_and_swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float = 0) -> bool:
        storage_key = self._codec.derive_record_key(self._table, key)

        def replace_record(db: Connection) -> bool:
            db.execute("BEGIN IMMEDIATE")
            if self._read_record(db, storage_key) != expected:
                return False
            db.execute("DELETE FROM records WHERE name = ? OR expires <= ?", [storage_key, time.time()])
            if new is None:
                return True
            if expected is None and _read_total(db, self._table) >= self._capacity:
                raise StoreFull(f"the record table is at its capacity of {self._capacity} records")
            row = storage_key, self._table, time.time() + ttl, self._codec.encode_value(storage_key, new)
            db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)
            return True

        return await self._database.run_job(replace_record)

    async def get_last_data_loss_time(self) -> float:
        return await self._database.get_last_data_loss_time()

    async def get_database_id(self) -> str:
        return str(await self._database.run_job(lambda db: _query_value(db, "SELECT max(id) FROM origin")))

    def _read_record(self, db: Connection, storage_key: str) -> bytes | None:
        encoded = _query_value(
            db, "SELECT packed FROM records WHERE name = ? AND expires > ?", storage_key, time.time()
        )
        return self._codec.decode_record(storage_key, encoded)


def _read_total(db: Connection, owner: str) -> int:
    return int(_query_value(db, "SELECT CAST(total AS INT) FROM totals WHERE owner = ?", owner) or 0)


def _query_value(db: Connection, query: str, *parameters: object) -> Any:
    """Return the first column of the first row, or None if there is no row."""
    rows = db.execute(query, parameters).fetchall()
    return rows[0][0] if rows else None
