"""Token storage in sealed records of a shared store."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from ...crypto import Sealer, Secret, UnsealError
from ...stores import Store, StoreError
from .base import (
    LOCK_POLL_INTERVAL,
    LOCK_TIMEOUT,
    RECORD_TTL,
    RESERVED_SIZE,
    WRITE_RETRY_INTERVAL,
    StorageKey,
    TokenStorage,
    compute_record_name,
    translate_storage_errors,
)

MAX_RECORDS = 1_000_000
LEASE_MARGIN = 15
"""Time, in seconds, by which the lease of a lock in a store is shorter than the timeout for acquiring that lock.

When the lease expires, its holder has either finished or crashed.
"""
STORE_RETRY_PERIOD = 20
"""Time, in seconds, for which a write of irreplaceable tokens to a store is retried under its lock."""

logger = logging.getLogger("mcpguard")


class SealedTokenStorage(TokenStorage):
    """Store records in `store`, sealed with their keys as context.

    An attacker with write access to the store therefore cannot give one user the tokens of another.
    """

    def __init__(self, store: Store, secret: Secret) -> None:
        self._records = store.get_record_table("client-tokens", MAX_RECORDS)
        self._locks = store.get_record_table("client-locks", MAX_RECORDS)
        self._sealer = Sealer(secret, "client tokens")
        self._unsaved_records = {}

    @asynccontextmanager
    async def acquire_lock(self, key: StorageKey, timeout: float = LOCK_TIMEOUT) -> AsyncIterator[None]:
        name = compute_record_name(key)
        holder_id = secrets.token_bytes(16)
        lease_ttl = timeout - LEASE_MARGIN
        try:
            with translate_storage_errors():
                async with asyncio.timeout(timeout):
                    while not await self._locks.compare_and_swap(name, None, holder_id, lease_ttl):  # noqa: ASYNC110
                        await asyncio.sleep(LOCK_POLL_INTERVAL)
            yield
        finally:
            with anyio.CancelScope(shield=True), suppress(StoreError):
                await self._locks.compare_and_swap(name, holder_id, None)

    async def _read_data(self, name: str) -> bytes | None:
        sealed = await self._records.get(name)
        try:
            return None if sealed is None else self._sealer.unseal(sealed, [name])
        except UnsealError:
            logger.warning("Cannot unseal the stored record %s with this secret. A new login will replace it.", name)
            return None

    async def _write_data(self, name: str, data: bytes | None, ttl: float) -> None:
        sealed = None if data is None else self._sealer.seal(data, [name], ttl)
        while not await self._records.compare_and_swap(name, await self._records.get(name), sealed, ttl):
            pass

    async def _reserve_space(self, name: str, stored_data: bytes | None) -> bytes | None:
        # A store cannot reserve space, but one that is full or read-only rejects this write.
        padded_data = stored_data and stored_data.rstrip() + b" " * RESERVED_SIZE
        await self._write_data(name, padded_data, RECORD_TTL)
        return padded_data

    async def _write_irreplaceable_data(self, name: str, data: bytes) -> None:
        # Retry under the lock, whose lease keeps other replicas from replaying the used refresh token.
        deadline = time.monotonic() + STORE_RETRY_PERIOD
        while True:
            try:
                return await self._write_data(name, data, RECORD_TTL)
            except StoreError:
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(WRITE_RETRY_INTERVAL)
