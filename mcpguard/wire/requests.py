"""Strict parsing of a client's JSON-RPC message, so that no other parser can interpret it differently."""

import json
import re
from typing import Any, Literal

import jiter
import msgspec

from .constants import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LISTEN,
    NAME_PARAMS,
    NOTIFICATION_PREFIX,
    RELATED_TASK_KEY,
    STATELESS_VERSION,
    VERSION_KEY,
)
from .errors import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, PARSE_ERROR, BadRequest, NotFound, Reason

RequestId = int | str

MAX_KEYS = 1000
"""Maximum number of keys in an object that `KnownKeys` validates. A tool's arguments are not such an object."""
LARGE_REQUEST_SIZE = 64 * 1024
"""The size of the largest body that is parsed in one step, normalized, or part of a cache key."""

_STATELESS_HEADER_VALUE = STATELESS_VERSION.encode()
_LEGACY_ONLY_METHODS = frozenset({"resources/subscribe", "resources/unsubscribe", "tasks/result"})


class KnownKeys:
    """The keys that mcpguard reads in one JSON object. Some parsers accept variants such as `Name` or `task_id`."""

    def __init__(self, *keys: str) -> None:
        self.keys = frozenset(keys)
        snake_cased = (re.sub("(?=[A-Z])", "_", key) for key in keys)
        self._variants = frozenset(key.casefold() for key in (*keys, *snake_cased))
        self._max_variant_length = max(map(len, self._variants))

    def validate_object(self, members: Any) -> dict[str, Any]:
        """Return `members`, or an empty dict for None. Raise `BadRequest` if it has a variant of a known key."""
        if type(members) is not dict:
            if members is None:
                return {}
            raise _build_params_error("`params` and `_meta` must be objects.")
        if not self.keys.issuperset(members):
            if len(members) > MAX_KEYS:
                raise _build_params_error(
                    f"A message, its `params` and `_meta` must each have at most {MAX_KEYS} keys."
                )
            for key in members.keys() - self.keys:
                if len(key) <= self._max_variant_length and key.casefold() in self._variants:
                    message = f"The key {key!r} is ambiguous. Use the exact name from the specification."
                    raise BadRequest(Reason.AMBIGUOUS_KEY, message, code=INVALID_REQUEST)
        return members


ENVELOPE_KEYS = KnownKeys("jsonrpc", "id", "method", "params", "result", "error")
META_KEYS = KnownKeys(VERSION_KEY, CAPABILITIES_KEY, CLIENT_INFO_KEY, RELATED_TASK_KEY)
_CUSTOM_PARAM_KEYS = KnownKeys("_meta")
_CORE_PARAM_KEYS = KnownKeys(
    *("_meta", "name", "uri", "arguments", "cursor", "ref", "notifications"),
    *("inputResponses", "requestState", "task", "taskId"),
)
CORE_METHOD_PREFIXES = ("tools/", "prompts/", "resources/", "completion/", "subscriptions/", "tasks/", "server/")


class JSONRPCRequest(msgspec.Struct, frozen=True):
    """One message from a client. A notification has no `id`; a legacy client's response has no `method`."""

    body: bytes
    id: RequestId | None
    method: str | None
    params: dict[str, Any]
    meta: dict[str, Any]
    name: str | None
    """The tool, prompt, resource or task that the method acts on."""
    version: Any
    """The protocol version in `_meta`. A legacy message has none."""
    is_stateless: bool
    """The message or its headers claim revision 2026-07-28 or later. Apps detect that in several ways; all count."""


class _Identified(msgspec.Struct):
    id: RequestId | None = None


_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_id = msgspec.json.Decoder(_Identified).decode


def parse_request(body: bytes, version_header: bytes = b"") -> JSONRPCRequest:
    """Parse `body`. `version_header` is the request's `MCP-Protocol-Version`, as `index_headers` returns it.

    The result has a different `body` if redundant members were removed. The app must receive that one.

    Raises:
        BadRequest: `body` is not one JSON-RPC message, or another parser could read it differently.
    """
    try:
        envelope = decode_body(body)
    except ValueError as error:
        if normalized_body := _remove_redundant_keys(body):
            return parse_request(normalized_body, version_header)
        raise build_json_error(str(error)) from None
    return build_request(body, envelope, version_header)


def decode_body(body: bytes, *, rejects_repeated_keys: bool = True) -> Any:
    """Return the JSON value in `body`. Raise ValueError if it is invalid or nested over 200 deep."""
    # The string cache slows down a large body whose keys are unique.
    cache_mode: Literal["keys", "none"] = "keys" if len(body) <= LARGE_REQUEST_SIZE else "none"
    return jiter.from_json(body, catch_duplicate_keys=rejects_repeated_keys, allow_inf_nan=False, cache_mode=cache_mode)


def build_json_error(detail: str) -> BadRequest:
    """Return the error for a body that cannot be decoded. `detail` may quote the body, so it is not logged."""
    message = "The body is not JSON, repeats a key with another value, or is nested over 200 deep."
    return BadRequest(Reason.INVALID_JSON, message, code=PARSE_ERROR, data={"detail": detail[:200]})


def build_request(body: bytes, envelope: Any, version_header: bytes = b"") -> JSONRPCRequest:
    """Like `parse_request`, given the `envelope` that `body` decodes to."""
    has_stateless_header = version_header >= _STATELESS_HEADER_VALUE or version_header.find(b"\n") >= 0
    if type(envelope) is not dict:
        raise _build_message_error("The body must be one JSON-RPC message; batches are not accepted.")
    ENVELOPE_KEYS.validate_object(envelope)
    if envelope.get("jsonrpc") != "2.0":
        raise _build_message_error('`jsonrpc` must be "2.0".')

    request_id, method = envelope.get("id"), envelope.get("method")
    if None in envelope.values() and (null_keys := _find_inapplicable_null_keys(envelope)):
        members = {key: value for key, value in _decode_members(body).items() if key not in null_keys}
        body = msgspec.json.encode(members)
        envelope = {key: envelope[key] for key in members}
    is_response = "result" in envelope or "error" in envelope
    if is_response and "method" not in envelope:
        return JSONRPCRequest(body, None, None, {}, {}, None, None, has_stateless_header)
    if is_response or type(method) is not str:
        raise _build_message_error("A message has either a string `method`, or a `result` or `error`.")
    if type(request_id) not in (int, str) and "id" in envelope:
        raise _build_message_error("`id` must be a string or an integer.")

    known_keys = _CORE_PARAM_KEYS if method.startswith(CORE_METHOD_PREFIXES) else _CUSTOM_PARAM_KEYS
    params = known_keys.validate_object(envelope.get("params"))
    meta = META_KEYS.validate_object(params.get("_meta"))
    name_param = NAME_PARAMS.get(method)
    name = params.get(name_param) if name_param else None
    name = name if type(name) is str else None
    is_stateless = has_stateless_header or VERSION_KEY in meta or method == LISTEN
    return JSONRPCRequest(body, request_id, method, params, meta, name, meta.get(VERSION_KEY), is_stateless)


def recover_request_id(body: bytes) -> RequestId | None:
    """Return the ID in the rejected `body`, for the error response, or None if it cannot be read."""
    try:
        return _decode_id(body).id
    except ValueError, RecursionError:
        return None


def validate_params(request: JSONRPCRequest) -> None:
    """Raise `RequestError` if a required parameter is missing. It runs after parsing, so the error has the ID."""
    if request.is_stateless and request.id is not None:
        if type(request.version) is not str:
            raise _build_params_error(f"`_meta` needs the string {VERSION_KEY!r}.")
        if type(request.meta.get(CAPABILITIES_KEY)) is not dict:
            raise _build_params_error(f"`_meta` needs the object {CAPABILITIES_KEY!r}.")
        if request.method in _LEGACY_ONLY_METHODS:
            raise NotFound(
                Reason.REMOVED_METHOD, f"This protocol version has no {request.method}.", code=METHOD_NOT_FOUND
            )
    if request.name is None and request.method in NAME_PARAMS:
        raise _build_params_error(f"{request.method} needs the string parameter {NAME_PARAMS[request.method]!r}.")


def _find_inapplicable_null_keys(envelope: dict[str, Any]) -> set[str]:
    """Return the null members that some serializers emit because they use one type for every kind of message."""
    method = envelope.get("method")
    if method is None:
        keys = ["method"]
    else:
        keys = ["result", "error", *(["id"] if type(method) is str and method.startswith(NOTIFICATION_PREFIX) else [])]
    return {key for key in keys if key in envelope and envelope[key] is None}


def _remove_redundant_keys(body: bytes) -> bytes | None:
    """Return `body` without repeated keys, or None unless it is valid JSON in which each repeats the same value."""
    has_duplicates = False

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_duplicates
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members and msgspec.json.encode(members[key]) != msgspec.json.encode(value):
                raise ValueError("a key has two values")
            has_duplicates |= key in members
            members[key] = value
        return members

    if len(body) > LARGE_REQUEST_SIZE:
        return None
    try:
        decode_body(body, rejects_repeated_keys=False)
        envelope = json.loads(body.decode(), object_pairs_hook=build_object, parse_float=msgspec.Raw)
    except ValueError:
        return None
    return msgspec.json.encode(envelope) if has_duplicates else None


def _build_message_error(message: str) -> BadRequest:
    return BadRequest(Reason.INVALID_MESSAGE, message, code=INVALID_REQUEST)


def _build_params_error(message: str) -> BadRequest:
    return BadRequest(Reason.INVALID_PARAMS, message, code=INVALID_PARAMS)
