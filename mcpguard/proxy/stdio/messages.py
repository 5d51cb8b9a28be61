"""JSON-RPC messages as lines of the stdio transport. Members that are not edited keep their text."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType

from ...wire.messages import replace_lone_surrogates
from ...wire.raw_json import RawObject, decode_object_member
from ...wire.requests import RequestId

PROGRESS = "notifications/progress"
LIST_CHANGE_FILTERS = {
    "notifications/tools/list_changed": "toolsListChanged",
    "notifications/prompts/list_changed": "promptsListChanged",
    "notifications/resources/list_changed": "resourcesListChanged",
}
"""For each list change notification, the key that selects it in a `subscriptions/listen` request."""

encode_json = msgspec.json.Encoder().encode

# Some line readers also split at these characters, which JSON allows unescaped in a string.
_UNICODE_LINE_BREAKS = [(character.encode(), rb"\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]


class ServerMessage(msgspec.Struct, omit_defaults=True, gc=False):
    """One message from a server. `params`, `result` and `error` are empty if they are absent."""

    jsonrpc: str
    id: RequestId | UnsetType | None = UNSET
    method: str | None = None
    params: Raw = Raw()
    result: Raw = Raw()
    error: Raw = Raw()

    def get_param(self, *path: str) -> RequestId | None:
        """Return the string or integer at `path` in `params`, or None."""
        return get_scalar(self.params, path)

    def get_error_code(self) -> RequestId | None:
        return get_scalar(self.error, ("code",))

    def encode(self) -> bytes:
        members = msgspec.structs.asdict(self).items()
        return encode_json(
            {name: value for name, value in members if value or (name in ("jsonrpc", "id") and value is not UNSET)}
        )


_decode_message = msgspec.json.Decoder(ServerMessage).decode
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_scalar = msgspec.json.Decoder(RequestId).decode


def parse_line(line: bytes) -> ServerMessage | None:
    """Return the message in `line`, or None if it is not one JSON-RPC message."""
    try:
        message = _decode_message(replace_lone_surrogates(line) if b"\\ud" in line or b"\\uD" in line else line)
    except ValueError, RecursionError:
        return None
    if bytes(message.error) == b"null":
        message.error = Raw()
    return message if message.method or message.result or message.error else None


def encode_line(message: RawObject) -> bytes:
    """Return `message` as exactly one line, so that a client's text cannot start a second, unauthorized message."""
    line = encode_json(message).replace(b"\n", b" ").replace(b"\r", b" ")  # JSON has them only as whitespace.
    if not line.isascii():
        for character, escape in _UNICODE_LINE_BREAKS:
            line = line.replace(character, escape)
    return line + b"\n"


def build_message(method: str, params: Any = None) -> RawObject:
    """Return a notification, which becomes a request when it is given an ID."""
    return {"jsonrpc": "2.0", "method": method} | ({} if params is None else {"params": params})


def get_nested_object(parent: RawObject, *path: str) -> RawObject:
    """Return the object at `path`, whose changes affect `parent`. It is detached and empty if there is none."""
    for key in path:
        parent = decode_object_member(parent, key)
    return parent


def replace_member(raw_object: Raw, path: Sequence[str], value: Any) -> Raw:
    """Return `raw_object` with `value` at `path`. It is unchanged if the parent object does not exist."""
    root = {"root": raw_object}
    get_nested_object(root, "root", *path[:-1])[path[-1]] = value
    return Raw(encode_json(root["root"]))


def get_scalar(value: Raw, path: Sequence[str] = ()) -> RequestId | None:
    """Return the string or integer at `path` in `value`, or None."""
    try:
        for key in path:
            value = _decode_object(value)[key]
        scalar: RequestId = _decode_scalar(value)
    except ValueError, KeyError:
        return None
    return scalar
