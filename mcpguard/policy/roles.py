"""The `[[roles]]` entries. Roles grant access and add up, whereas rules restrict it and all apply."""

from collections.abc import Sequence
from typing import Annotated

from .base import PolicyError
from .conditions import Condition
from .field_types import Text
from .rules import ConditionalSelector, Unmatched


class Role(ConditionalSelector):
    """A `[[roles]]` entry: the targets that are granted to each authenticated principal who satisfies `when`."""

    name: Text
    when: Annotated[Condition, Condition.create_parser("claims", "tool")] | None = None

    def validate_fields(self) -> None:
        super().validate_fields()
        if not self.get_selected_types():
            raise PolicyError("a role requires at least one of tools, prompts, resources or methods")
        if not self.enforce:
            raise PolicyError("a role only grants, so it has no dry run", "enforce")
        if self.reads_tool and self.get_selected_types() != ["tools"]:
            raise PolicyError("only tools have `tool`; use a separate role for other targets", "when")


def validate_roles(roles: Sequence[Role], unmatched: Unmatched | None) -> None:
    """Raise PolicyError if `roles` would have no effect."""
    if roles and unmatched != "deny":
        message = 'roles grant what is otherwise denied, so they require unmatched = "deny", above the first table'
        raise PolicyError(message, "roles")
