"""Arguments that a tool's schema mirrors in `Mcp-Param-*` headers ("Streamable HTTP", "Schema Extension")."""

from collections.abc import Iterator
from typing import Any

import msgspec

from .headers import encode_header_value, is_header_name

_KEYWORD = "x-mcp-header"
_PRIMITIVE_TYPES = ("string", "integer", "boolean")
_NON_SCHEMA_KEYWORDS = {"const", "default", "enum", "examples"}


class ParamHeader(msgspec.Struct, frozen=True):
    """The argument at `path`, whose `schema` has `x-mcp-header`."""

    path: tuple[str, ...]
    schema: dict[str, Any]

    @property
    def header(self) -> str:
        return f"Mcp-Param-{self.schema[_KEYWORD]}"

    def get_value(self, arguments: Any) -> Any:
        """Return this argument's value in `arguments`, or None if it is absent."""
        for key in self.path:
            arguments = arguments.get(key) if type(arguments) is dict else None
        return arguments


def iter_param_headers(schema: Any, path: tuple[str, ...] = ()) -> Iterator[ParamHeader]:
    """Yield each mirrored argument that is reachable from `schema` through `properties`."""
    if type(schema) is dict:
        if path and _KEYWORD in schema:
            yield ParamHeader(path, schema)
        if type(properties := schema.get("properties")) is dict:
            for key, member in properties.items():
                yield from iter_param_headers(member, (*path, key))


def build_param_headers(schema: Any, arguments: Any) -> dict[str, str]:
    """Return the `Mcp-Param-*` headers for a call with `arguments` to the tool with this `schema`."""
    headers = {}
    for param_header in iter_param_headers(schema):
        if (value := param_header.get_value(arguments)) is not None:
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            headers[param_header.header] = encode_header_value(text).decode()
    return headers


def find_param_header_error(schema: Any) -> str | None:
    """Return why a client must exclude the tool with this `schema`, or None if the schema is valid."""
    param_headers = list(iter_param_headers(schema))
    if _count_keywords(schema) > len(param_headers):
        return f"an {_KEYWORD} is not reached by `properties` alone"
    if len({param_header.header.lower() for param_header in param_headers}) < len(param_headers):
        return f"two arguments have the same {_KEYWORD}"
    for param_header in param_headers:
        name, declared = param_header.schema[_KEYWORD], param_header.schema.get("type")
        if type(name) is not str or not is_header_name(name):
            return f"the {_KEYWORD} {name!r:.100} is not a valid header name"
        types = [type_name for type_name in declared if type_name != "null"] if type(declared) is list else [declared]
        if any(type_name not in _PRIMITIVE_TYPES for type_name in types):
            return f"the {_KEYWORD} {name!r:.100} is not on a string, an integer or a boolean"
    return None


def _count_keywords(schema: Any) -> int:
    count, pending = 0, [schema]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict:
            count += _KEYWORD in node
            for keyword in node.keys() - _NON_SCHEMA_KEYWORDS:
                # The keys under `properties` are the arguments' names, not keywords.
                has_named_members = keyword == "properties" and type(node[keyword]) is dict
                pending += node[keyword].values() if has_named_members else [node[keyword]]
    return count
