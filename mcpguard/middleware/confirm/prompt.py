"""The text of a confirmation prompt. It is part of the seal context, so a change invalidates pending prompts."""

import json
import re
from collections.abc import Sequence

import msgspec

from ...wire.errors import INVALID_PARAMS, ContentTooLarge, Reason
from ...wire.json_size import count_values
from ...wire.raw_json import decode_object_member, decode_raw_object
from ...wire.requests import JSONRPCRequest

MAX_CALL_TEXT_LENGTH = 20_000

_TARGET_LABELS = {"tools/call": "tool", "prompts/get": "prompt", "resources/read": "resource"}
_NON_ASCII_OR_CONTROL = re.compile(r"[^\n -~]")
# Unicode classifies these joiners, fillers and variation selectors as printable, but they have no glyph.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
# Floats keep their source text, so that the user sees exactly the number that the app receives.
_decode_with_raw_floats = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def build_prompt(request: JSONRPCRequest, confirmations: Sequence[str]) -> str:
    """Return the rules' `confirmations`, followed by the complete call as JSON.

    Keys are sorted, so a retry has the same prompt in whatever order the client writes the arguments.

    Raises:
        ContentTooLarge: The call's text is longer than `MAX_CALL_TEXT_LENGTH`.
    """
    # Each step is slower than the previous one and finds a greater length, so the length is checked after each.
    arguments = request.params.get("arguments")
    _check_length(count_values([request.name, arguments], MAX_CALL_TEXT_LENGTH, characters_per_value=1))
    call: dict[str, object] = {_TARGET_LABELS[request.method or ""]: request.name}
    if arguments is not None:
        call["arguments"] = _sort_keys(decode_object_member(decode_raw_object(request), "params")["arguments"])
    text = msgspec.json.encode(call).decode()
    _check_length(len(text))
    text = msgspec.json.format(text, indent=2)
    _check_length(len(text))
    # JSON escaping stops a value from starting a new line. The indent makes it a code block in Markdown clients.
    text = "    " + _NON_ASCII_OR_CONTROL.sub(_escape_invisible_character, text).replace("\n", "\n    ")
    _check_length(len(text))
    return "\n".join((*confirmations, "", text))


def _sort_keys(value: msgspec.Raw) -> msgspec.Raw:
    try:
        return msgspec.Raw(msgspec.json.encode(_decode_with_raw_floats(value), order="sorted"))
    except ValueError:  # An integer with too many digits to decode.
        return value


def _escape_invisible_character(match: re.Match[str]) -> str:
    character = match[0]
    return character if character.isprintable() and not _INVISIBLE.match(character) else json.dumps(character)[1:-1]


def _check_length(length: int) -> None:
    if length > MAX_CALL_TEXT_LENGTH:
        message = f"This call needs confirmation, but its arguments exceed {MAX_CALL_TEXT_LENGTH} characters."
        raise ContentTooLarge(Reason.TOO_LARGE_TO_CONFIRM, message, code=INVALID_PARAMS)
