"""The stored list of revoked subjects."""

import hashlib
import secrets
import time
from collections.abc import Callable

import msgspec

from ..stores import Store, StoreError, StoreFull

MAX_REVOCATIONS = 10_000
MIN_RETENTION = 90 * 86400
"""Seconds after which a revocation may be evicted from a full list."""

type Revocations = dict[bytes, float]
"""The Unix time of each revocation, by `compute_revocation_key`."""

_RECORD_TTL = 10 * 365 * 86400
_MAX_UPDATE_ATTEMPTS = 100
# Pollers read only the small version record. It is written after the list.
_LIST_KEY, _VERSION_KEY = "list", "version"


def compute_revocation_key(subject: str, issuer: str | None) -> bytes:
    """Return the key for `subject` at `issuer`, or at every issuer for None."""
    return hashlib.sha256(f"{issuer!a} {subject!a}".encode()).digest()[:16]


class RevocationStore:
    """Read and update the list in `store`. Every method raises `StoreError` if the store fails."""

    def __init__(self, store: Store) -> None:
        self._table = store.get_record_table("revocations-v1", 2)

    async def read_version(self) -> bytes | None:
        """Return a value that changes with each update, or None if the store has no list."""
        return await self._table.get(_VERSION_KEY)

    async def read_revocations(self) -> Revocations:
        return _decode_revocations(await self._table.get(_LIST_KEY))

    async def update_revocations(self, transform: Callable[[Revocations], Revocations]) -> None:
        """Atomically replace the list with `transform(list)`. Raise `StoreFull` if the result is too long."""
        await self._update_record(
            _LIST_KEY, lambda record: msgspec.msgpack.encode(_evict_revocations(transform(_decode_revocations(record))))
        )
        await self._update_record(_VERSION_KEY, lambda _: secrets.token_bytes(16))

    async def _update_record(self, key: str, transform: Callable[[bytes | None], bytes]) -> None:
        for _ in range(_MAX_UPDATE_ATTEMPTS):
            current = await self._table.get(key)
            if await self._table.compare_and_swap(key, current, transform(current), _RECORD_TTL):
                return
        raise StoreError(f"{_MAX_UPDATE_ATTEMPTS} attempts to update the revocation list conflicted with others")


def _decode_revocations(record: bytes | None) -> Revocations:
    try:
        return {} if record is None else msgspec.msgpack.decode(record, type=dict[bytes, float])
    except msgspec.DecodeError:
        raise StoreError("the revocation list is corrupt") from None


def _evict_revocations(revocations: Revocations) -> Revocations:
    if len(revocations) <= MAX_REVOCATIONS:
        return revocations
    by_age = sorted(revocations.items(), key=lambda item: item[1])
    if by_age[-MAX_REVOCATIONS - 1][1] > time.time() - MIN_RETENTION:
        raise StoreFull(f"{MAX_REVOCATIONS} subjects were revoked in the last {MIN_RETENTION // 86400} days")
    return dict(by_age[-MAX_REVOCATIONS:])
