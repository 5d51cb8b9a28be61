"""Static analysis of JSON Schema applicators: the declared keys, the allowed types and the cost of validation."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...wire.json_size import iter_nested_values

SchemaNode = dict[str, Any]

_IN_PLACE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_DEPENDENT_KEYWORDS = ("dependentSchemas", "dependencies")
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_ADDITIONAL_PROPERTY_KEYWORDS = ("additionalProperties", "unevaluatedProperties")
_EXCLUSIVE_CHILD_KEYWORDS = (
    "prefixItems",
    "items",
    "additionalItems",
    "unevaluatedItems",
    *_ADDITIONAL_PROPERTY_KEYWORDS,
)
_CUMULATIVE_CHILD_KEYWORDS = ("contains", "propertyNames")
_ENTRIES_PER_STEP = 16
_CONTAINER_TYPES = (dict, list)
_JSON_TYPES = {list: "array", dict: "object", type(None): "null"}


class _MemberSchemas(NamedTuple):
    """The combined subschemas for the items or properties of one value."""

    items: list[SchemaNode]
    properties: dict[str, list[SchemaNode]]
    other_properties: list[SchemaNode]
    is_closed: bool


class Applicators:
    """Analyzes the schema `root`.

    Methods raise LookupError or ValueError for an unresolvable reference, and RecursionError for a reference cycle.
    """

    def __init__(self, root: SchemaNode) -> None:
        self.root = root
        self._is_draft_7_or_older = "/draft-0" in root.get("$schema", "")
        """Up to draft 7, the siblings of `$ref` and the keyword `unevaluatedProperties` are ignored."""
        self._costs: dict[tuple[int, int], int] = {}
        self._member_schemas: dict[tuple[int, ...], _MemberSchemas] = {}
        self._targets: dict[str, Any] = {"": root}
        for node in _filter_nodes(iter_nested_values(root)):
            for keyword, prefix in ("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#"):
                if type(node.get(keyword)) is str:
                    self._targets.setdefault(prefix + node[keyword], node)

    def estimate_cost(self, depth: int) -> int:
        """Return an upper bound on the subschemas applied to one value at `depth`. Unions can double it per level."""
        return self._estimate_node_cost(self.root, depth)

    def has_independent_properties(self) -> bool:
        """Return whether replacing the subschema of one root property cannot affect how another is validated."""
        references = (
            node[keyword]
            for node in _filter_nodes(iter_nested_values(self.root))
            for keyword in _REFERENCE_KEYWORDS
            if type(node.get(keyword)) is str
        )
        has_in_place_subschema = any(True for _ in self._iter_in_place_subschemas(self.root))
        return not has_in_place_subschema and all(
            reference.startswith(("#/$defs/", "#/definitions/")) for reference in references
        )

    def find_undeclared_key(
        self, value: Any, nodes: list[SchemaNode], nested_keys: Container[str] | None = None
    ) -> str | None:
        """Return the repr of a key at any depth of the container `value` that `nodes` do not declare, or None.

        If `nested_keys` is given, only those members of `value` are searched recursively.
        """
        schemas = self._get_member_schemas(nodes)
        if type(value) is list:
            for item in value if schemas.items else ():
                if type(item) in _CONTAINER_TYPES and (undeclared := self.find_undeclared_key(item, schemas.items)):
                    return undeclared
            return None
        for key, member in value.items():
            if schemas.is_closed and key not in schemas.properties:
                return repr(key)
            if type(member) in _CONTAINER_TYPES and (nested_keys is None or key in nested_keys):
                member_nodes = schemas.properties.get(key) or schemas.other_properties
                if member_nodes and (undeclared := self.find_undeclared_key(member, member_nodes)):
                    return undeclared
        return None

    def may_allow_type(self, key: str, json_type: str) -> bool:
        """Return False only if the root property `key` can never have `json_type` (array, object or null)."""
        allows_type = functools.partial(_allows_type, json_type)

        def allows_member(node: SchemaNode) -> bool:
            return any(self._may_satisfy(member, allows_type) for member in self._get_property_candidates(node, key))

        return self._may_satisfy(self.root, allows_member)

    def _may_satisfy(self, node: SchemaNode | bool, predicate: Callable[[SchemaNode], bool]) -> bool:
        """Return whether `predicate` holds for every mandatory subschema, and for one branch of each union."""
        if isinstance(node, bool):
            return node
        if self._is_draft_7_or_older and "$ref" in node:
            return self._may_satisfy(self._resolve_reference(node["$ref"]), predicate)
        references = [self._resolve_reference(node[keyword]) for keyword in _REFERENCE_KEYWORDS if keyword in node]
        choices = (node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node)
        return (
            predicate(node)
            and all(self._may_satisfy(subschema, predicate) for subschema in (*references, *node.get("allOf", ())))
            and all(any(self._may_satisfy(option, predicate) for option in options) for options in choices)
        )

    def _get_property_candidates(self, node: SchemaNode, key: str) -> list[SchemaNode | bool]:
        """Return subschemas such that `node` applies at least one of them to the property `key`."""
        if key in node.get("properties", ()):
            return [node["properties"][key]]
        unevaluated = node.get("unevaluatedProperties", True)
        if self._is_draft_7_or_older or list(self._iter_in_place_subschemas(node)):
            unevaluated = True  # The keyword is unsupported, or an in-place subschema may evaluate the key instead.
        other: Any = node.get("additionalProperties", unevaluated)
        return [*node.get("patternProperties", {}).values(), other]

    def _get_member_schemas(self, nodes: list[SchemaNode]) -> _MemberSchemas:
        if (key := tuple(map(id, nodes))) not in self._member_schemas:
            subschemas = self._expand_in_place_subschemas(nodes)
            declared = [subschema["properties"] for subschema in subschemas if "properties" in subschema]
            properties: dict[str, list[SchemaNode]] = {}
            for name, member in itertools.chain.from_iterable(entry.items() for entry in declared):
                properties.setdefault(name, []).extend(_filter_nodes([member]))
            is_open = any(
                "patternProperties" in subschema or subschema.get(other, False) is not False
                for subschema in subschemas
                for other in _ADDITIONAL_PROPERTY_KEYWORDS
            )
            items, others = (
                _get_subschemas(subschemas, "items", "prefixItems"),
                _get_subschemas(subschemas, *_ADDITIONAL_PROPERTY_KEYWORDS),
            )
            self._member_schemas[key] = _MemberSchemas(
                items, properties, others, is_closed=bool(declared) and not is_open
            )
        return self._member_schemas[key]

    def _expand_in_place_subschemas(self, nodes: Iterable[SchemaNode]) -> list[SchemaNode]:
        found: dict[int, SchemaNode] = {}
        unvisited = list(nodes)
        while unvisited:
            node = unvisited.pop()
            if id(node) not in found:
                found[id(node)] = node
                unvisited += self._iter_in_place_subschemas(node)
        return list(found.values())

    def _estimate_node_cost(self, node: SchemaNode, depth: int) -> int:
        if (id(node), depth) not in self._costs:
            own_cost = _estimate_assertion_cost(node)
            if depth:
                members = _filter_nodes(node.get("properties", {}).values()) + _get_subschemas(
                    [node], *_EXCLUSIVE_CHILD_KEYWORDS
                )
                cumulative = _filter_nodes(node.get("patternProperties", {}).values()) + _get_subschemas(
                    [node], *_CUMULATIVE_CHILD_KEYWORDS
                )
                own_cost = max((self._estimate_node_cost(member, depth - 1) for member in members), default=0)
                own_cost += sum(self._estimate_node_cost(other, depth - 1) for other in cumulative)
                own_cost += len(node.get("patternProperties", ())) if depth == 1 else 0  # Matching a key.
            pass_count = 2 if "unevaluatedProperties" in node or "unevaluatedItems" in node else 1
            self._costs[id(node), depth] = pass_count * (
                own_cost
                + sum(self._estimate_node_cost(subschema, depth) for subschema in self._iter_in_place_subschemas(node))
            )
        return self._costs[id(node), depth]

    def _iter_in_place_subschemas(self, node: SchemaNode) -> Iterator[SchemaNode]:
        """Yield the subschemas that apply to the same value as `node`."""
        yield from _get_subschemas([node], *_IN_PLACE_KEYWORDS)
        for keyword in _DEPENDENT_KEYWORDS:
            yield from _filter_nodes(node.get(keyword, {}).values())
        yield from _filter_nodes(
            self._resolve_reference(node[keyword]) for keyword in _REFERENCE_KEYWORDS if keyword in node
        )

    def _resolve_reference(self, reference: str) -> Any:
        base, _, fragment = unquote(reference).partition("#")
        if fragment and not fragment.startswith("/"):
            return self._targets[f"#{fragment}"]
        target = self._targets[base]
        for segment in fragment.split("/")[1:]:
            target = target[int(segment) if type(target) is list else segment.replace("~1", "/").replace("~0", "~")]
        return target


def _estimate_assertion_cost(node: SchemaNode) -> int:
    """Return the steps that the keywords of `node` take for one value, excluding its subschemas."""
    entry_count = sum(len(node.get(keyword, ())) for keyword in ("required", "properties"))
    for keyword in ("enum", "const", "dependentRequired"):
        entry_count += sum(1 for _ in iter_nested_values(node.get(keyword)))
    return 1 + entry_count // _ENTRIES_PER_STEP


def _allows_type(json_type: str, node: SchemaNode) -> bool:
    declared_type = node.get("type", json_type)
    constants = [node["const"]] if "const" in node else node.get("enum")
    is_among_constants = constants is None or any(_JSON_TYPES.get(type(value)) == json_type for value in constants)
    return is_among_constants and json_type in (declared_type if type(declared_type) is list else [declared_type])


def _filter_nodes(values: Iterable[Any]) -> list[SchemaNode]:
    return [value for value in values if type(value) is dict]


def _get_subschemas(nodes: Iterable[SchemaNode], *keywords: str) -> list[SchemaNode]:
    """Return the subschemas under `keywords`, each of which holds one subschema or a list of them."""
    keyword_values = [node[keyword] for node in nodes for keyword in keywords if keyword in node]
    return _filter_nodes(entry for value in keyword_values for entry in (value if type(value) is list else [value]))
