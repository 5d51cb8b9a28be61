"""The `bind` key: the types of app-issued identifiers that are bound to the principal that received them."""

from collections.abc import Sequence
from typing import Annotated, Any

from .base import format_suggestion
from .field_types import parse_text

BINDABLE_TYPES = frozenset({"sessions", "tasks", "request_state"})
ALWAYS_BOUND_TYPES = frozenset({"sessions"})


def _parse_bound_type(value: Any) -> str:
    bound_type = parse_text(value)
    if bound_type not in BINDABLE_TYPES:
        raise ValueError(f"{bound_type!r} cannot be bound. {format_suggestion(bound_type, BINDABLE_TYPES)}")
    return bound_type


BoundType = Annotated[str, _parse_bound_type]


def get_bound_types(configured_types: Sequence[str] | None) -> frozenset[str]:
    """Return the identifier types to bind: all of them, unless `configured_types` selects some."""
    return BINDABLE_TYPES if configured_types is None else ALWAYS_BOUND_TYPES.union(configured_types)
