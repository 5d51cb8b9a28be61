"""Removal of credentials from the URIs that appear in logs, audit records and spans."""

import re

_PLACEHOLDER = "***"
_MAX_SCANNED_LENGTH = 4096

_SCHEME = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+.-]*:")
# The first alternative covers a password with an unescaped delimiter: the colon is not followed by a port number.
_USER_INFO = re.compile(r"//(?:[^/?#:@\[]*+:(?!\d*+(?:[/?#;]|\Z)).*|[^/?#]*)@", re.DOTALL)
_QUERY_VALUE = re.compile(r"(?<==)[^&]+|(?<![^&])[^&=]+(?![^&])")
_PARAMETER_DELIMITER = re.compile(r"[?;#&]")
# Path parameters (as in JDBC URLs) and fragments (as in OAuth redirects) can hold credentials too.
_PARAMETER_VALUE = re.compile(r"([;#&][^;#&=/]*+=)[^;#&]+")


def redact_uri(text: str) -> str:
    """Return `text` with its URI user information and parameter values replaced. Other text is unchanged.

    Text over `_MAX_SCANNED_LENGTH` characters is truncated.
    """
    if len(text) > _MAX_SCANNED_LENGTH:
        text = text[:_MAX_SCANNED_LENGTH] + "@"  # The truncated part may contain the end of the user information.
    if "@" in text:
        text = _redact_user_info(text)
    if not _SCHEME.match(text):
        return text
    base, separator, query = text.partition("?")
    return _PARAMETER_VALUE.sub(rf"\1{_PLACEHOLDER}", base) + separator + _QUERY_VALUE.sub(_PLACEHOLDER, query)


def _redact_user_info(text: str) -> str:
    for user_info in _USER_INFO.finditer(text):
        delimiter = _PARAMETER_DELIMITER.search(text, *user_info.span())
        if delimiter and text.find("=", delimiter.end()) != -1:
            # The `@` may be inside a parameter, so the text after it may be the remainder of a value.
            text = text[: user_info.end()] + _PLACEHOLDER
            break
    return _USER_INFO.sub(f"//{_PLACEHOLDER}@", text)
