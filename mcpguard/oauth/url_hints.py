"""Diagnostic hints for URLs that differ only slightly."""

import re
from collections.abc import Callable, Iterable

# Each key describes the difference that its function removes.
_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "Entra's token version, which requestedAccessTokenVersion sets in the API's manifest": lambda url: re.sub(
        r"^https://sts\.windows\.net/([^/]+)/$", r"https://login.microsoftonline.com/\1/v2.0", url
    ),
    "a trailing slash": lambda url: url.rstrip("/"),
    "upper and lower case": str.lower,
    "http for https": lambda url: url.replace("http://", "https://", 1),
    "localhost for 127.0.0.1": lambda url: url.replace("://localhost", "://127.0.0.1", 1),
    "a leading www": lambda url: url.replace("://www.", "://", 1),
}


def describe_url_difference(expected: Iterable[str], received: object) -> str | None:
    """Return a sentence on how `received`, a URL or a list of URLs, almost matches one of `expected`, or None."""
    for received_url in received[:10] if isinstance(received, list) else [received]:
        for expected_url in expected:
            if isinstance(received_url, str) and (differences := _find_differences(expected_url, received_url)):
                return f"The URLs almost match: the only difference is {' and '.join(differences)}."
    return None


def _find_differences(expected_url: str, received_url: str) -> list[str]:
    def are_equal(skipped_name: str | None = None) -> bool:
        left, right = expected_url, received_url
        for name, normalize in _NORMALIZERS.items():
            if name != skipped_name:
                left, right = normalize(left), normalize(right)
        return left == right

    return [name for name in _NORMALIZERS if not are_equal(skipped_name=name)] if are_equal() else []
