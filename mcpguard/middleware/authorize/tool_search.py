"""Finding the definition of a tool that FastMCP's search transform omits from `tools/list`."""

import re
from typing import Any

import msgspec

from ...wire.messages import Result

_SEARCH_TOOL_NAME = "search_tools"


class _Schema(msgspec.Struct):
    properties: dict[str, msgspec.Raw] = {}


class _SearchTool(msgspec.Struct, rename="camel"):
    name: str
    input_schema: _Schema


class _Matches(msgspec.Struct):
    result: list[dict[str, msgspec.Raw]]


def is_search_tool_for(listed_name: Any, tool_name: str) -> bool:
    """Return whether `listed_name` is the search tool of the namespace that contains `tool_name`."""
    if type(listed_name) is not str or not f"_{listed_name}".endswith(f"_{_SEARCH_TOOL_NAME}"):
        return False
    return tool_name.startswith(listed_name.removesuffix(_SEARCH_TOOL_NAME))


def build_search_params(search_tool_json: msgspec.Raw, tool_name: str) -> dict[str, Any] | None:
    """Return the `tools/call` parameters that search for `tool_name`, or None if the tool is not FastMCP's."""
    try:
        search_tool = msgspec.json.decode(search_tool_json, type=_SearchTool)
    except ValueError:
        return None
    local_name = tool_name.removeprefix(search_tool.name.removesuffix(_SEARCH_TOOL_NAME))
    # The regular expression is matched against the name, followed by the description and the parameters.
    for parameter, value in ("pattern", f"^{re.escape(local_name)}( |$)"), ("query", local_name):
        if list(search_tool.input_schema.properties) == [parameter]:
            return {"name": search_tool.name, "arguments": {parameter: value}}
    return None


def find_definition(result: Result, search_tool_name: str, tool_name: str) -> bytes | None:
    """Return the JSON definition of `tool_name` in a `result` of the search tool, or None."""
    prefix = search_tool_name.removesuffix(_SEARCH_TOOL_NAME)
    try:
        for entry in msgspec.json.decode(result.get_members()["structuredContent"], type=_Matches).result:
            if prefix + msgspec.json.decode(entry["name"], type=str) == tool_name:
                return msgspec.json.encode(entry | {"name": tool_name})
    except ValueError, KeyError, RecursionError:
        pass
    return None
