"""Detection of patterns that match nothing that a server lists, which usually means that a name is misspelled."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from ..policy.selectors import Selector
from ..wire.constants import TargetType
from ..wire.errors import RequestError
from .selector_index import SelectorIndex
from .variants import convert_template_to_uri


class LocatedPattern(NamedTuple):
    """A pattern and the entry that has it, such as `rules #2`."""

    location: str
    pattern: str


class PatternCoverage:
    """Tracks which patterns for `target_type` in `entries`, which are (location, selector) pairs, match a name."""

    def __init__(self, entries: Iterable[tuple[str, Selector]], target_type: TargetType) -> None:
        self._patterns = [
            LocatedPattern(location, pattern)
            for location, selector in entries
            for pattern in selector.get_patterns(target_type)
        ]
        self._index = SelectorIndex([Selector(**{target_type: [item.pattern]}) for item in self._patterns], target_type)
        self._matched_indices: set[int] = set()

    def add_name(self, name: str, *, is_template: bool = False) -> None:
        """Record that the server lists `name`. A name that cannot be normalized matches nothing."""
        name = convert_template_to_uri(name) if is_template else name
        with contextlib.suppress(RequestError):
            self._matched_indices |= self._index.find_matching_indices(name)
            if is_template:
                self._matched_indices |= self._index.find_overlapping(name)

    def get_unmatched_patterns(self) -> list[LocatedPattern]:
        """Return the patterns that match none of the names that were added."""
        return [pattern for index, pattern in enumerate(self._patterns) if index not in self._matched_indices]
