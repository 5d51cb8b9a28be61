"""Name patterns, in which `*` is the only wildcard."""

import fnmatch
import functools
import re
from collections.abc import Iterable

# Dot segments, escapes and separators that an app may resolve to a different path.
_AMBIGUOUS_PATH = re.compile(r"(?:^|/)\.\.?(?:$|[/?# ])|[%;\\\x00-\x1f]")
_QUERY_OR_FRAGMENT = re.compile(r"[?#].*", re.DOTALL)


class Patterns:
    """A compiled set of patterns. A name matches the set if it matches any of them."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = tuple(patterns)
        self._exact_names = frozenset(pattern for pattern in self._patterns if "*" not in pattern)
        wildcard_patterns = [pattern for pattern in self._patterns if "*" in pattern]
        # fnmatch's translation cannot backtrack without bound, regardless of the number of wildcards.
        expressions = [fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", pattern)) for pattern in wildcard_patterns]
        self._match = re.compile("|".join(expressions) or "(?!)").match

    def match(self, name: str) -> bool:
        return name in self._exact_names or self._match(name) is not None

    def match_unambiguous_path(self, path: str) -> bool:
        """Return whether the path or URI `path` matches, using the strict comparison that granting access requires.

        `/public/../secret` does not match `/public/*`, and `/secret?.png` does not match `/*.png`.
        """
        if not self.match(path) or _AMBIGUOUS_PATH.search(path):
            return False
        return self._path_patterns.match(_QUERY_OR_FRAGMENT.sub("", path))

    @functools.cached_property
    def _path_patterns(self) -> Patterns:
        return Patterns(_QUERY_OR_FRAGMENT.sub("", pattern) for pattern in self._patterns)


def match_pattern(pattern: str, name: str) -> bool:
    """Return whether `name` matches the single pattern `pattern`."""
    return _compile_pattern(pattern).match(name) if "*" in pattern else pattern == name


@functools.lru_cache(maxsize=16384)
def _compile_pattern(pattern: str) -> Patterns:
    return Patterns([pattern])
