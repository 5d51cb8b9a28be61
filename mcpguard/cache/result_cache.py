"""The result cache, independent of the transport.

The ASGI middleware and the httpx2 transport use it in the same order: `get_result`, on a miss `wait_for_inflight`,
and if that also returns None, `start_fill`.
"""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence

from ..policy import CacheSettings
from ..policy.cache import Hint
from ..stores import CacheBackend, CacheEntry
from ..wire.constants import CACHEABLE_METHODS, LIST_METHODS
from ..wire.headers import parse_header_list
from ..wire.messages import JSONRPCMessage, Result
from .collapsing import InflightRequest, RequestCollapser
from .diagnostics import NotCachedLog
from .directives import CacheDirectives, NotCachedReason, get_cache_directives, get_policy_hint
from .keys import CacheLookup
from .legacy_hints import HintProber
from .sessions import FetchResult, LegacySession, SessionTracker
from .tags import get_method_tag, get_notification_tags, get_request_tags, get_resource_tags
from .writes import LastWrite, WriteTracker

_MAX_AWAITED_REQUESTS = 3
"""Maximum number of in-flight requests that one request waits for, if each is cancelled or invalidated."""


class ResultCache:
    """Cache MCP results in `backend`, and collapse concurrent misses.

    The `server` argument of the methods distinguishes the servers that share one cache, as they do in a client.
    """

    def __init__(
        self,
        settings: CacheSettings,
        backend: CacheBackend,
        clock: Callable[[], float] = time.time,
        log_level: int = logging.WARNING,
    ) -> None:
        self.settings = settings
        self.backend = backend
        self.clock = clock
        self.collapser = RequestCollapser()
        self.writes = WriteTracker(self.backend)
        self.sessions = SessionTracker(self.backend)
        self.not_cached_log = NotCachedLog(log_level)
        self.receives_list_changes: Callable[[], bool] = lambda: False
        """Returns True while every list change that the server announces reaches `handle_notification`."""
        self._hint_prober = HintProber()

    async def find_session(self, server: str, session_id: bytes) -> LegacySession | NotCachedReason:
        """Return the legacy session with `session_id`, or why it must not use the cache."""
        session = self.sessions.get_session(server, session_id)
        if session is None:
            return NotCachedReason.UNKNOWN_SESSION
        return session if await self.sessions.is_shareable(session) else NotCachedReason.DIVERGED_SESSION

    async def get_result(self, lookup: CacheLookup, max_stale: float = 0) -> Result | None:
        """Return the cached result with its remaining TTL.

        Return None if there is no entry, if the user's last write may have changed the result, or if it expired
        `max_stale` or more seconds ago.
        """
        entry = await self._get_entry(lookup, lookup.keys)
        if entry is not None and (user_tag := lookup.partition.user_tag) is not None:
            last_write = await self.writes.get_last_write(user_tag)
            if entry.requested_at < last_write.written_at:
                entry = await self._get_entry_after_write(lookup, last_write)
        if entry is None:
            return None
        remaining_ttl = entry.expires_at - self.clock()
        if remaining_ttl + max_stale <= 0:
            return None
        # Legacy revisions have no `ttlMs`.
        return Result.from_bytes(
            entry.value, max(int(remaining_ttl * 1000), 0) if lookup.request.is_stateless else None
        )

    async def _get_entry(self, lookup: CacheLookup, keys: list[bytes]) -> CacheEntry | None:
        entry = await self.backend.get(*keys)
        if entry is None or not entry.vary:
            return entry
        # `entry` has no result. It only names the `Vary` headers that select the variant's key.
        return await self.backend.get(*lookup.build_variant_keys(entry.vary, keys))

    async def _get_entry_after_write(self, lookup: CacheLookup, last_write: LastWrite) -> CacheEntry | None:
        """Return an entry from before the user's last write, if that write is known not to have changed it."""
        if lookup.request.method == "server/discover":
            entry = await self._get_entry(lookup, lookup.keys)
        elif lookup.request.method in LIST_METHODS and self.receives_list_changes() and lookup.partition.public:
            # A server announces a change of a public list to everyone, but on another stream than the call's.
            public_keys = [lookup.build_key(lookup.partition.public)]
            if await self._get_entry(lookup, public_keys) is None:
                return None
            await last_write.wait_for_notifications()
            entry = await self._get_entry(lookup, public_keys)
        else:
            return None
        return entry if entry is not None and entry.requested_at > last_write.failed_at else None

    async def wait_for_inflight(self, lookup: CacheLookup) -> Result | None:
        """Wait for an equivalent in-flight request, and return its result if it can be shared.

        After None, call `start_fill` without awaiting anything else, so that the other waiters find the new request.
        """
        loop = asyncio.get_running_loop()
        started_at, awaited_count = loop.time(), 0
        while awaited_count < _MAX_AWAITED_REQUESTS:
            match = self.collapser.find_inflight(lookup, elapsed=loop.time() - started_at)
            if match is None:
                break
            inflight, timeout = match
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await inflight.completed.wait()
                awaited_count += 1
            result = await self.get_result(lookup)
            if result is not None or inflight.is_unshareable:
                return result
        return None

    @contextlib.asynccontextmanager
    async def start_fill(
        self, lookup: CacheLookup, fetch_result: FetchResult, session: LegacySession | None = None
    ) -> AsyncIterator[CacheFill]:
        """Register an in-flight request. Inside the block, send it and pass its response to the `CacheFill`.

        `fetch_result` is used to learn the hint for a legacy request, which belongs to `session` if that is given.
        """
        partition, tags = lookup.partition, get_request_tags(lookup.server, lookup.request)
        if partition.entry_tag is not None and lookup.request.method != "server/discover":
            tags += (partition.entry_tag,)
        with self.collapser.register_inflight(lookup, tags) as inflight:
            hint = get_policy_hint(lookup.request, self.settings)
            if hint is None and not lookup.request.is_stateless:
                hint = await self._hint_prober.get_hint(lookup, fetch_result)
            if partition.user_tag is not None:
                await self.writes.get_last_write(partition.user_tag)  # Earlier writes get an earlier time.
            yield CacheFill(self, lookup, inflight, await self.backend.get_generation(tags), hint, session)

    async def handle_notification(self, message: JSONRPCMessage, server: str = "") -> bool:
        """Invalidate the results that `message` reports as changed, and return True if it is such a notification.

        Await this before forwarding the message.
        """
        if tags := get_notification_tags(server, message):
            await self.invalidate_tags(tags)
        return bool(tags)

    async def invalidate(self, method: str | None = None, *, uri: str | None = None, server: str = "") -> None:
        """Invalidate the results of `method`, those of the resource `uri` and its ancestors, or by default all.

        Raises:
            ValueError: `method` is not cacheable, or `uri` is combined with a method other than `resources/read`.
        """
        if method is not None and method not in CACHEABLE_METHODS:
            raise ValueError(f"method must be one of {', '.join(sorted(CACHEABLE_METHODS))}, got {method!r}")
        if uri is None:
            if method is None:
                self._hint_prober.clear()
            await self.invalidate_tags([get_method_tag(server, method)])
            return
        if method not in (None, "resources/read"):
            raise ValueError(f"method must be 'resources/read' or None if uri is given, got {method!r}")
        # `str` accepts the URL objects of frameworks, such as pydantic's `AnyUrl`.
        await self.invalidate_tags(get_resource_tags(server, str(uri)))

    async def invalidate_tags(self, tags: Sequence[int]) -> None:
        """Invalidate the results that have one of `tags`, including those that are in flight."""
        await self.backend.invalidate(tags)
        self.collapser.release_waiters(tags)


class CacheFill:
    """Store the response to one upstream request.

    `generation` was read before the request was sent, so an invalidation in between prevents storing the response.
    It is None if the backend failed to read it.
    """

    def __init__(
        self,
        cache: ResultCache,
        lookup: CacheLookup,
        inflight: InflightRequest,
        generation: int | None,
        default_hint: Hint | None,
        session: LegacySession | None,
    ) -> None:
        self._cache = cache
        self._lookup = lookup
        self._inflight = inflight
        self._generation = generation
        self._has_response = False
        self._default_hint = default_hint
        self._session = session
        self._requested_at = cache.writes.read_clock()
        self.is_stored = False
        self.may_store = True
        """Set this to False if a change of the result could not be noticed."""
        is_unhinted = default_hint is None and not lookup.request.is_stateless
        first_guess = NotCachedReason.NO_TTL if is_unhinted else None
        self.not_cached_reason = cache.not_cached_log.get_last_reason(lookup.base_key, first_guess)
        """Why the result is not stored. Until it arrives, this is a prediction."""
        self.is_cacheable = False
        """True if the result's directives allow storing it."""

    def fail(self) -> None:
        """Report that the response has no result. All waiters then send their own requests concurrently."""
        self._has_response = True
        self._inflight.complete(is_unshareable=True)

    async def reject_oversized_result(self, size: int, vary_header: bytes) -> bool:
        """Return True, and complete the fill, if a result that has at least `size` bytes cannot be stored."""
        if size <= self._cache.backend.max_entry_size:
            return False
        self._complete_fill(NotCachedReason.TOO_LARGE, await self._accept_response(vary_header))
        return True

    async def process_message(self, message: JSONRPCMessage, vary_header: bytes = b"") -> JSONRPCMessage:
        """Store `message`, a part of an HTTP 200 response, if it is the request's result and is cacheable.

        Returns:
            The message to forward: `message` itself, or a copy with the policy's cache hint.
        """
        cache, lookup = self._cache, self._lookup
        if message.method is not None or message.id != lookup.request.id or self._has_response:
            return message
        if message.result is None or message.error is not None:
            self.fail()
            return message

        vary = await self._accept_response(vary_header)
        directives = get_cache_directives(message.result, lookup.request, cache.settings, self._default_hint)
        if isinstance(directives, NotCachedReason):
            self._complete_fill(directives, vary)
            return message
        if b"*" in vary:
            self._complete_fill(NotCachedReason.NO_STORE, vary)
        elif len(directives.result.text) > cache.backend.max_entry_size:
            self._complete_fill(NotCachedReason.TOO_LARGE, vary)
        else:
            self.is_cacheable = True
            cache.collapser.record_scope(lookup, "public" if directives.is_public else "private", vary)
            self._complete_fill(await self._store_result(directives, vary), vary)
        return message if directives.result is message.result else JSONRPCMessage(message.id, directives.result)

    async def _accept_response(self, vary_header: bytes) -> tuple[bytes, ...]:
        """Record that the result has arrived, and return the names in `vary_header`."""
        self._has_response = True
        vary = tuple(sorted(set(parse_header_list(vary_header))))
        if self._lookup.refresh:
            await self._delete_previous_entries(vary)
        return vary

    def _complete_fill(self, reason: NotCachedReason | None, vary: tuple[bytes, ...]) -> None:
        if not self.is_cacheable:
            self._cache.collapser.record_scope(self._lookup, "uncacheable", vary)
        self.not_cached_reason = reason
        self._cache.not_cached_log.record_reason(self._lookup.base_key, self._lookup.request.method, reason)
        self._inflight.complete(is_unshareable=not self.is_stored)

    async def _delete_previous_entries(self, vary: tuple[bytes, ...]) -> None:
        """Delete the entries in all partitions, so that a client never gets the old result after the new one."""
        backend = self._cache.backend
        if await backend.get_generation(self._inflight.tags) != self._generation:
            return  # An invalidation has removed the old entries. Any current entry is newer than this response.
        for key in {*self._lookup.keys, *self._lookup.build_variant_keys(vary)}:
            await backend.delete_entry(key)

    async def _store_result(self, directives: CacheDirectives, vary: tuple[bytes, ...]) -> NotCachedReason | None:
        """Set `is_stored`. Return a reason if the result was not stored because of who requested it."""
        cache, lookup, partition = self._cache, self._lookup, self._lookup.partition
        is_shared = directives.is_public and partition.public is not None
        partition_id = partition.public if is_shared else partition.private
        if partition_id is None:
            return NotCachedReason.NO_PARTITION
        if self._session is not None and not await cache.sessions.is_shareable(self._session):
            return NotCachedReason.DIVERGED_SESSION
        if self._generation is None or not self.may_store:
            return None
        if partition.user_tag is not None and not await cache.writes.announce_cache_use(self._requested_at):
            return None
        entry = CacheEntry(
            value=directives.result.text,
            expires_at=cache.clock() + directives.ttl,
            tags=self._inflight.tags,
            generation=self._generation,
            owner=partition.owner,
            requested_at=self._requested_at,
            description=lookup.describe_request() if lookup.server else (),
        )
        if vary:
            # The primary key holds a Vary marker that names the headers, and each variant has its own key.
            await cache.backend.put(lookup.build_key(partition_id), copy.replace(entry, value=b"", vary=vary))
        self.is_stored = await cache.backend.put(lookup.build_key(partition_id, vary), entry)
        return None
