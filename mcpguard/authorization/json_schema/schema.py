"""Validation of a call's arguments, and the `Mcp-Param-*` headers that mirror them, against an `inputSchema`."""

import functools
import json
import math
import re
import sys
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import jsonschema_rs
import msgspec

from ..._utils.offload import require_budget
from ..._utils.regex import MAX_BACKTRACKS
from ...policy.conditions import Condition
from ...wire.errors import INVALID_PARAMS, BadGateway, Reason, RequestError, ToolError
from ...wire.headers import Headers, build_header_mismatch_error, decode_header_value
from ...wire.json_size import iter_nested_values
from ...wire.param_headers import ParamHeader, iter_param_headers
from .applicators import Applicators
from .keywords import KEYWORDS, compile_property_pattern

MAX_SCHEMA_SIZE = 2**20
MAX_STEPS = 10_000_000
"""A step is one subschema applied to one value, or to 32 characters of a string."""

_MAX_NATIVE_NUMBER = 2**63
_SECONDS_PER_STEP = 1e-6
_SECONDS_PER_ERROR = 5e-6
_COMPILE_SECONDS_PER_BYTE = 300e-9
_DECODE_SECONDS_PER_CHARACTER = 100e-9
_CHARACTERS_PER_STEP = 32
_MAX_STEPS_FOR_ERROR_DETAIL = 10_000
_DIALECT = re.compile(r"https?://json-schema\.org/(?:draft-0[467]/|draft/2019-09/|draft/2020-12/)?schema#?")
_INTEGER = re.compile(r"(-?[0-9]{1,20})(?:\.0+)?")
_JSON_TYPE_BY_FIRST_CHARACTER = {"[": "array", "{": "object", "n": "null"}
_SCHEMA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, jsonschema_rs.ReferencingError)


class InvalidArguments(ToolError):
    """The model receives `detail` to correct the call. It may contain argument keys, so it is not logged."""

    def __init__(self, detail: str) -> None:
        message = "The arguments do not fit the tool's schema."
        super().__init__(Reason.INVALID_ARGUMENTS, message, code=INVALID_PARAMS, data={"detail": detail[:500]})


class _CompiledSchema(NamedTuple):
    validator: jsonschema_rs.Validator
    applicators: Applicators
    param_headers: list[ParamHeader]
    seconds_per_step: float


class ToolSchema:
    """An `inputSchema`, which is compiled on first use. Its methods respect the budget of `call_or_offload`.

    Args:
        text: The schema as JSON.
    """

    def __init__(self, text: bytes) -> None:
        self._text = text
        self.size = len(text)

    def __reduce__(self) -> tuple[Callable[[bytes], ToolSchema], tuple[bytes]]:
        return _load_schema, (self._text,)

    def validate_arguments(
        self, arguments: dict[str, Any], conditions: Sequence[Condition], *, validates_all: bool = True
    ) -> None:
        """Validate `arguments`, and ensure that the tool will receive the same values that `conditions` evaluated.

        Unless `validates_all` is set, the arguments that no condition reads are left to the app, which may coerce them.

        Raises:
            InvalidArguments: The arguments are invalid, too expensive to validate, or could bypass a condition.
            BadGateway: The schema is too large or invalid, has a remote, unresolvable or cyclic reference, or uses
                an unsupported dialect.
        """
        applicators = self._compiled.applicators
        step_count = self._estimate_steps(arguments)
        referenced_keys = {
            field for condition in conditions for field in condition.referenced_fields["args"] or arguments
        }
        checked_keys = arguments.keys() if validates_all else referenced_keys
        if detail := self._find_validation_error(arguments, step_count, checked_keys):
            raise InvalidArguments(detail)
        if not conditions:
            return
        # An undeclared key could satisfy a condition while the tool ignores it, or reach the tool as an alias.
        if key := applicators.find_undeclared_key(arguments, [applicators.root], referenced_keys):
            raise InvalidArguments(f"The schema has no property {key}.")
        for field in referenced_keys & arguments.keys():
            # Only the type is compared, because an app coerces the decoded value to fit the rest of the schema.
            json_type = _get_encoded_json_type(arguments[field])
            if json_type and applicators.may_allow_type(field, json_type):
                raise InvalidArguments(f"{field!r} is JSON inside a string. Send the value itself.")

    def validate_param_headers(self, arguments: dict[str, Any], headers: Headers, *, required: bool) -> None:
        """Raise RequestError if an `Mcp-Param-*` header differs from its argument, or is `required` but missing.

        The headers are optional in a legacy request or a notification.
        """
        for param_header in self._compiled.param_headers:
            name, value = param_header.header, param_header.get_value(arguments)
            header = headers.get(name.lower().encode())
            if header is None and value is not None and required:
                raise build_header_mismatch_error(name, "the header is missing")
            if header is not None and not _header_matches_value(decode_header_value(header), value):
                raise build_header_mismatch_error(name, "the header does not match the body")

    @functools.cached_property
    def _compiled(self) -> _CompiledSchema:
        if self.size > MAX_SCHEMA_SIZE:
            raise _build_unusable_schema_error(f"its size must be at most {MAX_SCHEMA_SIZE} bytes, got {self.size}")
        require_budget(self.size * _COMPILE_SECONDS_PER_BYTE)
        try:
            root = msgspec.json.decode(self._text, type=dict[str, Any])
            if "$schema" in root and not _DIALECT.fullmatch(root["$schema"]):
                message = "The tool's schema is in a dialect that is not supported, so the call cannot be checked."
                raise BadGateway(Reason.UNUSABLE_SCHEMA, message, log_fields={"dialect": root["$schema"]})
            return _compile_schema(root)
        except _SCHEMA_ERRORS as error:
            raise _build_unusable_schema_error(repr(error)) from None

    def _find_validation_error(self, arguments: dict[str, Any], step_count: int, checked_keys: Set[str]) -> str | None:
        if step_count > MAX_STEPS:
            return "The arguments are too large, or nested too deeply, to be checked against this schema."
        validator = self._compiled.validator
        try:
            if validator.is_valid(arguments):
                return None
            if unchecked_keys := arguments.keys() - checked_keys:
                validator = self._build_partial_validator(unchecked_keys)
                if validator.is_valid(arguments):
                    return None
            # To report an error in a union, the library collects every error of every branch.
            if step_count <= _MAX_STEPS_FOR_ERROR_DETAIL:
                require_budget(step_count * _SECONDS_PER_ERROR)
                validator.validate(arguments)
        except jsonschema_rs.ValidationError as error:
            return f"At /{'/'.join(map(str, error.instance_path))}: {error.message}"
        except ValueError:
            return "The arguments contain a value that cannot be checked."
        return "The arguments are too large to locate the error."

    def _build_partial_validator(self, unchecked_keys: Set[str]) -> jsonschema_rs.Validator:
        """Return a validator that accepts any value for the root properties `unchecked_keys`, where that is safe."""
        applicators = self._compiled.applicators
        if not applicators.has_independent_properties():
            return self._compiled.validator
        require_budget(self.size * _COMPILE_SECONDS_PER_BYTE)
        properties = applicators.root.get("properties", {})
        relaxed_properties = properties | dict.fromkeys(properties.keys() & unchecked_keys, True)
        return _create_validator(applicators.root | {"properties": relaxed_properties})

    def _estimate_steps(self, arguments: dict[str, Any]) -> int:
        """Return an upper bound on the validation steps. Counting stops once it exceeds `MAX_STEPS`."""
        level: list[Any] = [arguments]
        step_count = depth = 0
        while level and step_count <= MAX_STEPS:
            require_budget(len(level) * _SECONDS_PER_STEP)
            next_level: list[Any] = []
            size = len(level)
            for value in level:
                if type(value) is str:
                    size += len(value) // _CHARACTERS_PER_STEP
                elif type(value) is list:
                    next_level += value
                elif type(value) is dict:
                    next_level += value.values()
                    next_level += value  # Keys are also matched against patterns.
                elif type(value) in (int, float) and not -_MAX_NATIVE_NUMBER < value < _MAX_NATIVE_NUMBER:
                    # The library converts such a number through its decimal digits.
                    size += (value.bit_length() if type(value) is int else sys.float_info.max_exp) // 6
            try:
                step_count += size * self._compiled.applicators.estimate_cost(depth)
            except _SCHEMA_ERRORS as error:
                raise _build_unusable_schema_error(
                    f"a reference is unresolvable or cyclic ({type(error).__name__})"
                ) from None
            level, depth = next_level, depth + 1
        if step_count <= MAX_STEPS:
            require_budget(step_count * self._compiled.seconds_per_step)
        return step_count


@functools.lru_cache(maxsize=8)  # A worker process receives the same schemas repeatedly.
def _load_schema(text: bytes) -> ToolSchema:
    return ToolSchema(text)


def _compile_schema(root: dict[str, Any]) -> _CompiledSchema:
    seconds_per_step = _SECONDS_PER_STEP
    for node in list(iter_nested_values(root)):
        if type(node) is dict and type(subschemas := node.get("patternProperties")) is dict:
            node["patternProperties"] = {}
            for pattern, subschema in subschemas.items():
                regex = compile_property_pattern(pattern)
                require_budget(regex.cost.compilation)
                node["patternProperties"][regex.pattern] = subschema
                match_seconds = math.inf if regex.needs_backtracking else regex.cost.per_character
                seconds_per_step = max(seconds_per_step, match_seconds * _CHARACTERS_PER_STEP)
    validator = _create_validator(root)
    return _CompiledSchema(validator, Applicators(root), list(iter_param_headers(root)), seconds_per_step)


def _create_validator(root: dict[str, Any]) -> jsonschema_rs.Validator:
    # The library's engine is used only for `patternProperties`. It backtracks only if a pattern requires that.
    pattern_options = jsonschema_rs.FancyRegexOptions(MAX_BACKTRACKS, syntax="engine")
    return jsonschema_rs.validator_for(
        root, offline=True, mask="the value", validate_formats=False, keywords=KEYWORDS, pattern_options=pattern_options
    )


def _get_encoded_json_type(value: Any) -> str | None:
    """Return the JSON type that the Python SDK would decode from `value` for a parameter that is not only a string."""
    json_type = _JSON_TYPE_BY_FIRST_CHARACTER.get(value.lstrip()[:1]) if type(value) is str else None
    if json_type is None:
        return None
    require_budget(len(value) * _DECODE_SECONDS_PER_CHARACTER)
    try:
        json.loads(value)
    except RecursionError:
        pass  # The app may have more stack space, and decode it successfully.
    except ValueError:
        return None
    return json_type


def _header_matches_value(text: str | None, value: Any) -> bool:
    if text is None or type(value) is str:
        return text is not None and text == value
    if type(value) is bool:
        return text == str(value).lower()
    number = _INTEGER.fullmatch(text)
    return number is not None and int(number[1]) == value


def _build_unusable_schema_error(cause: str) -> RequestError:
    message = "The tool's schema cannot be used, so the call cannot be checked."
    return BadGateway(Reason.UNUSABLE_SCHEMA, message, log_fields={"problem": cause})
