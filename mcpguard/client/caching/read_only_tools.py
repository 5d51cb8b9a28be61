"""Recognizing the tool calls that leave cached results valid."""

import importlib.util
from typing import Any

import msgspec
from cachetools import LRUCache
lazy import jsonschema_rs

from ...cache import CacheLookup, Partition
from ...wire.messages import JSONRPCMessage, Result
from ...wire.requests import JSONRPCRequest

_MAX_CACHE_BYTES = 16 * 2**20


class _Annotations(msgspec.Struct, rename="camel"):
    read_only_hint: bool | None = None


class _ListedTool(msgspec.Struct, rename="camel"):
    name: str
    annotations: _Annotations | None = None
    output_schema: msgspec.Raw = msgspec.Raw(b"null")


class ReadOnlyTools:
    """Keep the first page of the last tool list for each set of credentials, to look up a called tool in it."""

    def __init__(self) -> None:
        self._lists = LRUCache[tuple[str, bytes | None], bytes](_MAX_CACHE_BYTES, lambda text: len(text) + 500)
        self._newest_item: object = None

    def record_result(self, lookup: CacheLookup, result: Result) -> None:
        is_first_page = lookup.request.method == "tools/list" and "cursor" not in lookup.request.params
        if is_first_page and len(result.text) < _MAX_CACHE_BYTES // 2:
            item = (lookup.server, lookup.partition.private), result.text
            if item != self._newest_item:  # Repeated hits need no update of `_lists`, which is slow.
                self._lists[item[0]] = item[1]
                self._newest_item = item

    def is_read_only_call(
        self, server: str, partition: Partition, request: JSONRPCRequest | None, response: JSONRPCMessage | None
    ) -> bool:
        """Return True if the called tool has `readOnlyHint`, and `response` agrees with its listed `outputSchema`.

        A result that does not match shows that the list is from an earlier version of the server.
        """
        text = self._lists.get((server, partition.private))
        if text is None or request is None or request.method != "tools/call" or not (response and response.result):
            return False
        try:
            tools = msgspec.json.decode(Result.from_bytes(text).get_members()["tools"], type=list[_ListedTool])
            tool = next(tool for tool in tools if tool.name == request.name)
            is_read_only = tool.annotations is not None and tool.annotations.read_only_hint is True
            return is_read_only and _matches_schema(response.result, msgspec.json.decode(tool.output_schema))
        except KeyError, StopIteration, ValueError, RecursionError:
            return False


def _matches_schema(result: Result, schema: Any) -> bool:
    if schema is None:
        return True
    if importlib.util.find_spec("jsonschema_rs") is None:  # Without the `schemas` extra, assume the worst.
        return False
    content = msgspec.json.decode(result.get_members()["structuredContent"])
    try:
        options = jsonschema_rs.RegexOptions()  # This engine runs in linear time.
        return jsonschema_rs.validator_for(schema, offline=True, pattern_options=options).is_valid(content)
    except jsonschema_rs.ReferencingError:
        return False
