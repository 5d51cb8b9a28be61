"""HTTP headers, and validation of the `Mcp-*` headers that mirror the body."""

import base64
import re
from collections.abc import Sequence
from typing import Any

from .._utils.memoize import memoize_bounded
from .errors import HEADER_MISMATCH, BadRequest, Reason
from .requests import JSONRPCRequest

RawHeaders = Sequence[tuple[bytes, bytes]]
HeaderList = list[tuple[bytes, bytes]]
Headers = dict[bytes, bytes]

DUPLICATE_SEPARATOR = ord("\n")
"""Joins the values of a repeated header. No single value can contain it, so a duplicate never matches."""

is_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch  # RFC 9110 §5.6.2


def index_headers(raw: RawHeaders) -> Headers:
    """Return the headers by name. Names must be lowercase, as in ASGI. Repeated values are joined by a newline."""
    headers = dict(raw)
    if len(headers) == len(raw):
        return headers
    values: dict[bytes, list[bytes]] = {}
    for name, value in raw:
        values.setdefault(name, []).append(value)
    return {name: b"\n".join(duplicates) for name, duplicates in values.items()}


def parse_header_list(value: bytes) -> list[bytes]:
    """Return the lowercase items of a comma-separated header such as `Vary`."""
    return value.lower().replace(b",", b" ").split()


def decode_header_value(value: bytes) -> str | None:
    """Return the text in an `Mcp-Name` or `Mcp-Param-*` header, or None if the value is malformed."""
    try:
        if value.startswith(b"=?base64?") and value.endswith(b"?=", len(b"=?base64?")):
            encoded = value.removeprefix(b"=?base64?").removesuffix(b"?=")
            return base64.b64decode(encoded, validate=True, canonical=True).decode()
        text = value.decode("ascii")
    except ValueError:
        return None
    return text if text.replace("\t", " ").isprintable() else None


def encode_header_value(text: str) -> bytes:
    """Return `text` as a header value, in the `=?base64?...?=` form unless it is plain ASCII."""
    plain = text.encode()
    if text == text.strip() and decode_header_value(plain) == text:
        return plain
    return b"=?base64?%b?=" % base64.b64encode(plain)


def validate_mcp_headers(request: JSONRPCRequest, headers: Headers) -> None:
    """Raise `BadRequest` unless a stateless request's `Mcp-*` headers match its body."""
    if request.method is None:
        raise build_header_mismatch_error(
            "Mcp-Method", "the body is a response, which this protocol version does not allow"
        )
    # A notification's version has not been validated, so it may not be hashable.
    version = request.version if request.id is not None or request.version is None else str(request.version)
    values = headers.get(b"mcp-protocol-version"), headers.get(b"mcp-method"), headers.get(b"mcp-name")
    _validate_header_values(request.id is None, version, request.method, request.name, *values)


@memoize_bounded
def _validate_header_values(
    is_notification: bool,
    version: str | None,
    method: str,
    name: str | None,
    version_value: bytes | None,
    method_value: bytes | None,
    name_value: bytes | None,
) -> None:
    for header, expected, value in (
        ("MCP-Protocol-Version", version, version_value),
        ("Mcp-Method", method, method_value),
        ("Mcp-Name", name, name_value),
    ):
        if value is None:
            # A notification may omit these headers, but those that it has must match.
            if expected is not None and not is_notification:
                raise build_header_mismatch_error(header, "the header is missing")
        elif DUPLICATE_SEPARATOR in value:
            raise build_header_mismatch_error(header, "the header appears more than once")
        elif expected is not None and expected != (
            decode_header_value(value) if header == "Mcp-Name" else value.decode("latin-1")
        ):
            raise build_header_mismatch_error(
                header, "the header does not match the body", expected=expected, received=value
            )


def build_header_mismatch_error(header: str, cause: str, **log_fields: Any) -> BadRequest:
    """Return the error for a `header` that does not match the body."""
    message = f"Header mismatch: {header}: {cause}."
    return BadRequest(Reason.HEADER_MISMATCH, message, code=HEADER_MISMATCH, log_fields=log_fields)
