"""Rejection of the tokens of revoked subjects, from a copy of the stored list that a background task keeps current."""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import Awaitable, Callable

from .._utils.memoize import memoize_bounded
from ..oauth.principal import Principal
from ..stores import Store, StoreError
from ..wire.errors import InvalidToken, Reason, ServiceUnavailable, TokenRevoked
from .revocation_store import Revocations, RevocationStore, compute_revocation_key

logger = logging.getLogger("mcpguard")

POLL_INTERVAL = 0.5
MAX_STALENESS = 1.0
"""Seconds after the start of a poll for which requests rely on its result."""
IDLE_POLL_COUNT = 600
"""The number of polls without a request after which polling stops, or slows down after `start_polling`."""
IDLE_POLL_INTERVAL = 5.0
MAX_POLL_GAP = 15.0
"""Seconds without a poll after which the list is unusable until it has been read again."""

# Seconds from the start of a poll until requests stop waiting for it. The first poll may have to connect.
_FIRST_POLL_TIMEOUT = 10.0
_POLL_TIMEOUT = 0.25


class RevocationList:
    """The revoked subjects in `store`. `on_change` is called when this process learns of a change.

    While the store is unavailable, the last known list applies if this process was polling when the outage began.
    Otherwise it may lack revocations that have completed, so `synchronize` fails closed.
    """

    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store = RevocationStore(store)
        self._on_change = on_change
        self.after_poll: Callable[[], Awaitable[None]] | None = None
        """Awaited after each successful read of the store by the background task."""
        self._get_keys = memoize_bounded(_compute_keys)
        self._revocations: Revocations = {}
        self._version: bytes | None = None
        self._valid_until = -math.inf
        self._was_used = False
        self._is_failing = False
        self._is_usable = False
        self._polls_when_idle = False
        self._polled_at = -math.inf
        self._task: asyncio.Task[None] | None = None
        self._poll_finished = asyncio.Event()
        self._poll_deadline: float | None = None
        self._wake_requested = asyncio.Event()

    @property
    def is_stale(self) -> bool:
        """True if the caller must await `synchronize` before it calls `find_error`."""
        self._was_used = True
        return time.monotonic() >= self._valid_until

    def start_polling(self) -> None:
        """Poll until `aclose`, also without requests, so that this process has a list when an outage begins."""
        self._polls_when_idle = True
        self._ensure_poller()

    async def check_usability(self) -> bool:
        """Return False if tokens are rejected because the list cannot be read."""
        if not self._is_usable:
            with contextlib.suppress(ServiceUnavailable):
                await self.synchronize()
        return self._is_usable

    async def synchronize(self) -> None:
        """Start polling if it has stopped, and wait for a current result unless the store is slow or failing.

        Raises:
            ServiceUnavailable: The list has not been read since this process started or resumed polling.
        """
        self._detect_poll_gap()
        is_new_poller = self._ensure_poller()
        # With one event loop per request, a poll completes only if its request waits for it.
        if not self._is_failing or (is_new_poller and not self._is_usable):
            if self._poll_deadline is None:  # The process was idle or suspended, or its event loop was blocked.
                self._poll_deadline = self._compute_poll_deadline()
                self._wake_requested.set()
            if (timeout := self._poll_deadline - time.monotonic()) > 0:
                await _wait_for_event(self._poll_finished, timeout)
        if not self._is_usable:
            message = "The list of revoked tokens cannot be read from the store."
            raise ServiceUnavailable(Reason.STORE_UNAVAILABLE, message, retry_after=1)

    def find_error(self, principal: Principal) -> InvalidToken | None:
        """Return an error if the token of `principal` may have been issued before its subject was revoked."""
        if not self._revocations:
            return None
        subject_key, issuer_key = self._get_keys(principal.subject, principal.issuer)
        revoked_at = max(self._revocations.get(subject_key, 0), self._revocations.get(issuer_key, 0))
        if not revoked_at:
            return None
        issued_at = principal.claims.get("iat")
        if isinstance(issued_at, int | float) and issued_at > revoked_at:
            return None
        identity = principal.issuer, principal.subject, principal.client
        return TokenRevoked("The token was revoked.", *identity, iat=issued_at, revoked_at=revoked_at)

    async def revoke_subject(self, subject: str, issuer: str | None) -> None:
        """Revoke the tokens issued so far. Return once every process rejects them, and a new token would be accepted.

        Raises:
            StoreError: The revocation was not recorded.
        """
        key, now = compute_revocation_key(subject, issuer), time.time()
        await self._store.update_revocations(lambda stored: stored | {key: max(now, stored.get(key, 0))})
        await self._load_revocations()
        await asyncio.sleep(MAX_STALENESS)  # This also ends the current second, which is the resolution of `iat`.

    async def clear_revocation(self, subject: str, issuer: str | None) -> bool:
        """Remove the revocation with the same arguments, and return whether there was one. Raise `StoreError`."""
        key = compute_revocation_key(subject, issuer)
        if key not in await self._store.read_revocations():
            return False
        await self._store.update_revocations(lambda stored: {other: stored[other] for other in stored.keys() - {key}})
        await self._load_revocations()
        return True

    async def aclose(self) -> None:
        """Stop polling. It resumes at the next `synchronize`."""
        self._polls_when_idle = False
        task, self._task, self._valid_until = self._task, None, -math.inf
        if task is not None and task.get_loop() is asyncio.get_running_loop():
            task.cancel()
            await asyncio.wait([task])

    def _ensure_poller(self) -> bool:
        """Start the background task unless it is running on this event loop, and return whether it was started."""
        if self._task is not None and not self._task.done() and self._task.get_loop() is asyncio.get_running_loop():
            return False
        self._poll_finished, self._wake_requested = asyncio.Event(), asyncio.Event()
        self._poll_deadline = time.monotonic() + _FIRST_POLL_TIMEOUT
        self._task = asyncio.create_task(self._run_poller(), context=contextvars.Context())
        return True

    async def _run_poller(self) -> None:
        idle_count = 0
        while idle_count < IDLE_POLL_COUNT or self._polls_when_idle:
            await self._poll_store()
            idle_count, self._was_used = 0 if self._was_used else idle_count + 1, False
            is_idle = idle_count >= IDLE_POLL_COUNT and self._polls_when_idle and self._is_usable
            await _wait_for_event(self._wake_requested, IDLE_POLL_INTERVAL if is_idle else POLL_INTERVAL)
            self._wake_requested.clear()

    async def _poll_store(self) -> None:
        started_at = time.monotonic()
        self._detect_poll_gap()
        self._poll_deadline = self._poll_deadline or self._compute_poll_deadline()
        try:
            await self._load_revocations()
            self._is_usable, self._polled_at = True, time.monotonic()
            if self.after_poll is not None:
                await self.after_poll()
        except StoreError as error:
            if not self._is_failing:
                outcome = "the last known one applies" if self._is_usable else "requests with a token get 503"
                logger.error("Cannot read the revocation list, so %s until a retry succeeds: %s", outcome, error)
            self._is_failing, self._polled_at = True, time.monotonic()
        else:
            if self._is_failing:
                logger.warning("The revocation list can be read again.")
            self._is_failing, self._valid_until = False, started_at + MAX_STALENESS
        finally:
            self._poll_finished.set()
            self._poll_finished, self._poll_deadline = asyncio.Event(), None

    def _detect_poll_gap(self) -> None:
        """Mark the list as unusable if this process was idle or suspended for longer than `MAX_POLL_GAP`."""
        if self._is_usable and time.monotonic() - self._polled_at > MAX_POLL_GAP:
            self._is_usable = self._is_failing = False
            self._poll_deadline = self._poll_deadline and self._compute_poll_deadline()

    def _compute_poll_deadline(self) -> float:
        return time.monotonic() + (_POLL_TIMEOUT if self._is_usable else _FIRST_POLL_TIMEOUT)

    async def _load_revocations(self) -> None:
        version = await self._store.read_version()
        if version is None and self._revocations:
            # The store has lost its data, for example in a Redis restart.
            await self._store.update_revocations(lambda stored: self._revocations | stored)
        elif version != self._version:
            previous_version = self._version
            revocations = await self._store.read_revocations()
            # A concurrent load may have applied a newer list. The next poll resolves that.
            is_superseded = self._version != previous_version
            self._revocations = revocations | self._revocations if is_superseded else revocations
            self._version = None if is_superseded else version
            self._on_change()


def _compute_keys(subject: str, issuer: str) -> tuple[bytes, bytes]:
    return compute_revocation_key(subject, None), compute_revocation_key(subject, issuer)


async def _wait_for_event(event: asyncio.Event, timeout: float) -> None:
    try:
        async with asyncio.timeout(timeout):
            await event.wait()
    except TimeoutError:
        return
