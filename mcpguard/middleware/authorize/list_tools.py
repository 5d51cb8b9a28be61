"""Filtering of the results of tools that list or search for other tools, prompts or resources."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from ..._utils.time_slice import TimeSlice
from ...authorization.dispatch import DispatcherMatch
from ...wire.messages import Result, replace_lone_surrogates

_MAX_DEPTH = 8
_TEMPLATE_KEYS = ("uri_template", "uriTemplate")
# FastMCP's Markdown has a heading, a description that may contain other headings, and then the parameters.
_MARKDOWN_ENTRY = re.compile(r"### ([^\n]*+).*?(?:\n\*\*Parameters\*\*\n.*?(?:\n\n(?=### )|\z)|\z)", re.DOTALL)
# Python's `json` writes these numbers, for example as a parameter's default. A string matches so that it is skipped.
_NON_FINITE_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')
_decode_with_raw_floats = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class ListEntry(NamedTuple):
    """What the rules need to know about an entry of a list."""

    name: str
    is_template: bool = False
    annotations: Any = None


type EntryPredicate = Callable[[DispatcherMatch, ListEntry], Awaitable[bool]]


class ListToolFilter:
    """Remove the entries that fail `is_listed` from a result of the tool `list_tool`.

    An entry is an object in an array, or a section of FastMCP's Markdown. Arrays are found at any nesting level up to
    `_MAX_DEPTH`, including inside strings that contain JSON, because results repeat their data in several encodings.
    """

    def __init__(self, list_tool: DispatcherMatch, is_listed: EntryPredicate) -> None:
        self._list_tool = list_tool
        self._is_listed = is_listed
        self._time_slice = TimeSlice()

    async def filter_result(self, result: Result) -> Result:
        members = result.get_members()
        filtered_members = {}
        for key in members.keys() & {"content", "structuredContent"}:
            value = _decode_with_raw_floats(members[key])
            if (filtered := await self._filter_value(value, _MAX_DEPTH)) != value:
                filtered_members[key] = filtered
        return Result.from_members(members | filtered_members, result.ttl_ms) if filtered_members else result

    async def _filter_value(self, value: Any, remaining_depth: int) -> Any:
        if remaining_depth == 0:
            return value
        await self._time_slice.yield_if_expired()
        if type(value) is str:
            return await self._filter_text(value, remaining_depth)
        if type(value) is dict:
            return {key: await self._filter_value(item, remaining_depth - 1) for key, item in value.items()}
        if type(value) is not list:
            return value
        items = []
        for item in value:
            if (entry := self._parse_entry(item)) is None:
                items.append(await self._filter_value(item, remaining_depth - 1))
            elif await self._is_listed(self._list_tool, entry):
                items.append(item)
        return items

    async def _filter_text(self, text: str, remaining_depth: int) -> str:
        if text.startswith("### ") and self._list_tool.dispatcher.lists == "tools":
            entries = _MARKDOWN_ENTRY.finditer(text)
            return "".join(
                [entry[0] for entry in entries if await self._is_listed(self._list_tool, ListEntry(entry[1]))]
            )
        if not text.lstrip().startswith(("[", "{")):
            return text
        try:
            value = _decode_lenient_json(text)
        except ValueError, RecursionError:
            return text
        filtered = await self._filter_value(value, remaining_depth - 1)
        return text if filtered == value else msgspec.json.encode(filtered).decode()

    def _parse_entry(self, item: Any) -> ListEntry | None:
        if type(item) is dict:
            for key in ("uri", *_TEMPLATE_KEYS) if self._list_tool.dispatcher.lists == "resources" else ("name",):
                if type(item.get(key)) is str:
                    return ListEntry(item[key], key in _TEMPLATE_KEYS, item.get("annotations"))
        return None


def _decode_lenient_json(text: str) -> Any:
    """Decode `text`, in which a non-finite number becomes null and a lone surrogate U+FFFD. Raise ValueError."""
    with contextlib.suppress(ValueError):
        return _decode_with_raw_floats(text)
    strict_text = _NON_FINITE_NUMBER.sub(lambda match: "null" if match[1] else match[0], text)
    return _decode_with_raw_floats(replace_lone_surrogates(strict_text.encode()))
