"""Selectors: the patterns with which a rule, a role or a rate limit selects its targets."""

import difflib
import re
from typing import Annotated, Any, get_args

from ..wire.constants import KNOWN_METHODS, TargetType
from ..wire.errors import RequestError
from .base import ConfigSection, PolicyError, format_suggestion
from .field_types import parse_text
from .normalization import decode_uri
from .patterns import match_pattern

TARGET_TYPES: tuple[TargetType, ...] = get_args(TargetType)

_UNSUPPORTED_NAME_SYNTAX = re.compile(r"[?\[\]{}|^$,\\]|^!|(?:^|[_-])\.[*+]")
_UNSUPPORTED_URI_SYNTAX = re.compile(r"[{}|^]|^!|\$$|(?<!//)\[")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:(?:\\|/(?!/))")
_SECOND_URI = re.compile(r"[\s,;][A-Za-z0-9+.-]+://")


def _parse_name_pattern(value: Any) -> str:
    pattern = parse_text(value)
    if syntax := _UNSUPPORTED_NAME_SYNTAX.search(pattern):
        raise ValueError(
            f"{pattern!r} would match {syntax[0]!r} literally. Use one name per string, and `*` as wildcard"
        )
    return pattern


def _parse_uri_pattern(value: Any) -> str:
    pattern = parse_text(value)
    if syntax := _UNSUPPORTED_URI_SYNTAX.search(pattern):
        raise ValueError(f"{pattern!r} would match {syntax[0]!r} literally. `*` is the only wildcard")
    if not re.match(r"[A-Za-z0-9+.-]*[:*]", pattern) or _WINDOWS_PATH.match(pattern):
        raise ValueError(f"{pattern!r} would match no URI: it has no scheme, such as file://")
    if _SECOND_URI.search(pattern):
        raise ValueError(f"{pattern!r} would be treated as one URI. Use one string per URI")
    if re.search("[?#]", pattern.removesuffix("?*")):
        raise ValueError(f"{pattern!r} depends on a query or fragment, which a client can vary; end it with `?*`")
    try:
        decode_uri(pattern)
    except RequestError:
        raise ValueError(f"{pattern!r} would match nothing: write it without `..` and double escapes") from None
    return pattern


def _parse_method_pattern(value: Any) -> str:
    pattern = _parse_name_pattern(value)
    if not any(match_pattern(pattern, method) for method in KNOWN_METHODS):
        families = {method.partition("/")[0] + "/*" for method in KNOWN_METHODS if "/" in method}
        if closest := difflib.get_close_matches(pattern.lower(), KNOWN_METHODS | families, n=1, cutoff=0.83):
            raise ValueError(f"{pattern!r} is not an MCP method. {format_suggestion(pattern, closest)}")
    return pattern


NamePattern = Annotated[str, _parse_name_pattern]


class Selector(ConfigSection):
    """The keys that rules, roles and rate limits have in common."""

    tools: tuple[NamePattern, ...] = ()
    prompts: tuple[NamePattern, ...] = ()
    resources: tuple[Annotated[str, _parse_uri_pattern], ...] = ()
    methods: tuple[Annotated[str, _parse_method_pattern], ...] = ()
    enforce: bool = True
    """False selects a dry run, which only logs the requests that would be rejected."""

    def validate_fields(self) -> None:
        for target_type in TARGET_TYPES:
            if target_type in self.get_explicit_fields() and not self.get_patterns(target_type):
                raise PolicyError('an empty list matches nothing; for everything, write ["*"]', target_type)
        if self.methods and self.get_selected_types() != ["methods"]:
            raise PolicyError("this does not narrow tools, prompts or resources; use a separate table", "methods")

    @property
    def is_granting(self) -> bool:
        """Whether selecting a target grants it, which matters with `unmatched = "deny"`."""
        return self.enforce

    def get_patterns(self, target_type: TargetType) -> tuple[str, ...]:
        patterns: tuple[str, ...] = getattr(self, target_type)
        return patterns

    def get_selected_types(self) -> list[TargetType]:
        return [target_type for target_type in TARGET_TYPES if self.get_patterns(target_type)]
