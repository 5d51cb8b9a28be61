"""The variants of a name or URI: the forms that an app might treat as equivalent to it.

A rule restricts a target if any variant matches. It grants access only if the target matches exactly as it was sent.
"""

import re

from ..policy.normalization import convert_to_snake_case, decode_uri, normalize_name
from ..policy.patterns import match_pattern

VARIABLE_PLACEHOLDER = "\ufffc"
"""Replaces a variable of a URI template. In a pattern, only `*` matches it."""

_END_OF_PATH = re.compile(r"[?#\0]")
_URI_COMPONENTS = re.compile(r"(?:([^:/]*):)?(?://([^/]*))?(.*)", re.DOTALL)
_DEFAULT_PORT = re.compile(r":0{0,99}(?:80|443)?$")
_INTEGER = re.compile(r" *([0-9][0-9_]*+)(?:\.0*)?")
_HASHED_PREFIX = re.compile(r"^__[0-9a-f]{12}_")  # FastMCP also accepts the tools of its apps with this prefix.
_TEMPLATE_EXPRESSION = re.compile(r"\{([?&#;/.]?)[^{}]*\}")


def get_name_variants(name: str) -> set[str]:
    """Return the variants of a tool, prompt or method name. Raise Forbidden if it is too long."""
    normalized = normalize_name(name)
    spellings = {name, remove_hashed_prefix(name), remove_hashed_prefix(normalized)}
    return {normalized, remove_hashed_prefix(normalized), *map(convert_to_snake_case, spellings)}


def remove_hashed_prefix(name: str) -> str:
    """Return the tool name `name` without FastMCP's `__<hash>_` prefix."""
    return _HASHED_PREFIX.sub("", name)


def get_uri_variants(uri: str) -> set[str]:
    """Return the variants of `uri` to match against `get_pattern_variants`. Raise Forbidden if it is ambiguous."""
    decoded = decode_uri(uri)
    paths = {decoded, _remove_query(decoded), decode_uri(_remove_query(uri))}
    canonical_forms = {form for path in paths for form in _get_canonical_forms(path)}
    # With the trailing slash, a rule on the contents of a directory also matches the directory.
    return {normalize_name(uri), decoded, *canonical_forms, *(f"{form}/" for form in canonical_forms)}


def get_pattern_variants(pattern: str) -> set[str]:
    """Return the normalized form and the primary canonical form of the URI pattern `pattern`."""
    return {normalize_name(pattern), _get_canonical_forms(decode_uri(_remove_query(pattern)))[0]}


def is_uri_granted(pattern: str, uri: str) -> bool:
    """Return whether `pattern` matches both `uri` as sent and its path, so `secret.key#.txt` fails `*.txt`."""
    if not match_pattern(pattern, uri):
        return False
    pattern_path = _remove_query(decode_uri(pattern))
    path = _remove_query(decode_uri(uri))
    if ";" not in pattern_path:
        path = path.partition(";")[0]
    return match_pattern(pattern_path, path)


def convert_template_to_uri(template: str) -> str:
    """Replace each path expression of `template` (RFC 6570) with `VARIABLE_PLACEHOLDER`, and remove the others."""

    def replace_expression(expression: re.Match[str]) -> str:
        operator = expression[1]
        return "" if operator in ("?", "&", "#", ";") else operator + VARIABLE_PLACEHOLDER

    return _TEMPLATE_EXPRESSION.sub(replace_expression, template)


def may_match_template(pattern: str, uri: str) -> bool:
    """Return whether `uri` has placeholders, and `pattern` could match it for some values of them."""
    pattern_parts, uri_parts = pattern.split("*"), uri.split(VARIABLE_PLACEHOLDER)
    if len(uri_parts) == 1:
        return False
    if len(pattern_parts) == 1:
        return pattern.startswith(uri_parts[0]) and pattern.endswith(uri_parts[-1])
    prefixes_match = pattern_parts[0].startswith(uri_parts[0]) or uri_parts[0].startswith(pattern_parts[0])
    suffixes_match = pattern_parts[-1].endswith(uri_parts[-1]) or uri_parts[-1].endswith(pattern_parts[-1])
    return prefixes_match and suffixes_match


def _remove_query(uri: str) -> str:
    return _END_OF_PATH.split(uri, maxsplit=1)[0]


def _get_canonical_forms(uri: str) -> list[str]:
    """Return `uri` without the parts that some parser or file system ignores, followed by its other interpretations."""
    scheme, authority, path = _URI_COMPONENTS.findall(uri)[0]
    host = _DEFAULT_PORT.sub("", authority.rpartition("@")[2])
    prefix = f"{scheme}:/" if scheme else ""
    if scheme == "file":
        hosts = ["" if host == "localhost" else host, ""]  # A file reader may ignore the host.
    elif scheme.startswith(("http", "ws", "ftp")):
        hosts = [host]
    else:
        hosts = [authority, host]  # In `users://ann@example.com`, the entire authority is an identifier.
    forms = []
    for candidate_host in dict.fromkeys(hosts):
        segments = [segment.partition(";")[0].rstrip(". ") for segment in (candidate_host, *path.split("/"))]
        segments = [segment for segment in segments if segment]
        forms += [prefix + "/".join(map(_normalize_integer, segments)), prefix + "/".join(segments)]
    return forms


def _normalize_integer(segment: str) -> str:
    """Convert `007` and `7.0` to `7`, as an integer variable of a template does."""
    integer = _INTEGER.fullmatch(segment)
    if integer is None:
        return segment
    return integer[1].replace("_", "").lstrip("0") or "0"
