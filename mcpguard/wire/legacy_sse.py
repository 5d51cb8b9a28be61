"""Session IDs of the HTTP+SSE transport (2024-11-05), which are in the query of the URL that clients POST to."""

import re
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

_PARAMETER = re.compile(rb"(?<![^?&;])([^?&;=]+)=([^&;#\s]+)")
_NOT_A_LETTER = re.compile(rb"[^a-z]")


def has_session_id(query: bytes) -> bool:
    """Return True if `query` has a session ID parameter."""
    return any(map(_is_session_id, _PARAMETER.finditer(query)))


def replace_session_ids(url: bytes, replace: Callable[[bytes], bytes]) -> bytes:
    """Return the URL or query with each session ID passed through `replace`. Other bytes are unchanged."""
    return _PARAMETER.sub(lambda match: match[1] + b"=" + replace(match[2]) if _is_session_id(match) else match[0], url)


def _is_session_id(parameter: re.Match[bytes]) -> bool:
    # The SDKs write `session_id`, `sessionId` and `sessionid`, and some parsers take `sessionId[]` for one of them.
    return _NOT_A_LETTER.sub(b"", unquote_to_bytes(parameter[1]).lower()) == b"sessionid"
