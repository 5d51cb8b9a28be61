"""Indexes over grants. A record table cannot be enumerated, so each user's grants and all users are listed here."""

import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from ..stores import Store
from .keys import BrokerKeys, compute_digest

DIRECTORY_SHARD_COUNT = 256

_INDEX_VERSION = "1"
_DIRECTORY_VERSION = "1"
_DIRECTORY_EXPIRY_MARGIN = 86400
"""Seconds by which a directory entry outlives its grant, so that a user's logins rewrite it at most once a day."""


class UserIndex:
    """Map each of at most `capacity` subjects to its grant IDs. Every method raises `StoreError` if the store fails.

    Each secret has its own records, because one that is sealed with a removed secret can never be replaced. Writes
    use the current secret, and reads use all of them.
    """

    def __init__(self, store: Store, keys: BrokerKeys, capacity: int) -> None:
        self._grant_lists = store.get_record_table("broker-people", capacity)
        self._directory = store.get_record_table("broker-subjects", capacity + DIRECTORY_SHARD_COUNT)
        self._directory_sealer = keys.create_sealer(dict[str, int], "subjects")
        self._salts = [key.hex() for key in keys.derive_keys("people", 16)]
        self.id = compute_digest(self._salts[0])[:8]
        """Identifies the current secret's index."""

    async def add_grant(
        self, subject: str, grant_id: str, expires_at: float, make_room: Callable[[list[str]], Awaitable[list[str]]]
    ) -> None:
        """List `grant_id` until at least `expires_at`. `make_room` returns those of the listed IDs to keep."""
        expires_at = await self._add_subject(subject, expires_at)
        key = compute_digest(self._salts[0], subject)
        while True:
            record = await self._grant_lists.get(key)
            grant_ids = _parse_grant_ids(record)
            if grant_id in grant_ids:
                return
            new_record = " ".join((_INDEX_VERSION, *await make_room(grant_ids), grant_id)).encode()
            if await self._grant_lists.compare_and_swap(key, record, new_record, max(expires_at - time.time(), 1)):
                return

    async def get_grant_ids(self, subject: str) -> set[str]:
        """Return the IDs that are listed for `subject`. Some of those grants may have ended."""
        records = [await self._grant_lists.get(compute_digest(salt, subject)) for salt in self._salts]
        return {grant_id for record in records for grant_id in _parse_grant_ids(record)}

    async def iter_subjects(self) -> AsyncIterator[str]:
        """Yield each subject that may have a grant, once."""
        for shard in range(DIRECTORY_SHARD_COUNT):
            subjects = set[str]()
            for salt in self._salts:
                key = _build_directory_key(salt, shard)
                subjects.update(self._unseal_shard(key, await self._directory.get(key)))
            for subject in subjects:
                yield subject

    async def _add_subject(self, subject: str, expires_at: float) -> float:
        """List `subject` until at least `expires_at`, and return a time by which all its listed grants have expired."""
        shard = int.from_bytes(hashlib.sha256(subject.encode()).digest()[:4]) % DIRECTORY_SHARD_COUNT
        key = _build_directory_key(self._salts[0], shard)
        while True:
            record = await self._directory.get(key)
            expiry_times = self._unseal_shard(key, record)
            if expiry_times.get(subject, 0) >= expires_at:
                return expiry_times[subject]
            expiry_times[subject] = int(expires_at + _DIRECTORY_EXPIRY_MARGIN)
            new_record = self._directory_sealer.seal(expiry_times, [key]).encode()
            if await self._directory.compare_and_swap(
                key, record, new_record, max(expiry_times.values()) - time.time()
            ):
                return expiry_times[subject]

    def _unseal_shard(self, key: str, record: bytes | None) -> dict[str, int]:
        """Return the expiry time of each unexpired subject in `record`."""
        expiry_times = self._directory_sealer.unseal((record or b"").decode(), [key]) or {}
        now = time.time()
        return {subject: expiry for subject, expiry in expiry_times.items() if now < expiry}


def _parse_grant_ids(record: bytes | None) -> list[str]:
    return record.decode().split()[1:] if record else []


def _build_directory_key(salt: str, shard: int) -> str:
    return compute_digest(_DIRECTORY_VERSION, salt, str(shard))
