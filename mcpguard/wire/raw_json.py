"""Editing part of a JSON message. Members that are not decoded keep their text, so no number is rounded."""

import copy
from typing import Any

import msgspec

from .requests import JSONRPCRequest, build_request, decode_body

RawObject = dict[str, Any]
"""A JSON object whose members may be undecoded. Read them with the `decode_*` functions."""

_decode_one_level = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw] | str | None).decode


def decode_raw_object(request: JSONRPCRequest) -> RawObject:
    """Return a copy of the message to edit and then pass to `rebuild_request`."""
    raw_object: RawObject = _decode_one_level(request.body)
    return raw_object


def rebuild_request(original: JSONRPCRequest, raw_object: RawObject) -> JSONRPCRequest:
    """Return the request that replaces `original` and has `raw_object` as its body.

    The undecoded members of `params` must not have moved, because their values are taken from `original`.
    """
    envelope = _merge_decoded_values(raw_object, {"params": original.params})
    return copy.replace(build_request(msgspec.json.encode(raw_object), envelope), is_stateless=original.is_stateless)


def decode_member(parent: RawObject, key: str) -> Any:
    """Return the value of `key`, or None. It is decoded in place, so changes to a container affect `parent`."""
    if key in parent:
        parent[key] = _decode_value(parent[key])
    return parent.get(key)


def decode_object_member(parent: RawObject, key: str) -> RawObject:
    """Like `decode_member`, but return a detached empty dict if the value is not an object."""
    value = decode_member(parent, key)
    return value if isinstance(value, dict) else {}


def decode_items(values: list[Any]) -> list[Any]:
    """Return `values` with each item decoded by one level."""
    return [_decode_value(value) for value in values]


def _merge_decoded_values(raw_object: RawObject, known_values: dict[str, Any]) -> dict[str, Any]:
    """Return `raw_object` fully decoded. An undecoded member, which may be large, is taken from `known_values`."""
    merged = {}
    for key, value in raw_object.items():
        if type(value) is dict and type(known_values.get(key)) is dict:
            merged[key] = _merge_decoded_values(value, known_values[key])
        elif type(value) is msgspec.Raw and key in known_values:
            merged[key] = known_values[key]
        else:
            merged[key] = decode_body(msgspec.json.encode(value), rejects_repeated_keys=False)
    return merged


def _decode_value(value: Any) -> Any:
    try:
        return _decode_one_level(value) if isinstance(value, msgspec.Raw) else value
    except ValueError:
        return value  # A number or a boolean, which no edit needs to read.
