"""Which legacy sessions may share cached results.

A session may share results with equal sessions from its `initialize` until its state may have diverged. Only the
process that saw the `initialize` uses the cache for it. Other processes report divergence through the session's tag.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from cachetools import LRUCache

from ..stores import CacheBackend
from ..wire.messages import Result
from .tags import get_session_tag

type FetchResult = Callable[[str, dict[str, Any]], Awaitable[Result | None]]
"""Sends a method and its parameters with the current request's credentials. Returns None on any failure."""

MAX_SESSIONS = 10_000
LIVENESS_TTL = 0.25
"""Seconds after a successful response for which a session is assumed to exist without a `ping`."""


class LegacySession(msgspec.Struct, gc=False):
    """The cache's view of one session."""

    fingerprint: bytes
    """A digest of all that the server learned from `initialize`, other than the client's name."""
    tag: int
    initial_generation: int | None
    confirmed_at: float
    has_diverged: bool = False

    def confirm(self) -> None:
        """Record that the server has just accepted a request in this session."""
        self.confirmed_at = time.monotonic()

    async def check_liveness(self, fetch_result: FetchResult) -> bool:
        """Return False if the session may have expired. A hit would then hide the server's 404."""
        if time.monotonic() > self.confirmed_at + LIVENESS_TTL:
            if await fetch_result("ping", {}) is None:
                return False
            self.confirm()
        return True


class SessionTracker:
    """The sessions that were initialized through this process."""

    def __init__(self, backend: CacheBackend) -> None:
        self._backend = backend
        self._sessions = LRUCache[tuple[str, bytes], LegacySession](MAX_SESSIONS)

    def get_session(self, server: str, session_id: bytes) -> LegacySession | None:
        return self._sessions.get((server, session_id))

    async def add_session(self, server: str, session_id: bytes, fingerprint: bytes) -> None:
        tag = get_session_tag(server, session_id)
        generation = await self._backend.get_generation((tag,))
        session = LegacySession(fingerprint, tag, generation, time.monotonic())
        # If a server reuses an ID, the state of the earlier session may still exist.
        session.has_diverged = self.get_session(server, session_id) is not None
        self._sessions[server, session_id] = session

    async def mark_diverged(self, server: str, session_id: bytes) -> None:
        """Stop the session from reading or storing results, in whichever process it was initialized."""
        if session := self.get_session(server, session_id):
            session.has_diverged = True
        else:
            await self._backend.invalidate((get_session_tag(server, session_id),))

    async def is_shareable(self, session: LegacySession) -> bool:
        """Return True if no process has marked `session` as diverged."""
        generation = await self._backend.get_generation((session.tag,))
        return not session.has_diverged and generation is not None and generation == session.initial_generation
