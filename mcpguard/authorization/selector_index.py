"""An index over the patterns of rules, roles or rate limits."""

import bisect
from collections.abc import Iterator, Sequence, Set

from ..policy.normalization import remove_separators
from ..policy.selectors import Selector
from ..wire.constants import TargetType
from ..wire.errors import RequestError
from .pattern_index import PatternIndex
from .variants import (
    VARIABLE_PLACEHOLDER,
    get_name_variants,
    get_pattern_variants,
    get_uri_variants,
    is_uri_granted,
    may_match_template,
)


class SelectorIndex:
    """Finds the `selectors` whose patterns for `target_type` match a name.

    A lookup raises RequestError for a name that cannot be normalized. If all of the indexed selectors are in dry-run
    mode, such a name matches nothing instead.
    """

    def __init__(self, selectors: Sequence[Selector], target_type: TargetType) -> None:
        self._is_for_uris = target_type == "resources"
        self._is_enforced = any(selector.enforce and selector.get_patterns(target_type) for selector in selectors)
        self._indices_by_variant: dict[str, set[int]] = {}
        self._indices_by_folded_name: dict[str, set[int]] = {}
        self._granting_indices_by_pattern: dict[str, set[int]] = {}
        for index, selector in enumerate(selectors):
            for pattern in selector.get_patterns(target_type):
                for variant in get_pattern_variants(pattern) if self._is_for_uris else get_name_variants(pattern):
                    self._indices_by_variant.setdefault(variant, set()).add(index)
                # With a wildcard, separators are significant: `read_*` must not match `readme`.
                if not self._is_for_uris and "*" not in pattern:
                    self._indices_by_folded_name.setdefault(remove_separators(pattern), set()).add(index)
                if selector.is_granting:
                    self._granting_indices_by_pattern.setdefault(pattern, set()).add(index)
        self._variant_index = PatternIndex(self._indices_by_variant)
        self._granting_pattern_index = PatternIndex(self._granting_indices_by_pattern)
        self._variants_by_prefix: dict[str, list[str]] = {}
        for variant in self._indices_by_variant:
            self._variants_by_prefix.setdefault(variant.partition("*")[0], []).append(variant)
        self._prefixes = sorted(self._variants_by_prefix)
        self._prefix_lengths = set(map(len, self._prefixes))

    def find_matching_indices(self, name: str) -> set[int]:
        """Return the indices of the selectors that match any variant of `name`."""
        indices: set[int] = set()
        for variant in self._get_variants(name):
            indices.update(*map(self._indices_by_variant.__getitem__, self._variant_index.find_matches(variant)))
            if self._indices_by_folded_name:
                indices.update(self._indices_by_folded_name.get(remove_separators(variant), ()))
        return indices

    def find_granting_indices(self, name: str) -> frozenset[int]:
        """Return the indices of the granting selectors that match `name` exactly as it was sent."""
        patterns = self._granting_pattern_index.find_matches(name)
        if self._is_for_uris:
            patterns = [pattern for pattern in patterns if is_uri_granted(pattern, name)]
        return frozenset().union(*map(self._granting_indices_by_pattern.__getitem__, patterns))

    def find_overlapping(self, template: str) -> set[int]:
        """Return the indices of the selectors that could match some expansion of `template`."""
        return {
            index
            for uri in self._get_variants(template)
            for pattern in self._iter_compatible_patterns(uri.partition(VARIABLE_PLACEHOLDER)[0])
            if may_match_template(pattern, uri)
            for index in self._indices_by_variant[pattern]
        }

    def has_overlapping(self, template: str, indices: Set[int]) -> bool:
        """Return whether any of the selectors at `indices` could match some expansion of `template`."""
        return bool(indices) and any(
            not indices.isdisjoint(self._indices_by_variant[pattern]) and may_match_template(pattern, uri)
            for uri in self._get_variants(template)
            for pattern in self._iter_compatible_patterns(uri.partition(VARIABLE_PLACEHOLDER)[0])
        )

    def _iter_compatible_patterns(self, text: str) -> Iterator[str]:
        """Yield each pattern whose literal prefix is a prefix of `text`, or begins with `text`."""
        for length in self._prefix_lengths:
            if length < len(text):
                yield from self._variants_by_prefix.get(text[:length], ())
        end = bisect.bisect_right(self._prefixes, text, key=lambda prefix: prefix[: len(text)])
        for prefix in self._prefixes[bisect.bisect_left(self._prefixes, text) : end]:
            yield from self._variants_by_prefix[prefix]

    def _get_variants(self, name: str) -> set[str]:
        if not self._prefixes:
            return set()
        try:
            return get_uri_variants(name) if self._is_for_uris else get_name_variants(name)
        except RequestError:
            if self._is_enforced:
                raise
            return set()
