"""Normalized forms of names and URIs. Patterns and request targets are normalized identically."""

import functools
import re
import unicodedata
from urllib.parse import unquote

from ..wire.errors import Forbidden, Reason

MAX_NAME_LENGTH = 8192

_MAX_ENCODING_DEPTH = 3
_URI_TRANSLATION = str.maketrans({"\t": None, "\n": None, "\r": None, "\\": "/", "+": " "})
_SPACE_AND_CONTROLS = "".join(map(chr, range(0x21)))
_SEPARATORS = re.compile(r"[\s._-]+")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9*])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_PATH_TRAVERSAL = re.compile(r"(?:^|[/:=])\.\.[. ]*(?:$|[/?#;&\0])")


def normalize_name(name: str) -> str:
    """Return `name` in NFKC form, case-folded, and without surrounding spaces or control characters.

    Raises:
        Forbidden: `name` or its normalized form is longer than `MAX_NAME_LENGTH`.
    """
    validate_name_length(len(name))
    normalized = _fold_name(name)
    validate_name_length(len(normalized))  # NFKC expands one character to as many as 18.
    return normalized


def validate_name_length(length: int) -> None:
    """Raise `Forbidden` if `length` is over `MAX_NAME_LENGTH`."""
    if length > MAX_NAME_LENGTH:
        raise Forbidden(Reason.NAME_TOO_LONG, f"A name or URI must be at most {MAX_NAME_LENGTH} characters long.")


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(_SPACE_AND_CONTROLS)


def convert_to_snake_case(name: str) -> str:
    """Return `name` normalized and with `_` between its words, as in `delete_file` for `deleteFile`."""
    return _SEPARATORS.sub("_", _fold_name(_WORD_BOUNDARY.sub("_", name)[:MAX_NAME_LENGTH]))


def remove_separators(name: str) -> str:
    """Return `name` normalized and without word separators, as in `deletefile` for `delete-file`."""
    return _SEPARATORS.sub("", _fold_name(name[:MAX_NAME_LENGTH]))


@functools.lru_cache(maxsize=64)  # One rule lookup decodes the same URI and patterns several times.
def decode_uri(uri: str) -> str:
    """Return `uri` normalized and repeatedly percent-decoded.

    Raises:
        Forbidden: `uri` is too long, has too many levels of encoding, or has a `..` segment. Apps resolve `..` in too
            many different ways to predict the result.
    """
    current = normalize_name(uri)
    for _ in range(_MAX_ENCODING_DEPTH + 1):
        previous, current = current, normalize_name(unquote(current)).translate(_URI_TRANSLATION)
        if current == previous and not _PATH_TRAVERSAL.search(current):
            return current
    message = f"A URI must not contain `..` or be percent-encoded more than {_MAX_ENCODING_DEPTH} times."
    raise Forbidden(Reason.AMBIGUOUS_URI, message)
