"""Replacements for keywords whose built-in versions reject valid calls or take quadratic time."""

import hashlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from ..._utils.offload import require_budget
from ..._utils.regex import Regex
from .ecma_regex import BACKTRACKING_SYNTAX, convert_to_code_units, translate_pattern

_ABSOLUTE_TOLERANCE = Fraction(1, 10**9)
_RELATIVE_TOLERANCE = Fraction(1, 10**15)
_SECONDS_PER_VALUE = 1e-6
_LONG_STRING = 100
"""The number of characters that take as long to process as one value."""


class _Keyword:
    """The interface of a custom keyword in `jsonschema_rs`. `validate` raises ValueError for an invalid instance."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._value = value

    def validate(self, instance: Any) -> None:
        """Accept every instance, as an annotation does."""


class _Pattern(_Keyword):
    """Accept a string that matches in JavaScript (zod) or in Rust (Pydantic). A schema does not name its dialect."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        super().__init__(parent_schema, value, schema_path)
        self._regexes: dict[str, Regex | None] = {}

    def validate(self, instance: Any) -> None:
        if type(instance) is not str:
            return
        is_enforceable = False
        for regex, text in self._iter_interpretations(instance):
            if regex is not None and regex.is_match(text):
                return
            is_enforceable |= regex is not None
        # A pattern in any other dialect, or one that is too large to compile, is left to the app.
        if is_enforceable:
            raise ValueError(f'the value does not match "{self._value}"')

    def _iter_interpretations(self, text: str) -> Iterator[tuple[Regex | None, str]]:
        """Compile on demand: Unicode classes are slow to compile, and most strings match the first interpretation."""
        yield self._get_regex("javascript"), text
        yield self._get_regex("rust"), text
        if not text.isascii():
            require_budget(len(text) * _SECONDS_PER_VALUE)
            if (code_units := convert_to_code_units(text)) != text:
                yield self._get_regex("javascript-utf16"), code_units

    def _get_regex(self, dialect: str) -> Regex | None:
        if dialect not in self._regexes:
            pattern = self._value
            require_budget(len(pattern) * 5 * _SECONDS_PER_VALUE)
            if dialect != "rust":
                pattern = translate_pattern(pattern, uses_code_units=dialect == "javascript-utf16")
            self._regexes[dialect] = _compile_regex(pattern)
        return self._regexes[dialect]


class _MultipleOf(_Keyword):
    """Tolerate floating-point rounding, as zod and Pydantic do."""

    def validate(self, instance: Any) -> None:
        if type(instance) not in (int, float):
            return
        require_budget(0)
        if type(instance) is int and type(self._value) is int:
            is_multiple = instance % self._value == 0
        else:
            number, divisor = Fraction(instance), Fraction(self._value)
            distance = abs(number - round(number / divisor) * divisor)
            is_multiple = distance <= _ABSOLUTE_TOLERANCE or distance <= abs(number) * _RELATIVE_TOLERANCE
        if not is_multiple:
            raise ValueError(f"the value is not a multiple of {self._value}")


class _UniqueItems(_Keyword):
    """Compare items in linear time. The keys are strings, whose hashes a client cannot make collide."""

    def validate(self, instance: Any) -> None:
        if self._value and type(instance) is list:
            require_budget(len(instance) * _SECONDS_PER_VALUE)
            if len(set(map(_build_equality_key, instance))) < len(instance):
                raise ValueError("the value has non-unique elements")


KEYWORDS: dict[str, Any] = {
    "pattern": _Pattern,
    "multipleOf": _MultipleOf,
    "uniqueItems": _UniqueItems,
    # Like `format`, these are annotations since draft 2019-09, and their validation was optional before.
    "contentEncoding": _Keyword,
    "contentMediaType": _Keyword,
}


def compile_property_pattern(pattern: str) -> Regex:
    """Compile a key of `patternProperties` so that it matches a name in either dialect. Raise ValueError."""
    translated = translate_pattern(pattern)
    # An alternation would renumber the groups that backreferences refer to.
    candidates = [] if BACKTRACKING_SYNTAX.search(pattern) else [f"(?:{translated})|(?:{pattern})"]
    for candidate in (*candidates, pattern, translated):
        if regex := _compile_regex(candidate):
            return regex
    raise ValueError(f"{pattern!r} is not a valid regular expression")


def _compile_regex(pattern: str) -> Regex | None:
    try:
        return Regex(pattern, allows_backtracking=True)
    except ValueError:
        return None


def _build_equality_key(value: Any) -> str:
    """Return a string that is equal for equal JSON values: `1` equals `1.0`, but not `true`."""
    if type(value) in (list, dict):
        require_budget(len(value) * _SECONDS_PER_VALUE)
    if type(value) is list:
        return _compute_digest("[", map(_build_equality_key, value))
    if type(value) is dict:
        return _compute_digest("{", sorted(f"{key!r}:{_build_equality_key(member)}" for key, member in value.items()))
    if type(value) is str and len(value) > _LONG_STRING:
        require_budget(len(value) * _SECONDS_PER_VALUE / _LONG_STRING)
    if type(value) is float and value.is_integer():
        value = int(value)
    return hex(value) if type(value) is int else repr(value)


def _compute_digest(bracket: str, keys: Iterable[str]) -> str:
    """A container's key has a fixed size, so that deep nesting does not copy long strings at every level."""
    return bracket + hashlib.sha256(",".join(keys).encode()).hexdigest()
