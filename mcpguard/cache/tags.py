"""Invalidation tags: which notifications invalidate which results.

Tags are hashed into a fixed range, so that a backend needs a bounded number of counters. A hash collision causes
only an additional cache miss. The hash inputs and the ranges are a stored format.
"""

import re
import zlib
from urllib.parse import unquote

from ..wire.constants import SKILL_METHODS
from ..wire.messages import JSONRPCMessage
from ..wire.requests import JSONRPCRequest

# The two ranges are disjoint, so that frequent resource updates never invalidate a list.
_METHOD_TAG_COUNT = 4096
_RESOURCE_TAG_COUNT = 28672
_MAX_ANCESTOR_DEPTH = 32
# Four more ranges follow: users' writes, users' failed writes, sessions, and three single tags.
_FIRST_USER_TAG = _METHOD_TAG_COUNT + _RESOURCE_TAG_COUNT
_USER_TAG_COUNT = 12288
_FIRST_SESSION_TAG = _FIRST_USER_TAG + 2 * _USER_TAG_COUNT
_SESSION_TAG_COUNT = 8189

UNPUBLISHED_WRITES_TAG = _FIRST_SESSION_TAG + _SESSION_TAG_COUNT
"""Incremented by each process before it relies on the cache being unused."""
IN_USE_TAG = UNPUBLISHED_WRITES_TAG + 1
"""Incremented by each process before it stores its first result."""
BASELINE_TAG = IN_USE_TAG + 1
"""Never incremented. A tag that has the same generation has not been incremented either."""

_METHODS_BY_NOTIFICATION = frozendict(
    {
        "notifications/tools/list_changed": ("tools/list",),
        "notifications/prompts/list_changed": ("prompts/list",),
        "notifications/resources/list_changed": ("resources/list", "resources/templates/list", *SKILL_METHODS),
        # A skill's manifest has the digest of each of its resources.
        "notifications/resources/updated": tuple(SKILL_METHODS),
    }
)


def get_request_tags(server: str, request: JSONRPCRequest) -> tuple[int, ...]:
    """Return the tags whose invalidation invalidates the response to `request`."""
    method_tags = get_method_tag(server, None), get_method_tag(server, request.method)
    if request.name is None:
        return method_tags
    return *method_tags, get_resource_tag(server, request.name)


def get_notification_tags(server: str, message: JSONRPCMessage) -> list[int]:
    """Return the tags that `message` invalidates. The list is empty unless it is a change notification."""
    tags = [get_method_tag(server, method) for method in _METHODS_BY_NOTIFICATION.get(message.method or "", ())]
    if message.method == "notifications/resources/updated":
        uri = (message.params or {}).get("uri")
        return tags + get_resource_tags(server, uri) if isinstance(uri, str) else []
    return tags


def get_method_tag(server: str, method: str | None) -> int:
    """Return the tag of all results of `method`, or of all results of `server` if `method` is None."""
    return zlib.crc32(f"{server} {method}".encode()) % _METHOD_TAG_COUNT


def get_resource_tags(server: str, uri: str) -> list[int]:
    """Return the tags of `uri` and its ancestors. A server may notify a resource's subscribers about a sub-resource."""
    segments = _normalize_uri(uri).split("/")
    depths = {*range(1, min(len(segments), _MAX_ANCESTOR_DEPTH)), len(segments)}
    return [_hash_resource_uri(server, "/".join(segments[:depth])) for depth in depths]


def get_resource_tag(server: str, uri: str) -> int:
    """Return the tag of the resource `uri` alone."""
    return _hash_resource_uri(server, _normalize_uri(uri))


def get_user_tag(server: str, user: str) -> int:
    """Return the tag that each write by `user` increments."""
    return _FIRST_USER_TAG + zlib.crc32(f"{server} {user}".encode(errors="replace")) % _USER_TAG_COUNT


def get_failure_tag(user_tag: int) -> int:
    """Return the tag that each failed write by the user with `user_tag` increments."""
    return user_tag + _USER_TAG_COUNT


def get_session_tag(server: str, session_id: bytes) -> int:
    """Return the tag that is incremented when the state of a legacy session may have diverged."""
    return _FIRST_SESSION_TAG + zlib.crc32(server.encode() + session_id) % _SESSION_TAG_COUNT


def _hash_resource_uri(server: str, normalized_uri: str) -> int:
    return _METHOD_TAG_COUNT + zlib.crc32(f"{server} {normalized_uri}".encode()) % _RESOURCE_TAG_COUNT


def _normalize_uri(uri: str) -> str:
    """Map the variants of a URI to one form, so that an invalidation applies to all of them."""
    return re.split("[?#]", unquote(uri), maxsplit=1)[0].casefold().rstrip("/")
