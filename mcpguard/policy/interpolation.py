"""Substitution of `${NAME}` and `${NAME:-default}` in the strings of a parsed policy file.

It runs after the TOML is parsed, so a value cannot add keys or tables. Values are not substituted again.
"""

import os
import re
from collections.abc import Mapping
from typing import Any, get_args, get_origin

from .base import ConfigSection, is_section_type, locate_errors
from .conditions import Condition

_REFERENCE = re.compile(r"\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^{}]*))?\}")
_SUBSTITUTION = re.compile(rf"(?P<escape>\$\$\{{)|{_REFERENCE.pattern}|\$\{{")


def interpolate_table(table: Mapping[str, Any], section_type: type[ConfigSection]) -> dict[str, Any]:
    """Return `table`, the settings of a `section_type`, with environment variables substituted in its values.

    Raises:
        PolicyError: A reference is malformed or inside a condition, or its variable is unset and it has no default.
    """
    field_types = section_type.get_field_types()
    return {key: _interpolate_value(value, field_types.get(key), key) for key, value in table.items()}


def _interpolate_value(value: Any, field_type: Any, location: str) -> Any:
    if isinstance(value, list):
        return [_interpolate_value(item, field_type, f"{location} #{number}") for number, item in enumerate(value, 1)]
    with locate_errors(location):
        if isinstance(value, dict):
            if section_type := next(filter(is_section_type, _get_nested_types(field_type)), None):
                if get_origin(field_type) is not Mapping:
                    return interpolate_table(value, section_type)
                field_type = section_type
            return {key: _interpolate_value(item, field_type, repr(key)) for key, item in value.items()}
        if not isinstance(value, str) or "${" not in value:
            return value
        if Condition not in _get_nested_types(field_type):
            return _SUBSTITUTION.sub(_get_replacement, value)
        if reference := _REFERENCE.search(value):
            raise ValueError(f"{reference[0]} is not substituted in a condition, because a value could alter its logic")
        return value


def _get_nested_types(field_type: Any) -> list[Any]:
    return [field_type, *(nested for argument in get_args(field_type) for nested in _get_nested_types(argument))]


def _get_replacement(match: re.Match[str]) -> str:
    if match["escape"]:
        return "${"
    if (name := match["name"]) is None:
        raise ValueError("`${` must begin ${NAME} or ${NAME:-default}; for the literal text, write `$${`")
    if value := os.environ.get(name):
        return value
    if match["default"] is None:
        raise ValueError(f"the environment variable {name} is not set, or is empty")
    return match["default"]
