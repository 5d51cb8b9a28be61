"""Per-user records and replay detection. Each user has a fixed quota of a table, so no user can fill it."""

import hashlib
import math
import struct
import time
from collections.abc import Callable
from typing import Protocol, runtime_checkable

import msgspec

from ..oauth.principal import Principal
from .base import RecordTable, Store, StoreError

MAX_NONCES_PER_RECORD = 256

_MAX_UPDATE_ATTEMPTS = 100
_NONCE_FORMAT = struct.Struct("!8sI")  # The first 8 bytes of the nonce's digest, and its expiry as Unix time.


class QuotaExceeded(StoreError):
    """One user's record is full or has too many concurrent updates. Other users are not affected."""


class ReplayDetected(Exception):
    """The nonce has already been consumed."""


class DataLossError(StoreError):
    """The store has lost records since the nonce was created, so the nonce may have been consumed."""


@runtime_checkable
class _ReplicatedRecordTable(Protocol):
    def copy_without_replica_wait(self) -> RecordTable:
        """Return a table with the same records, whose writes do not wait for a replica of the database."""


class UserRecords:
    """One record for each user and shard. A record expires `ttl` seconds after its last update.

    Updates are on the path of MCP requests, so they do not wait for a replica, and a failover can lose the latest.
    """

    def __init__(self, table: RecordTable, ttl: int) -> None:
        self._table = table.copy_without_replica_wait() if isinstance(table, _ReplicatedRecordTable) else table
        self._ttl = ttl

    async def read(self, user: Principal, shard: int = 0) -> bytes:
        """Return the record of `user`, or empty bytes if there is none."""
        return await self._table.get(_compute_record_key(user, shard)) or b""

    async def update(self, user: Principal, transform: Callable[[bytes], bytes], shard: int = 0) -> None:
        """Atomically replace the record with `transform(record)`. An absent record is passed as empty bytes.

        Raises:
            QuotaExceeded: Every attempt conflicted with a concurrent update.
        """
        key = _compute_record_key(user, shard)
        for _ in range(_MAX_UPDATE_ATTEMPTS):
            current = await self._table.get(key)
            if await self._table.compare_and_swap(key, current, transform(current or b""), self._ttl):
                return
        raise QuotaExceeded(f"{_MAX_UPDATE_ATTEMPTS} attempts to update the user's record conflicted with others")


class ReplayCache:
    """Let each user consume a nonce at most once in `ttl` seconds.

    The table holds `capacity` records. One user's nonces are sharded over at most `shard_count` of them.
    """

    def __init__(self, store: Store, table: str, *, capacity: int, ttl: int, shard_count: int = 1) -> None:
        self._table = store.get_record_table(f"{table}-v1", capacity)
        self._user_records = UserRecords(self._table, ttl)
        self._ttl = ttl
        self._shard_count = shard_count

    async def get_checkpoint(self) -> tuple[float, str]:
        """Return `created_at` and `database_id` for a nonce that is created now. Only the store's clock is used."""
        return await self._table.get_last_data_loss_time(), await self._table.get_database_id()

    async def consume_nonce(
        self, user: Principal, nonce: bytes, *, created_at: float, database_id: str | None = None
    ) -> None:
        """Record that `user` has used `nonce`, which cannot have been consumed before the Unix time `created_at`.

        If `database_id` is given, only that database can consume the nonce.

        Raises:
            ReplayDetected: The nonce has already been consumed.
            QuotaExceeded: The user's record is full or has too many concurrent updates.
            DataLossError: The store has lost records since `created_at`, or is another database.
            StoreError: The store is unavailable or full.
        """
        digest = hashlib.sha256(nonce).digest()
        shard = digest[-1] % self._shard_count
        await self._user_records.update(user, lambda record: self._append_nonce(record, digest[:8]), shard)
        # This check must follow the update. Otherwise a data loss between the two would go undetected.
        if created_at < await self._table.get_last_data_loss_time():
            raise DataLossError("the store may lack records that were written since the nonce was created")
        if database_id is not None and database_id != await self._table.get_database_id():
            raise DataLossError("the nonce was created with another store; replicas must share one `store`")

    def _append_nonce(self, record: bytes, nonce_digest: bytes) -> bytes:
        """Return `record` without its expired nonces and with `nonce_digest`. Nonces are ordered oldest first."""
        now, offset = time.time(), 0
        while offset < len(record) and _NONCE_FORMAT.unpack_from(record, offset)[1] < now:
            offset += _NONCE_FORMAT.size
        unexpired = record[offset:]
        if nonce_digest in unexpired:
            raise ReplayDetected
        if len(unexpired) >= MAX_NONCES_PER_RECORD * _NONCE_FORMAT.size:
            raise QuotaExceeded(f"the user's record is at its limit of {MAX_NONCES_PER_RECORD} nonces")
        return unexpired + _NONCE_FORMAT.pack(nonce_digest, math.ceil(now) + self._ttl)


def _compute_record_key(user: Principal, shard: int) -> str:
    # The key omits the client id, because one user can register any number of clients.
    return hashlib.sha256(msgspec.json.encode((user.issuer, user.subject, shard))).hexdigest()
