"""Filtering and validation of proxied requests and responses. This module does no I/O."""

import functools
import re
from collections.abc import Mapping, Sequence

import msgspec

from ..oauth.principal import Principal
from ..wire.errors import BadGateway, BadRequest, Forbidden, Reason, UnsupportedMediaType
from ..wire.headers import Headers, RawHeaders, encode_header_value, is_header_name, parse_header_list
from ..wire.requests import CORE_METHOD_PREFIXES

SSE_UPSTREAM_FIX = (
    "The HTTP+SSE transport cannot be proxied. Use the server's Streamable HTTP endpoint, which is usually /mcp, "
    "or run the server over stdio with `mcpguard serve --policy FILE -- COMMAND`."
)

# RFC 9110 §7.6.1, and other headers that apply to a single connection.
_HOP_BY_HOP = frozenset(b"connection keep-alive te trailer transfer-encoding upgrade http2-settings expect".split())
_CREDENTIALS = frozenset(b"authorization dpop cookie cookie2".split())
# With these, a client could spoof its address, or the host, URL or method, to a server that trusts its proxy.
_OVERRIDES = frozenset(b"host forwarded x-real-ip x-original-url x-rewrite-url x-method-override".split())
_FRAMING = frozenset(b"content-length transfer-encoding".split())
_BLOCKED_REQUEST_HEADERS = _HOP_BY_HOP | _FRAMING | _CREDENTIALS | _OVERRIDES
_BLOCKED_REQUEST_PREFIXES = (b"mcpguard", b"proxy", b"x-forwarded-", b"x-http-method")
_BLOCKED_RESPONSE_HEADERS = _HOP_BY_HOP | frozenset(
    b"www-authenticate proxy-authenticate set-cookie alt-svc date server".split()
)

# CGI-style servers treat `a_b`, and some `a.b`, as `a-b`. `Mcp-Param-*` is exempt, because tools define those names.
_is_unambiguous = re.compile(rb"[a-z0-9-]+|mcp-param-[\w!#$%&'*+.^`|~-]+").fullmatch
_PRINTABLE_ASCII = bytes(range(ord(" "), ord("~") + 1))
_has_other_charset = re.compile(rb'(?i)charset(?!="?utf-?8"?\s*(?:;|$))').search
# Whitespace, byte order marks, and the NUL bytes that UTF-16 and UTF-32 add to ASCII characters.
_IGNORED_BYTES = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"


def encode_request_headers(raw_headers: RawHeaders, *, excluded_names: Sequence[bytes], is_mcp: bool) -> bytes:
    """Return the client's headers to forward upstream, as lines. `Mcp-*` headers are included only if `is_mcp`.

    Raises:
        BadRequest: The value of a forwarded header is not printable UTF-8.
    """
    headers = [header for header in raw_headers if _is_forwarded(header[0], is_mcp) and header[0] not in excluded_names]
    lines = b"".join([b"%b: %b\r\n" % (name, value) for name, value in headers])
    # Usually the line endings are all that is not printable ASCII, and the values need no separate check.
    if len(lines.translate(None, _PRINTABLE_ASCII)) != 2 * len(headers):
        for name, value in headers:
            if not _is_printable(value.decode(errors="surrogateescape")):
                message = "A header's value is not printable UTF-8."
                raise BadRequest(Reason.UNREADABLE_HEADER, message, log_fields={"header": name})
    return lines


@functools.lru_cache(maxsize=256)
def _is_forwarded(name: bytes, is_mcp: bool) -> bool:
    is_blocked = name in _BLOCKED_REQUEST_HEADERS or name.startswith(_BLOCKED_REQUEST_PREFIXES)
    return not is_blocked and bool(_is_unambiguous(name)) and (is_mcp or not name.startswith(b"mcp-"))


def encode_headers(headers: Mapping[str, str]) -> bytes:
    """Return `headers`, which must be valid, as lines."""
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


def normalize_configured_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return `headers` with lowercase names.

    Raises:
        ValueError: A name or a value is invalid. The invalid text is not quoted, because it may be a credential.
    """
    for name, value in headers.items():
        if not is_header_name(name):
            raise ValueError("a header's name has characters that HTTP does not allow")
        if not isinstance(value, str) or not _is_printable(value):
            raise ValueError(f"the value of the header {name} must be one line of text")
        if name.lower().encode() in _FRAMING:
            raise ValueError(f"the header {name} is set by the proxy")
    return {name.lower(): value for name, value in headers.items()}


def _is_printable(text: str) -> bool:
    return text.replace("\t", " ").isprintable()


def get_connection_options(headers: Headers) -> list[bytes]:
    """Return the header names that `Connection` marks as hop-by-hop, except those that the guard relies on."""
    if b"connection" not in headers:
        return []
    names = parse_header_list(headers[b"connection"])
    return [name for name in names if not name.startswith((b"mcp-", b"content-"))]


@functools.lru_cache(maxsize=256)
def encode_identity_headers(principal: Principal, claims: frozenset[str]) -> bytes:
    """Return the headers that identify `principal`. Values that are not plain ASCII are encoded like `Mcp-Name`."""
    values = {
        "mcpguard-issuer": principal.issuer,
        "mcpguard-subject": principal.subject,
        "mcpguard-client": principal.client,
        "mcpguard-scopes": " ".join(sorted(principal.scopes)),
    }
    if claims:
        selected_claims = {name: value for name, value in principal.claims.items() if name in claims}
        values["mcpguard-claims"] = msgspec.json.encode(selected_claims).decode()
    return encode_headers(
        {name: encode_header_value(value).decode() for name, value in values.items() if value is not None}
    )


def may_be_jsonrpc(first_chunk: bytes) -> bool:
    """Return True if a server that ignores `Content-Type` could parse a body with this start as JSON-RPC."""
    significant_bytes = first_chunk.translate(None, _IGNORED_BYTES)
    return b'{"'.startswith(significant_bytes[:2]) or b'[{"'.startswith(significant_bytes[:3])


def reject_jsonrpc_body(body: bytes, content_type: bytes) -> None:
    """Raise a `RequestError` if `body` is JSON-RPC, or is JSON that cannot be checked.

    Some servers accept MCP on every path, so a path that bypasses the rules must not carry MCP messages.
    """
    if not is_json(content_type) and not (body.strip() and may_be_jsonrpc(body)):
        return
    if _has_other_charset(content_type):
        message = "JSON must be in UTF-8."  # Otherwise the upstream could decode different keys than this check.
        raise UnsupportedMediaType(Reason.UNSUPPORTED_CONTENT_TYPE, message, log_fields={"received": content_type})
    try:
        document = msgspec.json.decode(body or b"null")
    except ValueError, RecursionError:
        raise BadRequest(Reason.INVALID_JSON, "The body looks like JSON, but is not valid UTF-8 JSON.") from None
    for item in document if isinstance(document, list) else [document]:
        if isinstance(item, dict) and any(_is_jsonrpc_member(key.casefold(), value) for key, value in item.items()):
            raise Forbidden(Reason.NOT_THE_ENDPOINT, "JSON-RPC is accepted only at the MCP endpoint.")


def is_json(content_type: bytes) -> bool:
    return b"json" in content_type.lower()


def _is_jsonrpc_member(key: str, value: object) -> bool:
    """A known `method` is sufficient, because a lenient server does not require `jsonrpc`."""
    return key == "jsonrpc" or (key == "method" and isinstance(value, str) and value.startswith(CORE_METHOD_PREFIXES))


def validate_upstream_response(status: int, headers: Headers, *, origin: str, method: str, is_mcp: bool) -> None:
    """Raise `BadGateway` if the response is invalid, or concerns the proxy's configuration rather than the client.

    A forwarded challenge would make the client discard a valid token.
    """
    if status in (401, 407) or (status == 403 and b"www-authenticate" in headers):
        raise BadGateway(
            Reason.UPSTREAM_REJECTED,
            "The upstream server rejected the proxy's credentials.",
            log_fields={"status": status},
        )
    if not 200 <= status < 600:
        raise BadGateway(
            Reason.UPSTREAM_FAILED, "The upstream server sent an invalid HTTP status.", log_fields={"status": status}
        )
    if status == 421:
        raise BadGateway(Reason.UPSTREAM_REJECTED, "The upstream server rejected the host name in the proxy's URL.")
    if is_mcp and status == 405 and method == "POST":
        message = "The upstream URL does not accept POST, so it is not a Streamable HTTP endpoint."
        raise BadGateway(Reason.UPSTREAM_REJECTED, message, log_fields={"fix": SSE_UPSTREAM_FIX})
    if is_mcp and 300 <= status < 400 and b"location" in headers:
        location = _restore_scheme(headers[b"location"], origin).partition(b"?")[0].decode("latin-1")
        raise BadGateway(
            Reason.UPSTREAM_REDIRECT,
            "The upstream server redirected the proxy's request.",
            log_fields={"location": location},
        )


def filter_response_headers(raw_headers: RawHeaders, headers: Headers, origin: str) -> list[tuple[bytes, bytes]]:
    """Return the upstream's headers to forward to the client. `headers` is the index of `raw_headers`."""
    connection_options = get_connection_options(headers)
    return [
        (name, _strip_origin(value, origin) if name == b"location" else value)
        for name, value in raw_headers
        if name not in _BLOCKED_RESPONSE_HEADERS and name not in connection_options
    ]


def _restore_scheme(location: bytes, origin: str) -> bytes:
    """Undo the effect of `X-Forwarded-Proto: https` on a `location` within an `http` upstream's `origin`.

    An upstream under uvicorn takes the scheme from that header, but still takes the host from `Host`.
    """
    if origin.startswith("http:") and location.startswith(b"https" + origin.removeprefix("http").encode() + b"/"):
        return b"http" + location.removeprefix(b"https")
    return location


def _strip_origin(location: bytes, origin: str) -> bytes:
    """Make `location` relative if it is within the upstream's `origin`, so that it leads through the proxy."""
    location = _restore_scheme(location, origin)
    relative_url = location.removeprefix(origin.encode() + b"/")
    return location if relative_url == location else b"/" + relative_url.lstrip(b"/\\")
