"""The `[[dispatchers]]` entries: tools that invoke or list other tools, prompts or resources."""

from collections.abc import Sequence
from typing import Literal

from .base import ConfigSection, PolicyError
from .field_types import Text
from .selectors import NamePattern

DispatchedType = Literal["tools", "prompts", "resources"]

_CALL_KEYS = ("name_argument", "arguments_argument", "batch_argument")


class Dispatcher(ConfigSection):
    """Describes how the tool `tool` reaches other targets. Without `calls` or `lists`, it is an ordinary tool."""

    tool: NamePattern
    calls: DispatchedType | None = None
    """The type of the targets that the tool invokes."""
    lists: DispatchedType | None = None
    """The type of the entries in the tool's result."""
    name_argument: Text | None = None
    """The argument that names the target. It defaults to `uri` for resources, and otherwise to `name`."""
    arguments_argument: Text = "arguments"
    """The argument that holds the target's arguments: an object, or an array with one object for each call."""
    batch_argument: Text | None = None
    """An array argument with one object for each call. The other two arguments are then members of those objects."""
    namespace: Text | None = None
    """The namespace under which the tool's server is mounted, with `/` between nested ones."""

    def validate_fields(self) -> None:
        if "*" in self.tool:
            raise PolicyError(f"{self.tool!r} has a wildcard; use one table for each tool", "tool")
        if self.calls and self.lists:
            raise PolicyError("a dispatcher has either `calls` or `lists`", "lists")
        for key in self.get_explicit_fields().keys() & _CALL_KEYS:
            if not self.calls:
                raise PolicyError('this has no effect without calls = "tools", "prompts" or "resources"', key)


def validate_dispatchers(dispatchers: Sequence[Dispatcher]) -> None:
    """Raise PolicyError if two of `dispatchers` describe the same tool."""
    number_by_tool: dict[str, int] = {}
    for number, dispatcher in enumerate(dispatchers, 1):
        if (first_number := number_by_tool.setdefault(dispatcher.tool, number)) != number:
            raise PolicyError(f"dispatchers #{first_number} already describes this tool", f"dispatchers #{number}")
