"""Refreshing a grant at the provider, under a lock in the store. No transient failure ends a grant."""

import asyncio
import contextlib
import copy
import functools
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from .._utils.single_flight import SingleFlight
from ..stores import StoreError
from ..stores.write_retries import WriteRetrier
from .access_policy import AccessPolicy, UserNotAllowed
from .grants import Grant, GrantStore, StoredGrant
from .providers import IdentityProvider, UpstreamSession, UpstreamSessionEnded
from .unsaved_refresh import RefreshJournal, UnsavedRefresh

CONCURRENT_REUSE_PERIOD = 30
"""Seconds during which any used refresh token is treated as the client's own race or retry instead of theft."""
PROVIDER_TOKEN_MARGIN = 60
"""The provider's access token is refreshed when it has fewer seconds than this left."""
PROVIDER_TIMEOUT = 25
"""Maximum time, in seconds, for all provider requests of one refresh."""
TAKEOVER_DELAY = 3
"""Seconds that the holder of an expired lock gets to store the provider's new tokens, once the store is writable."""
LOCK_TTL = 30
"""It must exceed `TAKEOVER_DELAY` plus `PROVIDER_TIMEOUT`."""
LOCK_TIMEOUT = 10
"""Maximum time, in seconds, that a refresh waits for another refresh of the same grant."""

_LOCK_POLL_INTERVAL = 0.05
_MAX_ISSUE_TIMES = 8


class GrantEnded(Exception):
    """The grant has expired or is revoked. `message` is for the client, and `log_detail` is for the log."""

    def __init__(self, message: str, log_detail: object) -> None:
        super().__init__(message)
        self.log_detail = log_detail


class RefreshResult(NamedTuple):
    """The grant from which to issue tokens. If the store has not confirmed it, they must contain `unsaved`."""

    grant: Grant
    unsaved: UnsavedRefresh | None = None


class _Action(Enum):
    KEEP = auto()
    """Use the grant as it is."""
    RESEND = auto()
    """Send the client the current refresh token again, without asking the provider."""
    REFRESH_PROVIDER = auto()
    """Refresh the provider's tokens and authorize the user again."""
    REISSUE = auto()
    """Also send the client the current refresh token again."""
    ROTATE = auto()
    """Also issue the next refresh token."""
    REVOKE_OUTDATED = auto()
    """End a grant that is older than the refresh token. The store may have lost its revocation too."""
    REVOKE = auto()


_REVOCATION_MESSAGES = {
    _Action.REVOKE: "The refresh token was used before, so its grant is revoked.",
    _Action.REVOKE_OUTDATED: "The store has lost the latest refresh of this grant, so it is revoked. Log in again.",
}


class GrantRefresher:
    """Refresh grants. The previous refresh token stays valid for `refresh_grace` seconds if its successor is unused.

    The public methods raise `GrantEnded`; or `OAuthError`, `ServiceUnavailable`, `StoreError` or `TimeoutError` for a
    failure that leaves the grant and the client's refresh token valid.
    """

    def __init__(
        self,
        grants: GrantStore,
        provider: IdentityProvider,
        access_policy: AccessPolicy,
        refresh_grace: float,
        write_retrier: WriteRetrier,
        journal: RefreshJournal,
    ) -> None:
        self._grants = grants
        self._provider = provider
        self._access_policy = access_policy
        self._refresh_grace = refresh_grace
        self._refreshes = SingleFlight[bytes, RefreshResult | None]()
        self._write_retrier = write_retrier
        self._journal = journal

    async def redeem_refresh_token(
        self, grant_id: str, generation: int, unsaved: UnsavedRefresh | None
    ) -> RefreshResult:
        """Redeem a refresh token of `generation`. `unsaved` is the value that the token was issued with."""
        if unsaved is not None:
            await self._repair_grant(grant_id, unsaved, generation)
        return await self._update_grant(grant_id, lambda grant: self._choose_refresh_action(grant, generation))

    async def get_provider_session(self, grant_id: str) -> UpstreamSession:
        """Return the grant's session at the provider, after a refresh if its access token is about to expire."""
        return (await self._update_grant(grant_id, _choose_provider_token_action)).grant.session

    def _choose_refresh_action(self, grant: Grant, generation: int) -> _Action:
        generation_gap = grant.generation - generation
        if generation_gap == 0:
            return _Action.ROTATE
        if generation_gap < 0:
            return _Action.REVOKE_OUTDATED
        if generation_gap <= len(grant.issue_times):
            time_since_use = time.time() - grant.issue_times[-generation_gap]
            if time_since_use < CONCURRENT_REUSE_PERIOD:
                return _Action.RESEND
            if generation_gap == 1 and time_since_use < self._refresh_grace:
                return _Action.REISSUE
        return _Action.REVOKE

    async def _update_grant(self, grant_id: str, choose_action: Callable[[Grant], _Action]) -> RefreshResult:
        for _ in range(int(LOCK_TIMEOUT / _LOCK_POLL_INTERVAL)):
            await self._write_retrier.flush_write(grant_id)
            stored = await self._grants.get_grant(grant_id)
            if stored is None:
                raise GrantEnded("The grant has expired or was revoked. Log in again.", "the store has no record")
            if 0 < stored.grant.locked_until <= time.time() and await self._replay_journal(grant_id):
                continue
            action = choose_action(stored.grant)
            if action is _Action.KEEP or (action is _Action.RESEND and await self._grants.confirm_grant(stored)):
                return RefreshResult(stored.grant)
            if message := _REVOCATION_MESSAGES.get(action):
                raise await self._revoke_grant(grant_id, message, f"sub {stored.grant.user.subject}")
            if action is not _Action.RESEND and stored.grant.locked_until <= time.time():
                # The task continues if the request is cancelled: the provider may already have rotated its token.
                refresh = functools.partial(self._lock_and_refresh, stored, action)
                if result := await self._refreshes.get_result(action.name.encode() + stored.record, refresh):
                    return result
            await asyncio.sleep(_LOCK_POLL_INTERVAL)
        raise TimeoutError(f"another request still holds the grant's lock after {LOCK_TIMEOUT} seconds")

    async def _lock_and_refresh(self, stored: StoredGrant, action: _Action) -> RefreshResult | None:
        """Perform `action` under the lock. Return None if another request has changed the grant in the meantime."""
        await self._grants.ensure_indexed(stored)
        locked_grant = copy.replace(stored.grant, locked_until=time.time() + LOCK_TTL, index_id=self._grants.index_id)
        grant = copy.replace(locked_grant, locked_until=0)
        try:
            locked = await self._grants.replace_grant(stored, locked_grant)
            if locked is None:
                return None
            if stored.grant.locked_until:
                await asyncio.sleep(TAKEOVER_DELAY)
            if not stored.grant.locked_until or await self._grants.get_grant(stored.id) == locked:
                async with asyncio.timeout(PROVIDER_TIMEOUT):
                    grant = copy.replace(grant, session=await self._provider.refresh_tokens(grant.session))
                    grant = copy.replace(grant, session=await self._provider.fetch_claims(grant.session))
                grant = copy.replace(grant, user=self._access_policy.authorize_user(grant.session.claims, grant.scopes))
                if result := await self._save_refresh(locked, _record_action(grant, action)):
                    return result
        except (UpstreamSessionEnded, UserNotAllowed) as error:
            try:
                current = await self._grants.get_grant(stored.id)
                # If the session has changed, the provider rejected a token that another request had replaced.
                if current is None or current.grant.session == locked_grant.session:
                    raise await self._revoke_grant(stored.id, "The user no longer has access. Log in again.", error)
            except StoreError:
                await self._release_lock(stored.id, locked_grant, grant)
                raise
        except BaseException:
            await self._release_lock(stored.id, locked_grant, grant)
            raise
        await self._release_lock(stored.id, locked_grant, grant)
        return None

    async def _save_refresh(self, locked: StoredGrant, grant: Grant) -> RefreshResult | None:
        """Replace `locked` with `grant`, or return None if it has changed. A failed write is retried later."""
        try:
            return RefreshResult(grant) if await self._grants.replace_grant(locked, grant) else None
        except StoreError:
            # The refresh succeeds, so that the client has a copy if this process exits before the store recovers.
            return RefreshResult(grant, await self._schedule_merge(locked.id, locked.grant, grant))

    async def _release_lock(self, grant_id: str, locked_grant: Grant, unsaved_grant: Grant) -> None:
        """End a refresh that has no response for the client. If the store fails, retry in the background."""
        await self._schedule_merge(grant_id, locked_grant, unsaved_grant)
        with contextlib.suppress(StoreError):
            await self._write_retrier.flush_write(grant_id)

    async def _schedule_merge(self, grant_id: str, locked_grant: Grant, unsaved_grant: Grant) -> UnsavedRefresh:
        """Write `unsaved_grant` in the background. Until then, the journal has the provider's new refresh token."""
        locked_at = locked_grant.locked_until - LOCK_TTL
        unsaved = UnsavedRefresh.from_sessions(locked_at, locked_grant.session, unsaved_grant.session)

        async def write_refresh() -> None:
            await self._merge_refresh(grant_id, locked_grant, unsaved_grant)
            if unsaved.provider_refresh_token:
                await self._journal.delete_entry(grant_id, unsaved)

        try:
            if unsaved.provider_refresh_token:
                await self._journal.write_entry(grant_id, unsaved, locked_grant.expires_at)
        finally:
            self._write_retrier.schedule_write(grant_id, write_refresh, locked_grant.expires_at)
        return unsaved

    async def _merge_refresh(self, grant_id: str, locked_grant: Grant, unsaved_grant: Grant) -> None:
        """Store the changes in `unsaved_grant` and release the lock, whichever of the failed writes took effect."""
        while stored := await self._grants.get_grant(grant_id):
            grant = stored.grant
            if grant.session == locked_grant.session:
                user, refreshed_at = unsaved_grant.user, max(grant.refreshed_at, unsaved_grant.refreshed_at)
                grant = copy.replace(grant, session=unsaved_grant.session, user=user, refreshed_at=refreshed_at)
            if grant.generation < unsaved_grant.generation:
                grant = _advance_generation(grant, time.time())
            if grant.locked_until == locked_grant.locked_until:
                grant = copy.replace(grant, locked_until=0)
            # An unchanged grant is written too, because an earlier write may not have been replicated.
            if await self._grants.replace_grant(stored, grant):
                return

    async def _replay_journal(self, grant_id: str) -> bool:
        """Apply the entry that a process on this machine has left for `grant_id`. Return whether the grant changed."""
        if (unsaved := await self._journal.read_entry(grant_id)) is None:
            return False
        has_changed = await self._repair_grant(grant_id, unsaved)
        await self._journal.delete_entry(grant_id, unsaved)
        return has_changed

    async def _repair_grant(self, grant_id: str, unsaved: UnsavedRefresh, generation: int | None = None) -> bool:
        """Store what the grant lacks of `unsaved`, whose refresh token has `generation`. Return whether it changed."""
        while stored := await self._grants.get_grant(grant_id):
            grant = copy.replace(stored.grant, session=unsaved.repair_session(stored.grant.session))
            if grant.generation + 1 == generation:
                grant = _advance_generation(grant, unsaved.locked_at)
            if grant.locked_until - LOCK_TTL == unsaved.locked_at:
                grant = copy.replace(grant, locked_until=0)
            if grant == stored.grant or await self._grants.replace_grant(stored, grant):
                return grant != stored.grant
        return False

    async def _revoke_grant(self, grant_id: str, message: str, log_detail: object) -> GrantEnded:
        await self._grants.revoke_grant(grant_id)
        return GrantEnded(message, log_detail)


def _choose_provider_token_action(grant: Grant) -> _Action:
    session = grant.session
    is_due = session.expires_at is not None and session.expires_at < time.time() + PROVIDER_TOKEN_MARGIN
    # A token whose whole lifetime is below the margin would otherwise be refreshed on every call.
    is_new = session.expires_at is not None and time.time() < (grant.last_used_at + session.expires_at) / 2
    return _Action.REFRESH_PROVIDER if is_due and not is_new and session.refresh_token else _Action.KEEP


def _record_action(grant: Grant, action: _Action) -> Grant:
    now = time.time()
    return copy.replace(_advance_generation(grant, now) if action is _Action.ROTATE else grant, refreshed_at=now)


def _advance_generation(grant: Grant, issued_at: float) -> Grant:
    issue_times = (*grant.issue_times, issued_at)[-_MAX_ISSUE_TIMES:]
    return copy.replace(grant, generation=grant.generation + 1, issue_times=issue_times)
