"""JSON-RPC messages as dictionaries. Floats keep their source text, so that forwarding rounds no number."""

from typing import Any

import msgspec

type JSONObject = dict[str, Any]

MAX_MESSAGE_SIZE = 64 * 2**20
LISTED_CAPABILITIES = frozendict(
    {
        "tools/list": "tools",
        "prompts/list": "prompts",
        "resources/list": "resources",
        "resources/templates/list": "resources",
    }
)
"""For each list method, the server capability that declares it."""

_decode_json = msgspec.json.Decoder(dict[str, Any], float_hook=msgspec.Raw).decode


def decode_message(data: bytes | str) -> JSONObject | None:
    """Return the JSON object in `data`, or None if `data` is anything else."""
    try:
        return _decode_json(data)
    except ValueError, RecursionError:
        return None


def get_object(value: Any, *path: str) -> JSONObject:
    """Return the object at `path` in `value`, or a new empty one if there is none."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def build_message(**members: Any) -> JSONObject:
    return {"jsonrpc": "2.0", **members}
