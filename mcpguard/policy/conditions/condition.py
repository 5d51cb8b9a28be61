"""CEL conditions. Every error that can be detected statically is raised when the policy loads."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
lazy import cel  # An optional dependency, which takes half a second to import.

from ..._utils.offload import call_or_offload, require_budget
from ...wire.errors import Reason, ServiceUnavailable
from ...wire.json_size import count_values, iter_nested_values
from ..base import require_extra
lazy from ..._utils.worker_pool import WorkerTimeout, WorkerUnavailable
lazy from .functions import FAILURE_REASONS, rewrite_calls
lazy from .syntax import Signature, analyze_loops, find_fields, parse_key, tokenize, validate_calls, validate_names

MAX_VALUES_BY_LOOP_DEPTH = (10_000, 1000, 200)
"""The maximum number of input values for each loop nesting depth. The library's loops take quadratic time."""

_MAX_KEYS = 10_000
_SECONDS_PER_TOKEN = 250e-9
_SECONDS_PER_CONVERSION = 3e-6
_SECONDS_PER_COPY = 12e-9
_MAX_ESTIMATED_MAPS = 10
_TYPE_NAMES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint")
_FUNCTION, _GETTER = Signature(has_receiver=False, argument_count=1), Signature(has_receiver=True, argument_count=0)
_METHOD = Signature(has_receiver=True, argument_count=1)
_SIGNATURES: dict[str, tuple[Signature, ...]] = {
    **dict.fromkeys(("bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"), (_FUNCTION,)),
    **dict.fromkeys(("contains", "endsWith", "matches", "startsWith", "within"), (_METHOD,)),
    **dict.fromkeys(("lowerAscii", "size"), (_GETTER, _FUNCTION)),
    **dict.fromkeys(("getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear", "getFullYear"), (_GETTER,)),
    **dict.fromkeys(("getMonth", "getHours", "getMilliseconds", "getMinutes", "getSeconds"), (_GETTER,)),
}
_KEY_SEPARATORS = r"[\s_-]*+"
_VERIFICATION_CLAIMS = {"email": ("email_verified", "xms_edov"), "phone_number": ("phone_number_verified",)}
"""For each claim that users can set themselves, the claims with which an issuer marks it as unverified."""


class Condition:
    """A compiled CEL expression.

    Args:
        source: The expression.
        variables: The names that the expression may use. Their values are JSON data.

    Raises:
        ValueError: `source` is not valid CEL, uses an unknown name, is constant, or has an unbounded cost.
    """

    def __init__(self, source: str, variables: Iterable[str]) -> None:
        require_extra("cel", "cel")
        self.source = source
        self._variables = variables = tuple(variables)
        try:
            program = cel.compile(source)
        except ValueError as error:
            raise ValueError(f"{source!r} is not valid CEL. {' '.join(str(error).split())}") from None
        token_matches = tokenize(source)
        tokens = [match[0] for match in token_matches]
        loop_variables, loop_depth = analyze_loops(tokens, variables)
        validate_names("variable", program.variables(), variables, (*loop_variables, *_TYPE_NAMES))
        validate_names("function", [name for name in program.functions() if name[0].isalpha()], (*_SIGNATURES,))
        rewritten_source, self._functions = rewrite_calls(source, token_matches)
        validate_calls(tokens, _SIGNATURES)
        self._program = cel.compile(rewritten_source)

        self.referenced_fields = {name: find_fields(tokens, name) for name in variables if name in program.variables()}
        """For each variable that the expression uses, the fields that it reads, or None if it may read any field."""
        if not self.referenced_fields:
            raise ValueError(f"{self.source!r} is constant: it reads none of {', '.join(variables)}")
        self._keys = frozenset(filter(None, map(parse_key, tokens, ["", *tokens], strict=False)))
        """Every identifier and string that the expression may use as a key, at any depth."""
        self._lookalike_pattern = _compile_lookalike_pattern(self._keys)
        self._max_values = MAX_VALUES_BY_LOOP_DEPTH[loop_depth]
        self._loop_depth = loop_depth
        self._token_count = len(tokens)
        self._map_count = tokens.count("map")

    @classmethod
    def create_parser(cls, *variables: str) -> Callable[[Any], Condition]:
        """Return a field parser, for use as in `Annotated[Condition, Condition.create_parser("claims")]`."""
        return lambda value: cls(value.source if isinstance(value, cls) else msgspec.convert(value, str), variables)

    def get_failure_reason(self, values: Mapping[str, Any]) -> str | None:
        """Evaluate the expression with the variables in `values`.

        Returns:
            None if the result is true. Otherwise a reason that contains none of the values, and so is safe to log.

        Raises:
            ServiceUnavailable: The evaluation needs a worker process, and none is available.
        """
        # The library converts its entire input, so it gets only the referenced fields.
        context = {}
        for name, fields in self.referenced_fields.items():
            value = values[name]
            if fields is not None and type(value) is dict:
                if len(value) > _MAX_KEYS:  # `has_lookalike_key` searches the other keys.
                    return f"was given over {_MAX_KEYS} keys"
                value = {field: value[field] for field in fields if field in value}
            context[name] = _remove_unverified_claims(values[name], value) if name == "claims" else value
        value_count = count_values(context, self._max_values)
        if value_count > self._max_values:
            return f"was given over {self._max_values} values"
        try:
            return call_or_offload(self._evaluate_program, context, value_count)
        except WorkerTimeout:
            return "exceeded the time limit"
        except WorkerUnavailable as error:
            raise build_worker_error(error) from None

    def _evaluate_program(self, context: dict[str, Any], value_count: int) -> str | None:
        require_budget(self._estimate_seconds(value_count))
        try:
            result = self._program.execute(context | self._functions)
        except KeyError as error:
            if error.args[0] in self._keys:
                return f"found no {error.args[0]!r}"
            return FAILURE_REASONS.get(error.args[0], "found a key missing")
        except Exception as error:  # The library raises various built-in types, whose messages may contain a value.
            return f"raised {type(error).__name__}"
        if result is True:
            return None
        return "gave false" if result is False else f"gave a {type(result).__name__}, not true"

    def _estimate_seconds(self, value_count: int) -> float:
        """Each iteration of the innermost loop evaluates every token, any of which may copy all values."""
        iteration_count: int = value_count**self._loop_depth
        # Each `map` can multiply the number of values, and copies its partial result in every iteration.
        copy_count: int = value_count ** (1 + min(self._map_count, _MAX_ESTIMATED_MAPS))
        seconds_per_iteration = self._token_count * (_SECONDS_PER_TOKEN + copy_count * _SECONDS_PER_COPY)
        # The library first converts every value to its own types.
        return value_count * _SECONDS_PER_CONVERSION + iteration_count * seconds_per_iteration

    def has_lookalike_key(self, arguments: dict[str, Any]) -> bool:
        """Detect a key such as `Force` or `user_id`, which an app may accept in place of `force` or `userId`."""
        keys = set(arguments)
        for value in iter_nested_values([*map(arguments.get, self.referenced_fields["args"] or arguments)]):
            if type(value) is dict:
                keys.update(value)
        return any(map(self._lookalike_pattern.fullmatch, map(str.casefold, keys - self._keys)))

    def __reduce__(self) -> tuple[Callable[..., Condition], tuple[str, tuple[str, ...]]]:
        # The compiled program cannot be copied or pickled, so a copy recompiles the source.
        return _load_condition, (self.source, self._variables)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Condition) and other.source == self.source

    def __hash__(self) -> int:
        return hash(self.source)

    def __repr__(self) -> str:
        return repr(self.source)


@functools.lru_cache(maxsize=64)  # A worker process receives the same conditions repeatedly.
def _load_condition(source: str, variables: tuple[str, ...]) -> Condition:
    return Condition(source, variables)


def build_worker_error(error: WorkerUnavailable) -> ServiceUnavailable:
    """Return the error for a request whose evaluation could not be offloaded."""
    message = "The server cannot check this request now. Retry later, or send smaller arguments."
    return ServiceUnavailable(Reason.VALIDATION_UNAVAILABLE, message, retry_after=5, log_fields={"cause": str(error)})


def _compile_lookalike_pattern(keys: Iterable[str]) -> re.Pattern[str]:
    """Match any of `keys`, case-folded, with any separators. Unlike normalizing, this stops early on a long key."""
    normalized_keys = (re.sub(_KEY_SEPARATORS, "", key).casefold() for key in keys)
    alternatives = ("".join(re.escape(character) + _KEY_SEPARATORS for character in key) for key in normalized_keys)
    return re.compile(f"{_KEY_SEPARATORS}(?:{'|'.join(alternatives) or '(?!)'})")


def _remove_unverified_claims(claims: dict[str, Any], selected_claims: dict[str, Any]) -> dict[str, Any]:
    """Return `selected_claims` without those that `claims` marks as unverified. Some issuers send flags as strings."""
    for name, flags in _VERIFICATION_CLAIMS.items():
        if name in selected_claims and any(claims.get(flag, True) not in (True, "true", "True", "1") for flag in flags):
            selected_claims = {key: value for key, value in selected_claims.items() if key != name}
    return selected_claims
