"""An index that finds the matching patterns among thousands without testing each of them."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Literal

from ..policy.patterns import match_pattern

type _Position = Literal["prefix", "suffix", "infix"]


class PatternIndex:
    """Indexes each of `patterns` by its anchor: the literal part that it shares with the fewest other patterns."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._literal_patterns = {pattern for pattern in patterns if "*" not in pattern}
        anchors_by_pattern = {pattern: _get_anchors(pattern) for pattern in patterns if "*" in pattern}
        anchor_counts = Counter(anchor for anchors in anchors_by_pattern.values() for anchor in anchors)
        self._buckets: dict[_Position, dict[str, list[str]]] = {"prefix": {}, "suffix": {}, "infix": {}}
        for pattern, anchors in anchors_by_pattern.items():
            position, literal = min(anchors, key=anchor_counts.__getitem__)
            self._buckets[position].setdefault(literal, []).append(pattern)
        self._lengths = {position: set(map(len, bucket)) for position, bucket in self._buckets.items()}

    def find_matches(self, text: str) -> list[str]:
        """Return the patterns that match `text`."""
        matches = [pattern for pattern in self._iter_candidates(text) if match_pattern(pattern, text)]
        return [text, *matches] if text in self._literal_patterns else matches

    def _iter_candidates(self, text: str) -> Iterator[str]:
        for length in self._lengths["prefix"]:
            yield from self._buckets["prefix"].get(text[:length], ())
        for length in self._lengths["suffix"]:
            yield from self._buckets["suffix"].get(text[-length:], ())
        if patterns_by_infix := self._buckets["infix"]:
            lengths = self._lengths["infix"]
            if len(text) * len(lengths) < len(patterns_by_infix):
                infixes = {text[start : start + length] for length in lengths for start in range(len(text))}
            else:
                infixes = {infix for infix in patterns_by_infix if infix in text}
            for infix in infixes:
                yield from patterns_by_infix.get(infix, ())


def _get_anchors(pattern: str) -> list[tuple[_Position, str]]:
    """Return the literal parts of `pattern`, cheapest lookup first. Every text has the empty prefix."""
    prefix, *infixes, suffix = pattern.split("*")
    anchors: list[tuple[_Position, str]] = [("prefix", prefix), ("suffix", suffix)]
    anchors += [("infix", infix) for infix in infixes]
    return [anchor for anchor in anchors if anchor[1]] or [("prefix", "")]
