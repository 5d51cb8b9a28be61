"""Formatting of a server's inventory as a policy file. Server text appears only in TOML strings, or escaped."""

import itertools
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...authorization.dispatch import DispatcherSet
from ...authorization.variants import VARIABLE_PLACEHOLDER, convert_template_to_uri
from ...policy import PolicyError
from ...policy.broker import DEVELOPMENT
from ...policy.selectors import Selector
from ...wire.constants import TargetType
from ..inventory import ServerInventory

MAX_LISTED_RESOURCES = 20
"""The number of URIs with one scheme above which a pattern for their common directory replaces them."""
MAX_OMITTED_NAMES = 20

_LINE_LENGTH = 100
_QUERY_EXPRESSION = re.compile(r"\{[?&]")


def format_policy(inventory: ServerInventory, resource: str, issuer_settings: Mapping[str, Any]) -> str:
    """Return the TOML text of a policy that allows only what is in `inventory`.

    Raises:
        ValueError: `inventory` has no entry that a rule can name.
    """
    omitted_names: list[str] = []
    rule_tables = list(_iter_rule_tables(inventory, omitted_names))
    if not rule_tables:
        raise ValueError("The server lists no tool, prompt or resource that a rule can name.")
    tables = [
        _format_table(
            "Whatever the rules below do not name is hidden and denied, even if the server adds it later.",
            None,
            resource=resource,
            unmatched="deny",
        ),
        _format_issuer(issuer_settings),
        *rule_tables,
    ]
    if any(map(DispatcherSet(()).may_hide_tools, inventory.tools)):
        tables.append(_format_comment("The server has a search tool. Add rules for the tools that it does not list."))
    if omitted_names:
        lines = [f"#   {name!a:.{_LINE_LENGTH}}" for name in omitted_names[:MAX_OMITTED_NAMES]]
        tables.append("\n".join([f"# Denied, because no pattern matches only them ({len(omitted_names)}):", *lines]))
    tables.append(_format_cache_hints(inventory))
    return "\n\n".join(tables) + "\n"


def _format_issuer(issuer_settings: Mapping[str, Any]) -> str:
    if issuer_settings:
        comment = "Every user of this issuer passes the rules below. To restrict a rule, add `scopes` or `when`."
        return _format_table(comment, "[[issuers]]", **issuer_settings)
    comment = "Anyone on this machine can log in under any name. Replace this table before you deploy."
    return _format_table(comment, "[broker]", upstream=DEVELOPMENT)


def _iter_rule_tables(inventory: ServerInventory, omitted_names: list[str]) -> Iterator[str]:
    """Yield the `[[rules]]` tables, and append each name that they cannot express to `omitted_names`."""

    def select_patterns(target_type: TargetType, patterns_by_name: Mapping[str, str]) -> list[str]:
        # A `*` from the server would act as a wildcard.
        valid_patterns = {
            name: pattern
            for name, pattern in patterns_by_name.items()
            if "*" not in name and _is_valid_pattern(target_type, pattern)
        }
        omitted_names.extend(name for name in patterns_by_name if name not in valid_patterns)
        return sorted(set(valid_patterns.values()))

    read_only_tools, additive_tools, destructive_tools = list[str](), list[str](), list[str]()
    for name in select_patterns("tools", {name: name for name in inventory.tools}):
        hints = inventory.tools[name]["annotations"]
        if hints["destructiveHint"]:
            destructive_tools.append(name)
        else:
            (read_only_tools if hints["readOnlyHint"] else additive_tools).append(name)
    if read_only_tools:
        yield _format_table("Tools that the server marks as read-only.", "[[rules]]", tools=read_only_tools)
    if additive_tools:
        yield _format_table("Tools that write, but are marked as not destructive.", "[[rules]]", tools=additive_tools)
    if destructive_tools:
        comment = (
            "Tools that are destructive or have no annotations. "
            "The user confirms each call, which requires a client that supports elicitation."
        )
        yield _format_table(
            comment, "[[rules]]", tools=destructive_tools, confirm="Allow this call? It may change or delete data."
        )
    if prompts := select_patterns("prompts", {name: name for name in inventory.prompts}):
        yield _format_table("Prompts.", "[[rules]]", prompts=prompts)
    resources = _merge_uris(select_patterns("resources", {uri: uri for uri in inventory.resources}))
    resources += select_patterns("resources", {item: _convert_template(item) for item in inventory.templates})
    resources += [pattern.removesuffix("?*") for pattern in resources if pattern.endswith("?*")]
    if resources:
        comment = "Resources. `*` matches any text, including `/`."
        yield _format_table(comment, "[[rules]]", resources=sorted(set(resources)))


def _is_valid_pattern(target_type: TargetType, pattern: str) -> bool:
    try:
        Selector(**{target_type: [pattern]})
    except PolicyError:
        return False
    return True


def _convert_template(template: str) -> str:
    pattern = re.sub(f"{VARIABLE_PLACEHOLDER}+", "*", convert_template_to_uri(template))
    return f"{pattern}?*" if _QUERY_EXPRESSION.search(template) and not pattern.endswith("*") else pattern


def _merge_uris(uris: Iterable[str]) -> list[str]:
    uris_by_scheme: dict[str, list[str]] = {}
    for uri in uris:
        uris_by_scheme.setdefault(uri.partition(":")[0], []).append(uri)
    patterns = []
    for scheme, scheme_uris in uris_by_scheme.items():
        if len(scheme_uris) > MAX_LISTED_RESOURCES:
            directories = (uri.split("/")[:-1] for uri in scheme_uris)
            columns = itertools.takewhile(lambda segments: len(set(segments)) == 1, zip(*directories, strict=False))
            patterns.append(("".join(f"{segments[0]}/" for segments in columns) or f"{scheme}:") + "*")
        else:
            patterns += scheme_uris
    return patterns


def _format_cache_hints(inventory: ServerInventory) -> str:
    entries_by_method = {
        "tools/list": inventory.tools,
        "prompts/list": inventory.prompts,
        "resources/list": inventory.resources,
        "resources/templates/list": inventory.templates,
    }
    lines = [f'"{method}" = {{ ttl = "60s" }}' for method, entries in entries_by_method.items() if entries]
    return "\n".join(["# How long to cache each list if the server gives no hint.", "[cache.hints]", *lines])


def _format_table(comment: str, header: str | None, **settings: str | Sequence[str]) -> str:
    lines = [_format_comment(comment), *([header] if header else [])]
    for key, value in settings.items():
        if isinstance(value, str):
            lines.append(f"{key} = {_format_string(value)}")
            continue
        items = list(map(_format_string, value))
        line = f"{key} = [{', '.join(items)}]"
        lines += [line] if len(line) <= _LINE_LENGTH else [f"{key} = [", *(f"    {item}," for item in items), "]"]
    return "\n".join(lines)


def _format_comment(comment: str) -> str:
    return textwrap.fill(comment, _LINE_LENGTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def _format_string(text: str) -> str:
    """Return the printable `text` as a TOML basic string, which has the same escapes as a JSON string."""
    return json.dumps(text.replace("${", "$${"), ensure_ascii=False)
