"""Conversion of metadata documents that tolerates the harmless deviations of real servers. No I/O is done here."""

import string
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin

import msgspec

from .http import FetchError

_URL_SAFE_CHARACTERS = "".join(set(string.punctuation) - set('"<>^`{|}'))


def convert_metadata[Metadata: msgspec.Struct](
    document: dict[str, Any], metadata_type: type[Metadata], url: str
) -> Metadata:
    """Return `document`, which was fetched from `url`, as a `metadata_type`, or raise `FetchError`.

    Null and empty members count as absent, a list may be a string, a boolean may be a string, and endpoint URLs are
    normalized. The identifiers `issuer` and `resource` are never changed.
    """
    members = {}
    for field in msgspec.structs.fields(metadata_type):
        value = document.get(field.name)
        if field.name.endswith(("_endpoint", "_uri")):
            value = normalize_url(value, url) if isinstance(value, str) else None
        elif field.type == tuple[str, ...]:
            value = _normalize_list(value)
        if value not in (None, ""):
            members[field.name] = value
    try:
        return msgspec.convert(members, metadata_type, strict=False)
    except msgspec.ValidationError as error:
        raise FetchError(url, str(error), 200) from None


def normalize_url(url: str, base_url: str) -> str:
    """Return `url` resolved against `base_url` and percent-encoded, without a fragment or surrounding whitespace.

    The result is not validated.
    """
    url = url.strip().partition("#")[0]
    with suppress(ValueError):
        url = quote(urljoin(base_url, url) if url.startswith("/") else url, _URL_SAFE_CHARACTERS)
    return url


def _normalize_list(value: object) -> object:
    if isinstance(value, str):
        return value.split() or None
    if isinstance(value, list):
        return [item.strip() for item in value if isinstance(item, str) and item.strip()]
    return value
