"""Growth checks: each times one operation at a base size and at ten times that size."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class GrowthCheck:
    """`await create_operation(context, size)` returns the async function to time. `unit` is what `size` counts."""

    create_operation: Callable
    base_size: int
    unit: str


GROWTH_CHECKS: dict[str, GrowthCheck] = {}


def register_check(check_id, base_size, unit, **keywords):
    """Return a decorator that registers a check. `keywords` are passed to the decorated function."""

    def register(create_operation):
        GROWTH_CHECKS[check_id] = GrowthCheck(partial(create_operation, **keywords), base_size, unit)
        return create_operation

    return register
