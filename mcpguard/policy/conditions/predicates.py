"""String tests on paths, URLs and email addresses. None means that the result depends on how the app parses them."""

import re

from ..._utils.offload import require_budget
from ...wire.errors import Forbidden
from ..normalization import MAX_NAME_LENGTH, decode_uri

_DECODE_SECONDS_PER_CHARACTER = 2e-6
_PLAIN_TEXT = re.compile(r"(?:[A-Za-z0-9/:;_~@,=+ -]++|\.(?!\.))*+")
_SEPARATOR = re.compile(r"[/\\]")
_RELATIVE_PATH = re.compile(r"[^\s/\\]*+[/\\]")
_ORIGIN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]++://[^/?#]*+")
_COMPLETE_HOST = re.compile(r"(?i)(?:https?|wss?|ftp)://[^/?#]*[^/?#.:-]")
_AFTER_HOST = re.compile(r"(?::[0-9]+)?(?:[/?#]|\Z)")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[/\\]|.*\\")
_SPECIAL_ROOT = re.compile(r"[\s'\"~$%\\]|[^/]*:")
"""Matches an apparently relative path that an app may treat as absolute, such as `~/a`, `$HOME/a` or `file:/a`."""
_ABSOLUTE_DIRECTORY = re.compile(r"/[^/\s]++/")
_EMAIL_ADDRESS = re.compile(r"[^/]*@[^@/\s]++")


def has_parent_segment(text: str) -> bool:
    """Return whether `text` has a `..` segment in any encoding, or cannot be decoded to rule that out."""
    if len(text) <= MAX_NAME_LENGTH and _PLAIN_TEXT.fullmatch(text):
        return False
    require_budget(len(text) * _DECODE_SECONDS_PER_CHARACTER)
    parts = [text] if len(text) <= MAX_NAME_LENGTH else set(text.split("/"))
    return any(not _PLAIN_TEXT.fullmatch(part) and _decode_path(part) is None for part in parts)


def starts_with(text: str, prefix: str) -> bool | None:
    """Like `str.startswith`, but return None if `prefix` is a path or URL and `text` may refer to another location."""
    is_match = text.startswith(prefix)
    is_path_prefix = _SEPARATOR.search(prefix) is not None
    if (is_path_prefix or (is_match and _RELATIVE_PATH.match(text))) and has_parent_segment(text):
        return None
    if is_match:
        # The host `example.com` is a prefix of `example.com.example.org` and of `example.com@example.org`.
        return None if _COMPLETE_HOST.fullmatch(prefix) and not _AFTER_HOST.match(text, len(prefix)) else True
    if text and has_absolute_directory(prefix) and not _split_path(text)[0]:
        return None  # The app resolves a relative path against a directory that is not known here.
    # Under `!`, the prefix `/etc/` must not be avoidable by `//etc/` or `/./etc/`.
    return None if is_path_prefix and _may_be_within(text, prefix, allow_partial_segment=True) else False


def contains_directory(text: str, directory: str) -> bool | None:
    """Like `directory in text`, but return None if a `..` segment in `text` may lead out of or into `directory`."""
    return None if has_parent_segment(text) else directory in text


def has_absolute_directory(text: str) -> bool:
    """Return whether `text` starts with a slash, a complete segment and another slash, as `/data/pub` does."""
    return _ABSOLUTE_DIRECTORY.match(text) is not None


def ends_with(text: str, suffix: str) -> bool | None:
    """Like `str.endswith`, but return None if `suffix` starts inside a domain label of the email address `text`."""
    if not text.endswith(suffix):
        return False
    splits_label = is_partial_domain(suffix) and not text.removesuffix(suffix).endswith(("@", "."))
    require_budget(len(text) * _DECODE_SECONDS_PER_CHARACTER / 100)
    return None if splits_label and _EMAIL_ADDRESS.fullmatch(text) else True


def is_partial_domain(suffix: str) -> bool:
    """Return whether `suffix` looks like a domain without a leading `@` or `.`, and so matches longer domains too."""
    return "." in suffix and "@" not in suffix and not suffix.startswith(".")


def is_within(path: str, directory: str) -> bool | None:
    """Return whether the path or URL `path` is `directory` or is below it. Whole segments are compared."""
    if not directory or "\0" in path or max(len(path), len(directory)) > MAX_NAME_LENGTH:
        return None
    if has_parent_segment(path) or has_parent_segment(directory):
        return None
    if _WINDOWS_PATH.match(directory):
        path, directory = path.replace("\\", "/"), directory.replace("\\", "/")
    (root, segments), (directory_root, directory_segments) = _split_path(path), _split_path(directory)
    if not root and _SPECIAL_ROOT.match(path) and not _SPECIAL_ROOT.match(directory):
        return None
    if root == directory_root and segments[: len(directory_segments)] == directory_segments:
        return True
    # The app resolves a relative path against a directory that is not known here.
    return False if bool(root) == bool(directory_root) and not _may_be_within(path, directory) else None


def _split_path(path: str) -> tuple[str, list[str]]:
    """Return the root (an origin, a drive, leading slashes or nothing) and the remaining segments."""
    if origin := _ORIGIN.match(path):
        root, path = origin[0].lower(), re.split("[?#]", path[origin.end() :], maxsplit=1)[0]
    elif path[1:3] == ":/":
        root, path = path[:3].upper(), path[3:]
    else:
        root = path.removesuffix(path.lstrip("/"))
    return root, [segment for segment in path.split("/") if segment not in ("", ".")]


def _may_be_within(path: str, directory: str, *, allow_partial_segment: bool = False) -> bool:
    """Return whether `path` is in `directory` if case, percent-encoding and redundant separators are ignored.

    With `allow_partial_segment`, a last segment of `directory` that no slash follows also matches longer segments.
    """
    require_budget((min(len(path), MAX_NAME_LENGTH) + len(directory)) * _DECODE_SECONDS_PER_CHARACTER)
    decoded_path, decoded_directory = _decode_path(path[:MAX_NAME_LENGTH]), _decode_path(directory)
    if decoded_path is None or decoded_directory is None:
        return True
    (root, segments), (directory_root, directory_segments) = _split_path(decoded_path), _split_path(decoded_directory)
    is_same_root = root == directory_root or root[:1] == directory_root[:1] == "/"
    if allow_partial_segment and not decoded_directory.endswith("/"):
        return is_same_root and "/".join(segments).startswith("/".join(directory_segments))
    return is_same_root and segments[: len(directory_segments)] == directory_segments


def _decode_path(path: str) -> str | None:
    try:
        return decode_uri(path)
    except Forbidden:
        return None
