"""Copies of a refresh's result, for the client and for the local disk, while the store has not confirmed it."""

import contextlib
import copy
import time
from typing import Self

import msgspec

from ..stores import Store, StoreError
from .keys import BrokerKeys, compute_digest
from .providers import UpstreamSession

MAX_PROVIDER_TOKEN_SIZE = 8 * 1024
"""A longer refresh token of the provider is omitted, so that the client's token request stays below the body limit."""
MAX_JOURNAL_ENTRIES = 10_000


class UnsavedRefresh(msgspec.Struct, frozen=True, array_like=True):
    """Part of a sealed refresh token. Any process can repair the grant from it. The field order is a stored format."""

    locked_at: float
    """The Unix time at which the refresh locked the grant."""
    replaced_token_digest: str
    provider_refresh_token: str | None

    def __repr__(self) -> str:
        return f"UnsavedRefresh(locked_at={self.locked_at})"

    @classmethod
    def from_sessions(cls, locked_at: float, previous: UpstreamSession, current: UpstreamSession) -> Self:
        """Describe the refresh that replaced the session `previous` with `current`."""
        token = current.refresh_token
        is_needed = token != previous.refresh_token and len(msgspec.json.encode(token)) <= MAX_PROVIDER_TOKEN_SIZE
        return cls(locked_at, _digest_refresh_token(previous), token if is_needed else None)

    def repair_session(self, session: UpstreamSession) -> UpstreamSession:
        """Return `session` with the provider's new refresh token, if it still has the one that this refresh spent."""
        if self.provider_refresh_token is None or _digest_refresh_token(session) != self.replaced_token_digest:
            return session
        return copy.replace(session, refresh_token=self.provider_refresh_token)


class RefreshJournal:
    """The latest `UnsavedRefresh` of each grant, sealed in `local_store`. Failures are ignored: the store logs them."""

    def __init__(self, local_store: Store, keys: BrokerKeys) -> None:
        self._table = local_store.get_record_table("broker-unsaved-refreshes-v1", MAX_JOURNAL_ENTRIES)
        self._sealer = keys.create_sealer(UnsavedRefresh, "unsaved refresh")

    async def write_entry(self, grant_id: str, unsaved: UnsavedRefresh, expires_at: float) -> None:
        with contextlib.suppress(StoreError):
            record = self._sealer.seal(unsaved, [grant_id]).encode()
            await self._table.compare_and_swap(
                grant_id, await self._table.get(grant_id), record, expires_at - time.time()
            )

    async def read_entry(self, grant_id: str) -> UnsavedRefresh | None:
        with contextlib.suppress(StoreError):
            if record := await self._table.get(grant_id):
                return self._sealer.unseal(record.decode(), [grant_id])
        return None

    async def delete_entry(self, grant_id: str, unsaved: UnsavedRefresh) -> None:
        """Delete the entry of `grant_id` if it equals `unsaved`."""
        with contextlib.suppress(StoreError):
            await self._table.compare_and_swap(grant_id, self._sealer.seal(unsaved, [grant_id]).encode(), None)


def _digest_refresh_token(session: UpstreamSession) -> str:
    return compute_digest(session.refresh_token or "")
