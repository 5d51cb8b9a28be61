"""Regular expressions in the syntax of Rust's `regex` crate, compiled once and matched within the inline budget.

The CEL library and Pydantic use the same crate. It is accessed through `jsonschema_rs`, from the `schemas` extra.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

lazy import jsonschema_rs

from .offload import require_budget

MAX_BACKTRACKS = 1_000_000
_MAX_INLINE_BACKTRACKS = 1000

_SECONDS_PER_STEP = 20e-9
"""The worst-case time to advance one state of the automaton by one character."""
_COMPILE_SECONDS_PER_ATOM = 10e-6
_COMPILE_SECONDS_PER_UNICODE_CLASS = 500e-6
_MAX_WEIGHT = 10**9
_UNICODE_CLASS = re.compile(r"\\[wWpP]")
_TOKEN = re.compile(
    r"""\{(?P<minimum>[0-9]{1,9})(?:,(?P<maximum>[0-9]{0,9}))?\}
    | \\[pPxu]\{[^{}]*\} | \\. | \[\^?\]?(?:\\.|[^\]\\])*\] | .""",
    re.VERBOSE | re.DOTALL,
)


class RegexCost(NamedTuple):
    """Estimates, in seconds, that are derived from a pattern's size once its counted repetitions are expanded."""

    compilation: float
    per_character: float


def estimate_regex_cost(pattern: str) -> RegexCost:
    """Return the time to compile `pattern`, and the worst-case time to match it without backtracking."""
    atom_count = _sum_expanded(pattern, lambda atom: 1)
    class_count = _sum_expanded(pattern, lambda atom: len(_UNICODE_CLASS.findall(atom)))
    compilation = atom_count * _COMPILE_SECONDS_PER_ATOM + class_count * _COMPILE_SECONDS_PER_UNICODE_CLASS
    return RegexCost(compilation, atom_count * _SECONDS_PER_STEP)


def _sum_expanded(pattern: str, get_weight: Callable[[str], int]) -> int:
    """Return the total weight of the atoms in `pattern`. The operand of `{m,n}` counts `n` times."""
    group_weights, operand_weight = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            group_weights.append(0)
        elif token["minimum"]:
            count = max(int(token["maximum"] or token["minimum"]), 1)
            group_weights[-1] += operand_weight * (count - 1)
            operand_weight = min(operand_weight * count, _MAX_WEIGHT)
        else:
            is_group_end = token[0] == ")" and len(group_weights) > 1
            operand_weight = min(group_weights.pop() if is_group_end else get_weight(token[0]), _MAX_WEIGHT)
            group_weights[-1] += operand_weight
    return sum(group_weights)


class Regex:
    """A compiled regular expression.

    Args:
        pattern: The expression.
        allows_backtracking: Whether `pattern` may contain lookarounds and backreferences.

    Raises:
        ValueError: `pattern` is invalid or too large.
        BudgetExceeded: Compilation is too expensive to run on the event loop.
    """

    def __init__(self, pattern: str, *, allows_backtracking: bool = False) -> None:
        self.pattern = pattern
        self.cost = estimate_regex_cost(pattern)
        self.needs_backtracking = False
        require_budget(self.cost.compilation)
        try:
            self._validator = self._compile_pattern(jsonschema_rs.RegexOptions(syntax="engine"))
        except ValueError:
            if not allows_backtracking:
                raise
            self.needs_backtracking = True
            self._validator = self._compile_pattern(
                jsonschema_rs.FancyRegexOptions(_MAX_INLINE_BACKTRACKS, syntax="engine")
            )

    def is_match(self, text: str) -> bool:
        """Return whether the pattern occurs in `text`, or False after `MAX_BACKTRACKS`. Raise `BudgetExceeded`."""
        if not self.needs_backtracking:
            require_budget(len(text) * self.cost.per_character)
            return self._validator.is_valid(text)
        require_budget(len(text) * (len(text) * self.cost.per_character + _MAX_INLINE_BACKTRACKS * _SECONDS_PER_STEP))
        try:
            self._validator.validate(text)
        except jsonschema_rs.ValidationError as error:
            if not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
                return False
            require_budget(math.inf)
            return self._exhaustive_validator.is_valid(text)
        return True

    @functools.cached_property
    def _exhaustive_validator(self) -> jsonschema_rs.Validator:
        return self._compile_pattern(jsonschema_rs.FancyRegexOptions(MAX_BACKTRACKS, syntax="engine"))

    def _compile_pattern(
        self, options: jsonschema_rs.RegexOptions | jsonschema_rs.FancyRegexOptions
    ) -> jsonschema_rs.Validator:
        return jsonschema_rs.validator_for({"pattern": self.pattern}, pattern_options=options, mask="")
