"""The interface and the record format of the storage for tokens and registrations."""

import asyncio
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass

import msgspec

from ...oauth.errors import OAuthError
from ...stores import StoreError

FORMAT_VERSION = 1
RECORD_TTL = 90 * 24 * 3600
LOCK_TIMEOUT = 60
LOCK_POLL_INTERVAL = 0.02
RESERVED_SIZE = 16 * 1024
"""The number of bytes by which a record may grow after `reserve_space`."""
WRITE_RETRY_INTERVAL = 0.25

type StorageKey = tuple[str, ...]

logger = logging.getLogger("mcpguard")


class _VersionedRecord(msgspec.Struct):
    version: int
    record: msgspec.Raw = msgspec.Raw(b"null")


@dataclass
class UnsavedRecord:
    """A record that exists only in memory, because the storage failed."""

    data: bytes
    stored_data: bytes | None
    """The data that the record replaces. If the storage has other data, the record is obsolete."""
    retry_task: asyncio.Task[None] | None = None


class TokenStorage(ABC):
    """The abstract storage behind the `tokens` argument of `OAuth`, to which applications pass a directory instead.

    It holds versioned records with a lock for each key. Writing a record requires its lock; loading does not.
    Every public method raises `OAuthError` with the reason `tokens_unavailable` if the storage fails.
    """

    _unsaved_records: dict[str, UnsavedRecord]

    async def load_record[T](self, key: StorageKey, record_type: type[T]) -> T | None:
        """Return the record for `key`, or None if it is absent or corrupt."""
        name = compute_record_name(key)
        with translate_storage_errors():
            data = await self._read_data(name)
        if unsaved := self._get_unsaved_record(name, data):
            self._schedule_retry(key, unsaved)
            data = unsaved.data
        return decode_record(name, data, record_type)

    async def save_record(self, key: StorageKey, record: msgspec.Struct, ttl: float = RECORD_TTL) -> None:
        """Store `record` under `key`. It expires after `ttl` seconds in a shared store, and never in a file."""
        with translate_storage_errors():
            await self._write_data(compute_record_name(key), _encode_record(record), ttl)

    async def reserve_space(self, key: StorageKey) -> bytes | None:
        """Allocate space for the next write of `key` under the current lock, and return the data that is stored."""
        name = compute_record_name(key)
        with translate_storage_errors():
            stored_data = await self._read_data(name)
            return await self._reserve_space(name, stored_data)

    async def save_irreplaceable_record(
        self, key: StorageKey, record: msgspec.Struct, stored_data: bytes | None
    ) -> None:
        """Replace `stored_data`, which `reserve_space` returned and whose refresh token is now used, with `record`.

        If the storage fails, this process keeps `record` in memory and retries the write in the background.
        """
        name, data = compute_record_name(key), _encode_record(record)
        try:
            await self._write_irreplaceable_data(name, data)
        except (OSError, StoreError) as error:
            logger.warning(
                "Cannot store the new tokens of %s, so they stay in memory until it is possible: %s", name, error
            )
            unsaved = self._unsaved_records[name] = UnsavedRecord(data, stored_data)
            self._schedule_retry(key, unsaved)

    async def delete_record(self, key: StorageKey) -> None:
        with translate_storage_errors():
            await self._write_data(compute_record_name(key), None, RECORD_TTL)

    @abstractmethod
    def acquire_lock(self, key: StorageKey, timeout: float = LOCK_TIMEOUT) -> AbstractAsyncContextManager[None]:
        """Lock `key` against all other tasks, processes and replicas, waiting for at most `timeout` seconds."""

    def _get_unsaved_record(self, name: str, stored_data: bytes | None) -> UnsavedRecord | None:
        """Return the unsaved record for `name`, unless a later write, login or logout has made it obsolete."""
        unsaved = self._unsaved_records.get(name)
        if unsaved and stored_data not in (unsaved.stored_data, b""):
            self._unsaved_records.pop(name, None)
            return None
        return unsaved

    def _schedule_retry(self, key: StorageKey, unsaved: UnsavedRecord) -> None:
        if unsaved.retry_task is None or unsaved.retry_task.done():  # The task ends with its event loop.
            unsaved.retry_task = asyncio.create_task(self._retry_write(key, unsaved))

    async def _retry_write(self, key: StorageKey, unsaved: UnsavedRecord) -> None:
        name = compute_record_name(key)
        while self._unsaved_records.get(name) is unsaved:
            with suppress(OSError, StoreError, OAuthError):
                async with self.acquire_lock(key):
                    if self._get_unsaved_record(name, await self._read_data(name)) is unsaved:
                        await self._write_data(name, unsaved.data, RECORD_TTL)
                        self._unsaved_records.pop(name, None)
            await asyncio.sleep(WRITE_RETRY_INTERVAL)

    @abstractmethod
    async def _reserve_space(self, name: str, stored_data: bytes | None) -> bytes | None:
        """Allocate `RESERVED_SIZE` bytes more than `stored_data`, and return the data that is stored afterwards."""

    @abstractmethod
    async def _write_irreplaceable_data(self, name: str, data: bytes) -> None:
        """Store `data`. If that fails, prevent other processes from using the previous data as far as possible."""

    @abstractmethod
    async def _read_data(self, name: str) -> bytes | None:
        """Return the data under `name`, or None. It is empty if another process holds the record in memory."""

    @abstractmethod
    async def _write_data(self, name: str, data: bytes | None, ttl: float) -> None:
        """Store `data` under `name`, or delete the record if `data` is None."""


def decode_record[T](name: str, data: bytes | None, record_type: type[T]) -> T | None:
    if not data:
        return None
    try:
        stored = msgspec.json.decode(data, type=_VersionedRecord)
        if stored.version != FORMAT_VERSION:
            message = f"The stored tokens have format {stored.version}, but only {FORMAT_VERSION} is supported."
            raise OAuthError("tokens_unavailable", message)
        return msgspec.json.decode(stored.record, type=record_type)
    except ValueError:
        logger.warning("The stored record %s is corrupt. A new login will replace it.", name)
        return None


def _encode_record(record: msgspec.Struct) -> bytes:
    return msgspec.json.encode({"version": FORMAT_VERSION, "record": record})


def compute_record_name(key: StorageKey) -> str:
    """Return the file name or store key for `key`: its first element, followed by a digest of all its elements."""
    return f"{key[0]}-{hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:40]}"


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, StoreError) as error:
        # The `TimeoutError` of `asyncio.timeout` has no message.
        detail = str(error).removesuffix(".") or "timed out waiting for a lock that another process holds"
        raise OAuthError("tokens_unavailable", f"The token storage is unavailable: {detail}.") from error
