"""Token storage in files that only their owner can read."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import anyio
import filelock
import msgspec
import platformdirs

from .base import (
    LOCK_POLL_INTERVAL,
    LOCK_TIMEOUT,
    RECORD_TTL,
    RESERVED_SIZE,
    StorageKey,
    TokenStorage,
    UnsavedRecord,
    compute_record_name,
    decode_record,
    translate_storage_errors,
)

TOKEN_DIRECTORY_ENV_VAR = "MCPGUARD_TOKENS"

_unsaved_file_records: dict[Path, dict[str, UnsavedRecord]] = {}
"""The unsaved records of each directory, which all `FileTokenStorage` instances in this process share."""


class FileTokenStorage(TokenStorage):
    """Store each record in a file of mode 0600, which is replaced atomically.

    The operating system releases the locks of a killed process.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        directory = (
            directory or os.environ.get(TOKEN_DIRECTORY_ENV_VAR) or platformdirs.user_state_path("mcpguard") / "tokens"
        )
        self._directory = Path(directory).expanduser().absolute()
        self._unsaved_records = _unsaved_file_records.setdefault(self._directory, {})

    def get_record_path(self, key: StorageKey) -> Path:
        """Return the path of the record's file, which may not exist."""
        return self._directory / f"{compute_record_name(key)}.json"

    async def list_records[T](self, kind: str, record_type: type[T]) -> list[T]:
        """Return the valid records whose keys have `kind` as their first element."""
        with translate_storage_errors():
            names = sorted(path.stem for path in self._directory.glob(f"{kind}-*.json"))
            records = [decode_record(name, await self._read_data(name), record_type) for name in names]
        return [record for record in records if record is not None]

    @asynccontextmanager
    async def acquire_lock(self, key: StorageKey, timeout: float = LOCK_TIMEOUT) -> AsyncIterator[None]:
        name = compute_record_name(key)
        # Each attempt to acquire the lock is non-blocking, so it needs no worker thread.
        lock = filelock.AsyncFileLock(self._directory / f"{name}.lock", mode=0o600, run_in_executor=False)
        with translate_storage_errors():
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            await lock.acquire(timeout, LOCK_POLL_INTERVAL)
        try:
            with translate_storage_errors():
                self._recover_interrupted_write(name)
            yield
        finally:
            with suppress(OSError):
                self._recover_interrupted_write(name)  # This releases space that was reserved and not used.
            with anyio.CancelScope(shield=True):
                await lock.release()

    async def _read_data(self, name: str) -> bytes | None:
        try:
            return (self._directory / f"{name}.json").read_bytes()
        except FileNotFoundError:
            return None

    async def _write_data(self, name: str, data: bytes | None, ttl: float) -> None:
        # Write in the event loop's thread: a worker thread could outlive a cancelled task, and therefore its lock.
        path = self._directory / f"{name}.json"
        if data is None:
            path.unlink(missing_ok=True)
            return
        with self._open_staged_file(name) as file:
            file.write(data)
            file.truncate()
            os.fsync(file.fileno())
        path.with_suffix(".new").replace(path)

    async def _reserve_space(self, name: str, stored_data: bytes | None) -> bytes | None:
        # With spaces as padding, the staged file is valid JSON exactly when a complete record has overwritten them.
        with self._open_staged_file(name) as file:
            file.write(b" " * (len(stored_data or b"") + RESERVED_SIZE))
        return stored_data

    async def _write_irreplaceable_data(self, name: str, data: bytes) -> None:
        try:
            await self._write_data(name, data, RECORD_TTL)
        except OSError:
            # A copy-on-write file system may fail despite the reservation. Truncation needs no space, frees some,
            # and removes the used refresh token, whose replay would make the issuer revoke the new one.
            os.truncate(self._directory / f"{name}.json", 0)
            await self._write_data(name, data, RECORD_TTL)

    def _open_staged_file(self, name: str) -> BinaryIO:
        """Open the staged file without truncating it, so that a write uses the space that is reserved."""
        flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
        return os.fdopen(os.open(self._directory / f"{name}.new", flags, 0o600), "wb")

    def _recover_interrupted_write(self, name: str) -> None:
        """Commit a complete staged file, which may hold the only valid refresh token, or delete a partial one."""
        staged_path = self._directory / f"{name}.new"
        try:
            msgspec.json.decode(staged_path.read_bytes())
        except FileNotFoundError, ValueError:
            staged_path.unlink(missing_ok=True)
        else:
            staged_path.replace(staged_path.with_suffix(".json"))
