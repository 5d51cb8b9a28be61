"""Grant storage: one sealed record for each login. Only users whom the access policy allows have records."""

import asyncio
import contextlib
import copy
import functools
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import msgspec
from cachetools import LRUCache

from ..stores import Store, StoreError
from ..stores.write_retries import WriteRetrier
from ..tokens.jwks import Lease
from .access_policy import AuthorizedUser
from .keys import BrokerKeys, compute_digest
from .providers import UpstreamSession
from .quotas import QuotaTracker
from .user_index import UserIndex

CODE_TTL = 60
MAX_CODES = 10_000
MAX_CODES_PER_USER = 200
"""Maximum number of authorization codes that one user can obtain per minute."""
MAX_GRANTS = 100_000
MAX_GRANTS_PER_USER = 100
LEASE_DURATION = 30
"""Seconds between store lookups for a grant, and so the longest that other replicas accept a revoked grant's tokens."""

_MAX_LEASES = 10_000
_REDEMPTION_PREFIX = b"redeeming:1:"
"""The prefix of the record that replaces a pending grant while one request redeems its code."""
_REDEMPTION_POLL_INTERVAL = 0.05
_MAX_REDEMPTION_POLLS = 100


class Grant(msgspec.Struct, frozen=True, kw_only=True):
    """One user's authorization of one client. The encoded field names are a stored format."""

    scopes: tuple[str, ...]
    """The scopes that the user consented to. A token has the subset that the policy allows when it is issued."""
    user: AuthorizedUser = msgspec.field(name="person")
    session: UpstreamSession
    expires_at: float = msgspec.field(name="expires")
    generation: int = 0
    """The generation of the only refresh token that has not been used."""
    issue_times: tuple[float, ...] = msgspec.field(name="issued", default=())
    """The times at which the most recent generations were issued, oldest first."""
    locked_until: float = msgspec.field(name="busy_until", default=0)
    """Until this time, one request has exclusive use of the provider's refresh token, which may be single-use."""
    refreshed_at: float = 0
    client_id: str = ""
    client_name: str = ""
    index_id: str = ""
    """The `UserIndex.id` of the index that lists this grant."""

    @property
    def last_used_at(self) -> float:
        """The time of the login, or of the last refresh at the provider."""
        return max(self.refreshed_at, self.issue_times[-1])


class StoredGrant(msgspec.Struct, frozen=True):
    """A grant and the exact record that it was read from, which is the expected value for a compare-and-swap."""

    id: str
    grant: Grant
    record: bytes


@dataclass(slots=True)
class _GrantStatus:
    """This process's knowledge of a grant. `TokenVerifier` keeps a reference to `lease` with each cached token."""

    lease: Lease = field(default_factory=Lease)
    has_ended: bool = False
    """The grant was revoked or has expired. The lease is never renewed, even during an outage of the store."""

    def mark_ended(self) -> None:
        self.has_ended = True
        self.lease.expires_at = 0


class GrantStore:
    """Store pending and active grants. Every method except `get_lease` raises `StoreError` if the store fails."""

    def __init__(self, store: Store, keys: BrokerKeys, write_retrier: WriteRetrier | None = None) -> None:
        # Pending grants have their own table, so that unredeemed codes use none of the capacity for active grants.
        self._pending_grants = store.get_record_table("broker-codes", MAX_CODES)
        self._active_grants = store.get_record_table("broker-grants", MAX_GRANTS)
        self._user_index = UserIndex(store, keys, MAX_GRANTS)
        self._revocation_times = store.get_record_table("broker-revoked-codes-v1", MAX_CODES)
        self._write_retrier = write_retrier or WriteRetrier()
        self._code_quota = QuotaTracker("login", MAX_CODES_PER_USER)
        self._sealer = keys.create_sealer(Grant, "grant")
        self._statuses = LRUCache[str, _GrantStatus](_MAX_LEASES)
        self.index_id = self._user_index.id

    async def save_pending_grant(self, grant: Grant) -> str:
        """Store `grant` for `CODE_TTL` seconds and return its ID.

        Raises:
            TemporarilyUnavailable: The user has reached `MAX_CODES_PER_USER`.
        """
        self._code_quota.consume_quota(grant.user.subject)
        grant_id, grant = secrets.token_urlsafe(16), copy.replace(grant, refreshed_at=time.time())
        await self._pending_grants.compare_and_swap(grant_id, None, self._seal_grant(grant_id, grant), CODE_TTL)
        return grant_id

    async def is_pending(self, grant_id: str) -> bool:
        """Return True if the code for `grant_id` has neither been redeemed nor expired."""
        return self._unseal_grant(grant_id, await self._pending_grants.get(grant_id)) is not None

    async def activate_grant(self, grant_id: str, client_id: str, last_data_loss_time: float) -> Grant | None:
        """Make a pending grant active and return it. A store failure leaves it pending.

        Return None if it is not pending, its subject was revoked, or the store has lost data after
        `last_data_loss_time`. The caller must then revoke `grant_id`.
        """
        for _ in range(_MAX_REDEMPTION_POLLS):
            await self._write_retrier.flush_write(_build_write_key(grant_id))
            record = await self._pending_grants.get(grant_id)
            if record and record.startswith(_REDEMPTION_PREFIX):
                await asyncio.sleep(_REDEMPTION_POLL_INTERVAL)
            elif (pending := self._unseal_grant(grant_id, record)) is None:
                return None
            elif result := await self._try_activate_grant(pending, client_id, last_data_loss_time):
                grant, is_valid = result
                return grant if is_valid else None
        raise StoreError("another request has not finished redeeming the code")

    async def get_last_data_loss_time(self) -> float:
        """Return the last time at which the table of pending grants may have lost writes."""
        return await self._pending_grants.get_last_data_loss_time()

    async def get_grant(self, grant_id: str) -> StoredGrant | None:
        """Return the active grant `grant_id`, or None if it is revoked, expired or cannot be unsealed."""
        return self._unseal_grant(grant_id, await self._active_grants.get(grant_id))

    async def replace_grant(self, stored: StoredGrant, grant: Grant) -> StoredGrant | None:
        """Replace `stored` with `grant`. Return None if it has been changed or revoked since it was read."""
        record = self._seal_grant(stored.id, grant)
        was_replaced = await self._active_grants.compare_and_swap(stored.id, stored.record, record, _compute_ttl(grant))
        return StoredGrant(stored.id, grant, record) if was_replaced else None

    async def confirm_grant(self, stored: StoredGrant) -> bool:
        """Write `stored` again, so that it survives a failover. Return False if it has changed since it was read."""
        ttl = _compute_ttl(stored.grant)
        return await self._active_grants.compare_and_swap(stored.id, stored.record, stored.record, ttl)

    async def revoke_grant(self, grant_id: str) -> None:
        """Delete the active grant `grant_id`, if any. This process rejects its access tokens immediately."""
        while record := await self._active_grants.get(grant_id):
            await self._active_grants.compare_and_swap(grant_id, record, None)
        self._statuses.setdefault(grant_id, _GrantStatus()).mark_ended()

    async def revoke_subject_grants(self, subject: str) -> int:
        """Revoke the grants and unredeemed codes of `subject`, and return the number of active grants revoked."""
        key, now = compute_digest(subject), repr(time.time()).encode()
        table = self._revocation_times
        while not await table.compare_and_swap(key, await table.get(key), now, 2 * CODE_TTL):
            pass
        grants = await self.get_subject_grants(subject)
        for stored in grants:
            await self.revoke_grant(stored.id)
        return len(grants)

    async def get_subject_grants(self, subject: str) -> list[StoredGrant]:
        """Return the active grants of `subject`."""
        grant_ids = await self._user_index.get_grant_ids(subject)
        return [stored for grant_id in grant_ids if (stored := await self.get_grant(grant_id))]

    async def iter_grants(self) -> AsyncIterator[StoredGrant]:
        """Yield every active grant that is in the user index."""
        async for subject in self._user_index.iter_subjects():
            for stored in await self.get_subject_grants(subject):
                yield stored

    async def ensure_indexed(self, stored: StoredGrant) -> None:
        """Add a grant to the user index, unless it was added under the current secret."""
        if stored.grant.index_id != self.index_id:
            await self._add_to_user_index(stored.id, stored.grant)

    async def get_lease(self, grant_id: str) -> Lease | None:
        """Return the lease during which the grant's access tokens need no store lookup, or None if it has ended."""
        status = self._statuses.setdefault(grant_id, _GrantStatus())
        if not status.has_ended and status.lease.expires_at <= time.time():
            # During an outage of the store, a token is accepted on its signature and its short lifetime alone.
            with contextlib.suppress(StoreError):
                if await self.get_grant(grant_id) is None:
                    status.mark_ended()
            if not status.has_ended:
                status.lease.expires_at = time.time() + LEASE_DURATION
        return None if status.has_ended else status.lease

    async def _try_activate_grant(
        self, pending: StoredGrant, client_id: str, last_data_loss_time: float
    ) -> tuple[Grant, bool] | None:
        """Return the active grant and whether it is valid, or None if another request is redeeming the code."""
        grant = copy.replace(pending.grant, issue_times=(time.time(),), client_id=client_id, index_id=self.index_id)
        record = self._seal_grant(pending.id, grant)
        write_key = _build_write_key(pending.id)
        # A write that fails may still take effect. The unique marker lets only this request undo it.
        marker = _REDEMPTION_PREFIX + secrets.token_hex(8).encode()
        try:
            if not await self._pending_grants.compare_and_swap(pending.id, pending.record, marker, CODE_TTL):
                return None
            await self._active_grants.compare_and_swap(pending.id, None, record, _compute_ttl(grant))
            await self._add_to_user_index(pending.id, grant)
            # These checks follow the writes, so that a concurrent revocation or data loss cannot go undetected.
            revoked_at = float(await self._revocation_times.get(compute_digest(grant.user.subject)) or "-inf")
            is_valid = revoked_at < grant.refreshed_at and await self.get_last_data_loss_time() <= last_data_loss_time
        except BaseException:
            undo = functools.partial(self._undo_activation, pending, marker, record)
            self._write_retrier.schedule_write(write_key, undo, time.time() + CODE_TTL)
            with contextlib.suppress(StoreError):
                await self._write_retrier.flush_write(write_key)
            raise
        delete_marker = functools.partial(self._pending_grants.compare_and_swap, pending.id, marker, None)
        try:
            await delete_marker()
        except StoreError:
            self._write_retrier.schedule_write(write_key, delete_marker, time.time() + CODE_TTL)
        return grant, is_valid

    async def _undo_activation(self, pending: StoredGrant, marker: bytes, active_record: bytes) -> None:
        await self._active_grants.compare_and_swap(pending.id, active_record, None)
        await self._pending_grants.compare_and_swap(pending.id, marker, pending.record, CODE_TTL)

    async def _add_to_user_index(self, grant_id: str, grant: Grant) -> None:
        await self._user_index.add_grant(grant.user.subject, grant_id, grant.expires_at, self._evict_grants)

    async def _evict_grants(self, grant_ids: list[str]) -> list[str]:
        """Revoke the least recently refreshed of one user's `grant_ids` until another fits, and return the rest."""
        keep_count = MAX_GRANTS_PER_USER - 1
        if len(grant_ids) <= keep_count:
            return grant_ids
        active_grants = [stored for grant_id in grant_ids if (stored := await self.get_grant(grant_id))]
        active_grants.sort(key=lambda stored: stored.grant.issue_times[-1], reverse=True)
        for stored in active_grants[keep_count:]:
            await self.revoke_grant(stored.id)
        return [stored.id for stored in active_grants[:keep_count]]

    def _unseal_grant(self, grant_id: str, record: bytes | None) -> StoredGrant | None:
        if record is None:
            return None
        grant = self._sealer.unseal(record.decode(), [grant_id])
        if grant is None or grant.expires_at <= time.time():
            return None
        return StoredGrant(grant_id, grant, record)

    def _seal_grant(self, grant_id: str, grant: Grant) -> bytes:
        return self._sealer.seal(grant, [grant_id]).encode()


def _build_write_key(grant_id: str) -> str:
    return f"code {grant_id}"  # `GrantRefresher` uses the plain grant ID with the same `WriteRetrier`.


def _compute_ttl(grant: Grant) -> float:
    return max(grant.expires_at - time.time(), 1)
