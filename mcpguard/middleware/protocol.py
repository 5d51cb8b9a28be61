"""Parsing the request body once, and validating the `Mcp-*` headers against it."""

import asyncio
import re

from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi.body import ClientDisconnected, read_body
from ..asgi.context import ANONYMOUS, RequestContext
from ..asgi.request_id import read_request_id
from ..asgi.request_release import MAX_RETAINED_BODY, BodyReplay, RequestReleaser
from ..asgi.response_pipeline import add_interceptor
from ..asgi.responses import send_error_response
from ..asgi.scope import replace_headers
from ..policy import Policy
from ..policy.policy import DEFAULT_MAX_BODY
from ..wire.constants import LISTEN, SESSION_HEADER, STATELESS_VERSION
from ..wire.errors import (
    INVALID_REQUEST,
    BadRequest,
    ContentTooLarge,
    Forbidden,
    MethodNotAllowed,
    Reason,
    RequestError,
    Unauthenticated,
    UnsupportedMediaType,
)
from ..wire.headers import DUPLICATE_SEPARATOR, Headers, parse_header_list, validate_mcp_headers
from ..wire.large_requests import parse_large_request
from ..wire.requests import LARGE_REQUEST_SIZE, parse_request, recover_request_id, validate_params
from .base import Middleware, Stage

MAX_ANONYMOUS_BODY = 64 * 1024
"""Maximum body size, in bytes, of a request without a token."""

MAX_JSON_VALUES = 150_000
"""Maximum number of values and keys in a body. It grows in proportion to a `max_body` above the default."""

_BODILESS_METHODS = ("GET", "DELETE", "HEAD", "OPTIONS")
_EMPTY_BODIES = (b"", b"{}", b"null")
_MAX_EMPTY_BODY = 16
_JSON = b"application/json"
_VERSION_HEADER = b"mcp-protocol-version"
_CHARSET = re.compile(rb"""charset\s*=\s*["']?([^"';\s]*)""")
# HTTP libraries add these charsets by default. JSON is always UTF-8 (RFC 8259 §8.1), and the SDKs ignore them.
_IGNORED_CHARSETS = {b"utf-8", b"utf8", b"us-ascii", b"iso-8859-1", b"windows-1252"}
_IDENTITY_ENCODINGS = {b"identity", b"none", b"utf-8", b"utf8"}

_HeaderChanges = dict[bytes, bytes | None]


class Protocol(Middleware):
    """Parse the request's JSON-RPC message, and reject any request that the app could interpret differently.

    Args:
        app: The next ASGI app.
        policy: Supplies `max_body`. Without a policy, its default applies.
    """

    stage = Stage.PROTOCOL

    def __init__(self, app: ASGIApp, policy: Policy | None = None) -> None:
        super().__init__(app)
        self._max_body = DEFAULT_MAX_BODY if policy is None else policy.max_body
        self._max_anonymous_body = min(self._max_body, MAX_ANONYMOUS_BODY)
        self._max_values = max(MAX_JSON_VALUES, MAX_JSON_VALUES * self._max_body // DEFAULT_MAX_BODY)

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        headers = context.get_headers(scope)
        try:
            header_changes = _validate_transport(scope, headers)
        except RequestError as error:
            await send_error_response(scope, send, error, await read_request_id(scope, receive))
            return
        is_post = scope["method"] == "POST"
        max_size = self._max_anonymous_body if context.authentication is ANONYMOUS else self._max_body
        try:
            body = await read_body(receive, headers, max_size if is_post else _MAX_EMPTY_BODY)
        except ContentTooLarge as error:
            raise (_refine_size_error(error, max_size, self._max_body) if is_post else _build_body_error()) from None
        except ClientDisconnected:
            context.outcome.is_abandoned = True
            return
        if is_post:
            version = header_changes.get(_VERSION_HEADER) or headers.get(_VERSION_HEADER, b"")
            try:
                if len(body) > LARGE_REQUEST_SIZE:
                    request = await parse_large_request(body, version, self._max_values)
                else:
                    request = parse_request(body, version)
            except RequestError as error:
                await asyncio.sleep(0)
                await send_error_response(scope, send, error, recover_request_id(body))
                return
            context.request = request
            validate_params(request)
            if request.body is not body:
                header_changes |= {b"transfer-encoding": None, b"content-length": b"%d" % len(request.body)}
        elif body:
            if body.strip() not in _EMPTY_BODIES:
                raise _build_body_error()
            header_changes |= {b"transfer-encoding": None, b"content-length": None}
        del body
        if is_post and request.is_stateless:
            validate_mcp_headers(request, headers)
            if SESSION_HEADER in headers:
                # The stateless protocol ignores this header, but an app that predates it would use the value.
                header_changes[SESSION_HEADER] = None
        elif b"mcp-method" in headers or b"mcp-name" in headers:
            # Legacy revisions do not require these headers to match the body, so the app must not see them.
            header_changes |= {b"mcp-method": None, b"mcp-name": None}
        if header_changes:
            scope = replace_headers(scope, header_changes)
        context.is_mcp_request = True
        replay = BodyReplay(context, receive)
        if is_post and request.method == LISTEN and len(request.body) > MAX_RETAINED_BODY:
            send = add_interceptor(scope, send, RequestReleaser(replay, request))
        await self.app(scope, replay.receive_message, send)


def _validate_transport(scope: Scope, headers: Headers) -> _HeaderChanges:
    """Return the changes that give the app the standard form of each header that is accepted in another form."""
    if scope["type"] != "http":
        raise Forbidden(Reason.NOT_HTTP, "MCP is served over plain HTTP only.", log_fields={"received": scope["type"]})
    if scope["method"] in _BODILESS_METHODS:
        return {}
    if scope["method"] != "POST":
        message = "The HTTP method must be GET, POST or DELETE."
        raise MethodNotAllowed(Reason.METHOD_NOT_ALLOWED, message, log_fields={"received": scope["method"]})
    changes: _HeaderChanges = {}
    if (content_type := headers.get(b"content-type", b"")) != _JSON:
        if not all(map(_is_json_media_type, re.split(rb"[,\n]", content_type.lower()))):
            message = "Content-Type must be application/json, in UTF-8."
            log_fields = {"received": content_type}
            raise UnsupportedMediaType(Reason.UNSUPPORTED_CONTENT_TYPE, message, log_fields=log_fields)
        changes[b"content-type"] = _JSON
    if (encoding := headers.get(b"content-encoding")) is not None:
        if not _IDENTITY_ENCODINGS.issuperset(parse_header_list(encoding)):
            message = "The body must not have a Content-Encoding."
            raise UnsupportedMediaType(Reason.ENCODED_BODY, message, log_fields={"received": encoding})
        changes[b"content-encoding"] = None
    if DUPLICATE_SEPARATOR in headers.get(_VERSION_HEADER, b"") and (version := _get_repeated_legacy_version(headers)):
        changes[_VERSION_HEADER] = version
    return changes


def _is_json_media_type(media_type: bytes) -> bool:
    name, _, parameters = media_type.partition(b";")
    return name.strip() == _JSON and _IGNORED_CHARSETS.issuperset(_CHARSET.findall(parameters))


def _get_repeated_legacy_version(headers: Headers) -> bytes | None:
    """Return the version if every instance of the header has the same legacy version, and otherwise None."""
    version, *others = set(headers[_VERSION_HEADER].split(b"\n"))
    return None if others or version >= STATELESS_VERSION.encode() else version


def _build_body_error() -> RequestError:
    return BadRequest(Reason.UNEXPECTED_BODY, "Only a POST may have a body.", code=INVALID_REQUEST)


def _refine_size_error(error: ContentTooLarge, max_size: int, max_body: int) -> RequestError:
    """Name the real cause if the limit that applied, `max_size`, is lower than the policy's `max_body`."""
    if max_size < max_body:
        return Unauthenticated(Reason.MISSING_TOKEN, f"A body over {max_size} bytes needs an access token.")
    return error
