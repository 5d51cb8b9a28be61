"""A server's JSON-RPC messages. Results can be large, so they are decoded only on demand."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from .requests import RequestId

_encode = msgspec.json.Encoder().encode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_ttl = msgspec.json.Decoder(float).decode

# Above this size, copying a result into one chunk costs more than sending three.
_MAX_JOINED_SIZE = 64 * 1024

_LONE_SURROGATE = re.compile(rb"\\u(?i:d[89ab]..(?!\\ud[c-f]..)|(?<!\\ud[89ab]..\\u)d[c-f]..)")

_SIMPLE_MEMBER = rb'"(?:jsonrpc|id)"\s*:\s*(?:"[^"\\]*"|-?\d+)\s*,\s*'
is_result_prefix = re.compile(rb'\s*\{\s*(?:%b){0,2}"result"\s*:' % _SIMPLE_MEMBER).match
"""Matches the start of a message if it is certainly a response with a result."""


class Result(msgspec.Struct):
    """A result object as JSON text. `ttl_ms` is separate, because it differs for each cache hit."""

    _text: bytes | None
    ttl_ms: int | None = None
    _members: dict[str, msgspec.Raw] | None = None

    @classmethod
    def from_bytes(cls, text: bytes, ttl_ms: int | None = None) -> Result:
        """Create a result from the value of another result's `text`."""
        return cls(text, ttl_ms)

    @classmethod
    def from_members(cls, members: Mapping[str, Any], ttl_ms: int | None = None) -> Result:
        """Create a result from its members other than `ttlMs`. A value may be `msgspec.Raw`."""
        raw = {name: v if type(v) is msgspec.Raw else msgspec.Raw(_encode(v)) for name, v in members.items()}
        return cls(None, ttl_ms, raw)

    @property
    def text(self) -> bytes:
        """The encoded members other than `ttlMs`, without the enclosing braces. It is built on first use."""
        if self._text is None:
            parts: list[bytes | msgspec.Raw] = []
            for name, value in self.get_members().items():
                parts += b",", _encode(name), b":", value
            self._text = b"".join(parts[1:])
        return self._text

    def get_members(self) -> dict[str, msgspec.Raw]:
        """Return a new dict of the members other than `ttlMs`. Each value is undecoded JSON."""
        return _decode_members(b"".join((b"{", self.text, b"}"))) if self._members is None else dict(self._members)


class JSONRPCMessage(msgspec.Struct, frozen=True):
    """A response (`result` or `error`), a notification, or a legacy server's request."""

    id: RequestId | None = None
    result: Result | None = None
    error: Any = None
    method: str | None = None
    params: dict[str, Any] | None = None

    def encode_chunks(self) -> tuple[bytes, ...]:
        """Return the message as JSON, in one or more chunks. A large result is not copied."""
        if self.result is None:
            members = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
            # Unlike JSON-RPC, MCP has no null ID: an error omits an ID that is unknown.
            return (_encode({"jsonrpc": "2.0", **members}),)
        text, ttl_ms = self.result.text, self.result.ttl_ms
        head = b'{"jsonrpc":"2.0","id":%b,"result":{' % _encode(self.id)
        tail = b"}}" if ttl_ms is None else b'%b"ttlMs":%d}}' % (b"," if text else b"", ttl_ms)
        return (head, text, tail) if len(text) > _MAX_JOINED_SIZE else (b"".join((head, text, tail)),)

    def encode(self) -> bytes:
        return b"".join(self.encode_chunks())


class _Envelope(msgspec.Struct):
    id: RequestId | None = None
    result: dict[str, msgspec.Raw] | None = None
    error: Any = None
    method: str | None = None
    params: dict[str, Any] | None = None


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def parse_message(data: bytes) -> JSONRPCMessage | None:
    """Return the message in `data`, or None if `data` is not one JSON-RPC message."""
    try:
        envelope = _decode_envelope(data)
    except ValueError, RecursionError:
        return None
    if envelope.result is not None:
        ttl_ms = _pop_ttl(envelope.result)
        return JSONRPCMessage(envelope.id, Result(None, ttl_ms, envelope.result), envelope.error)
    if envelope.error is None and envelope.method is None:
        return None
    return JSONRPCMessage(envelope.id, None, envelope.error, envelope.method, envelope.params)


def replace_lone_surrogates(data: bytes) -> bytes:
    """Replace each lone surrogate escape with U+FFFD. JavaScript emits one when it truncates inside an emoji."""
    replaced = bytearray(data)
    # Escaped backslashes are masked, so that the text after one is not mistaken for an escape.
    for escape in _LONE_SURROGATE.finditer(data.replace(b"\\\\", b"__")):
        replaced[escape.start() : escape.end()] = rb"\ufffd"
    return bytes(replaced)


def _pop_ttl(members: dict[str, msgspec.Raw]) -> int | None:
    if "ttlMs" not in members or "taskId" in members:  # A task's ttlMs is its lifetime, and may be null.
        return None
    try:
        return int(_decode_ttl(members.pop("ttlMs")))
    except ValueError:
        return 0
