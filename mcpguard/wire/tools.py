"""An entry of a `tools/list` result."""

from typing import Any

import msgspec

_DEFAULT_HINTS = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True}


class ListedTool(msgspec.Struct, rename="camel"):
    """The members of a tool's definition that authorization depends on."""

    name: Any = None
    input_schema: msgspec.Raw = msgspec.Raw(b"null")
    annotations: Any = None
    meta: Any = msgspec.field(default=None, name="_meta")

    def to_variable(self) -> dict[str, Any]:
        """Return the value of the condition variable `tool`."""
        return build_tool_variable(self.name, self.annotations)


def build_tool_variable(name: Any, annotations: Any) -> dict[str, Any]:
    """Return the condition variable `tool`. A hint that is absent or not a boolean has the specification's default."""
    annotations = dict(annotations) if type(annotations) is dict else {}
    # `destructiveHint` is defined only for a tool that is not read-only.
    defaults = _DEFAULT_HINTS | {"destructiveHint": annotations.get("readOnlyHint") is not True}
    annotations |= {hint: default for hint, default in defaults.items() if type(annotations.get(hint)) is not bool}
    return {"name": name, "annotations": annotations}


def get_component_version(meta: Any) -> Any:
    """Return `fastmcp.version` from the `_meta` of a request or of a listed tool, or None."""
    namespace = meta.get("fastmcp") if type(meta) is dict else None
    return namespace.get("version") if type(namespace) is dict else None
