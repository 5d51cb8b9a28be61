"""The `[[limits]]` entries: rate limits."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

lazy import limits

from .base import PolicyError, require_extra
from .field_types import parse_text
from .selectors import TARGET_TYPES, Selector

LimitScope = Literal["subject", "client", "all"]


def parse_rate(rate: str) -> limits.RateLimitItem:
    """Parse one rate, such as `60/minute`. Raise ValueError if `rate` is malformed, zero, or a list of rates."""
    require_extra("limits", "limits")
    try:
        # The library would treat a window of 0 seconds as 1 second.
        item, *other_items = limits.parse_many("" if re.search(r"(?i)(/|per)\s*0", rate) else rate)
    except ValueError:
        hint = "Use integers and a unit: second, minute, hour, day, month or year"
        raise ValueError(f"{rate!r} is not a rate, such as '60/minute' or '5/10 seconds'. {hint}") from None
    if other_items:
        raise ValueError(f"{rate!r} has several rates; use a separate [[limits]] table for each")
    if not item.amount:
        raise ValueError(f"{rate!r} would allow nothing; use a rule with deny = true instead")
    return item


def _validate_rate(value: Any) -> str:
    rate = parse_text(value)
    parse_rate(rate)
    return rate


class Limit(Selector):
    """A rate limit shared by all of the selected targets. Without a selector, it applies to every request."""

    rate: Annotated[str, _validate_rate]
    per: LimitScope = "subject"

    @cached_property
    def rate_item(self) -> limits.RateLimitItem:
        return parse_rate(self.rate)

    @cached_property
    def identity(self) -> str:
        """The input to this limit's stored counter keys. It is stable across reloads and reordering."""
        patterns = (sorted(self.get_patterns(target_type)) for target_type in TARGET_TYPES)
        return repr((*patterns, str(self.rate_item), self.per, self.enforce))


def validate_limits(rate_limits: Sequence[Limit]) -> None:
    """Raise PolicyError if two of `rate_limits` are equivalent."""
    number_by_identity: dict[str, int] = {}
    for number, limit in enumerate(rate_limits, 1):
        if (first_number := number_by_identity.setdefault(limit.identity, number)) != number:
            raise PolicyError(f"this duplicates limits #{first_number}", f"limits #{number}")
