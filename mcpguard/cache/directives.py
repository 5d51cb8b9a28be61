"""Whether a result may be cached, for how long, and in which scope.

Quoted section titles refer to the "Caching" page of the MCP specification.
"""

from enum import StrEnum

import msgspec

from ..policy import CacheSettings
from ..policy.cache import Hint
from ..wire.messages import Result
from ..wire.requests import JSONRPCRequest


class NotCachedReason(StrEnum):
    """Why a request with a cacheable method did not use the cache. It is the `detail` in `Cache-Status`."""

    NO_TTL = "no-ttl"
    INCOMPLETE = "incomplete"
    TOO_LARGE = "too-large"
    NO_STORE = "no-store"
    NO_PARTITION = "no-partition"
    UNKNOWN_SESSION = "unknown-session"
    DIVERGED_SESSION = "diverged-session"
    UNSUPPORTED_REQUEST = "unsupported-request"


class CacheDirectives(msgspec.Struct, frozen=True):
    """The TTL in seconds and the scope of a cacheable result."""

    result: Result
    """The result to store and send. For a stateless request, it includes any hint from the policy."""
    ttl: float
    is_public: bool


def read_hint(result: Result) -> Hint | None:
    """Return the `ttlMs` and `cacheScope` of `result` as a hint, or None if it has no positive TTL."""
    # "Time-to-Live (TTL) Field": an absent or negative TTL is zero.
    if (result.ttl_ms or 0) <= 0:
        return None
    return Hint(ttl=min((result.ttl_ms or 0) / 1000, 10**9), scope="public" if _is_public(result) else "private")


def get_policy_hint(request: JSONRPCRequest, settings: CacheSettings) -> Hint | None:
    """Return the entry of `settings.hints` that applies to `request`."""
    hint = settings.hints.get(request.method or "")
    return hint if hint is not None and hint.matches_uri(request.name) else None


def get_cache_directives(
    result: Result, request: JSONRPCRequest, settings: CacheSettings, default_hint: Hint | None
) -> CacheDirectives | NotCachedReason:
    """Return the directives for `result`, or why it must not be stored. `default_hint` applies if it has no TTL."""
    result_ttl = max(result.ttl_ms or 0, 0) / 1000
    hint = None if result_ttl else default_hint
    ttl = min(hint.ttl if hint else result_ttl, settings.max_ttl)
    if not ttl:
        return NotCachedReason.NO_TTL
    members = result.get_members()
    # "Cacheable Results": a result without `resultType`, as from an older server, is complete.
    if bytes(members.get("resultType", b'"complete"')) != b'"complete"' or "requestState" in members:
        return NotCachedReason.INCOMPLETE
    if hint is None:
        return CacheDirectives(result, ttl, _is_public(result))
    if request.is_stateless:  # Legacy revisions do not have these fields.
        result = Result.from_members(members | {"cacheScope": hint.scope}, int(ttl * 1000))
    return CacheDirectives(result, ttl, is_public=hint.scope == "public")


def _is_public(result: Result) -> bool:
    # "Cache Scope Field": every value other than "public" is private.
    return bytes(result.get_members().get("cacheScope", b"")) == b'"public"'
