"""Removing the list entries and resource notifications that a principal may not see."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import Any

import msgspec
from cachetools import FIFOCache, TTLCache

from ..._utils.time_slice import TimeSlice
from ...asgi.body_processors import build_unreadable_response_error
from ...asgi.interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from ...authorization import RuleSet
from ...authorization.dispatch import MAX_DISPATCHED_CALLS, DispatcherMatch
from ...authorization.visibility import Visibility
from ...oauth.principal import Principal
from ...wire.constants import RESOURCE_UPDATED, TargetType
from ...wire.messages import JSONRPCMessage, Result
from ...wire.requests import RequestId
from ...wire.sse import is_event_stream
from ...wire.tools import build_tool_variable
from .list_tools import ListEntry, ListToolFilter
from .unmatched_rules import UnmatchedRuleLogger

MAX_CACHE_BYTES = 32 * 2**20
MAX_LIST_CALLS = 10_000
LIST_CALL_TTL = 3600

_ENTRY_OVERHEAD = 500
_UNICODE_ESCAPE = b"\\u00"  # JSON can encode any letter of a trigger pattern this way.
_PRIVATE = msgspec.Raw(b'"private"')
_TEMPLATES = "resourceTemplates"
_SKILL, _SKILLS = "skill", "skills"
_LIST_MEMBERS: dict[str, tuple[TargetType, str]] = {
    "tools": ("tools", "name"),
    "prompts": ("prompts", "name"),
    "resources": ("resources", "uri"),
    _TEMPLATES: ("resources", "uriTemplate"),
    _SKILLS: ("resources", "uri"),
}
"""For each result member that holds a list: the type of its entries, and the key that names an entry."""

_decode_entries = msgspec.json.Decoder(list[msgspec.Raw] | None).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode
# This is process-wide, because a legacy stream outlives the middleware that a reload replaces.
_list_tools_by_call = TTLCache[int, Sequence[DispatcherMatch]](MAX_LIST_CALLS, LIST_CALL_TTL)


class FilterMode(IntEnum):
    """What a response may contain that must be filtered. Resource notifications are filtered in every mode."""

    NOTIFICATIONS = auto()
    """Nothing else."""
    LIST = auto()
    """The result of a list request, a skill request or a call to a list tool."""
    RESTRICTED_READ = auto()
    """A resource that not everyone may read. It is marked `private`, so that no downstream cache shares it."""
    STREAM = auto()
    """The result of another request, which may be a list."""


_TRIGGER_PATTERNS = {
    FilterMode.NOTIFICATIONS: (b"updated", _UNICODE_ESCAPE),
    FilterMode.STREAM: (b'"tools"', b'"prompts"', b"resource", b'"content"', _UNICODE_ESCAPE),
}


class ResultFilter:
    """Filter results for a principal. The output for a cacheable result is memoized, because it recurs."""

    def __init__(self, rule_set: RuleSet, unmatched_rule_logger: UnmatchedRuleLogger) -> None:
        self.rule_set = rule_set
        self._unmatched_rule_logger = unmatched_rule_logger
        self._list_members = {
            member for member, (target_type, _) in _LIST_MEMBERS.items() if target_type in rule_set.filtered_types
        }
        self._filtered_members = self._list_members | ({_SKILL} if _SKILLS in self._list_members else set())
        self._cache = FIFOCache[Any, tuple[bytes, int]](MAX_CACHE_BYTES, getsizeof=lambda entry: entry[1])

    async def filter_result(
        self, result: Result, principal: Principal | None, *, make_private: bool, is_cached: bool
    ) -> Result:
        """Return `result` without the list entries that `principal` may not see.

        The result is marked `private` if it holds a filterable list, or if `make_private` is set.
        """
        if not (is_cached or result.ttl_ms):
            return await self._apply_rules(result, principal, make_private)
        claims = principal.claims_json if principal and self.rule_set.reads_claims else b""
        # A resource is the same for everyone who may read it, so one entry serves them all.
        key = result.text if make_private else (result.text, principal and principal.scopes, claims)
        try:
            text = self._cache[key][0]
        except KeyError:
            filtered = await self._apply_rules(result, principal, make_private)
            text = filtered.text
            size = len(result.text) + len(text) + _ENTRY_OVERHEAD + (3 * len(principal.claims_json) if principal else 0)
            is_key_too_broad = make_private and self._filtered_members & filtered.get_members().keys()
            if size <= MAX_CACHE_BYTES and not is_key_too_broad:
                self._cache[key] = text, size
        return Result.from_bytes(text, result.ttl_ms)

    async def _apply_rules(self, result: Result, principal: Principal | None, make_private: bool) -> Result:
        # Lists are recognized by their members, because a legacy stream carries them without their request.
        members: dict[str, Any] = result.get_members()
        filtered_members = members.keys() & self._filtered_members
        if not filtered_members and not (make_private and members.get("cacheScope", _PRIVATE) != _PRIVATE):
            return result
        is_logging = "tools" in filtered_members and self._unmatched_rule_logger.is_active
        entry_filter = _EntryFilter(self.rule_set, principal, self._unmatched_rule_logger if is_logging else None)
        for member in filtered_members:
            if member == _SKILL:
                members[member] = await entry_filter.filter_manifest(members[member])
            else:
                members[member] = await entry_filter.filter_entries(member, members[member])
        if is_logging and bytes(members.get("nextCursor", b"null")) == b"null":
            self._unmatched_rule_logger.log_unmatched_patterns()
        if "cacheScope" in members or result.ttl_ms is not None:  # A legacy result has neither field.
            members["cacheScope"] = _PRIVATE
        return Result.from_members(members, result.ttl_ms)


class _EntryFilter:
    """Filter the entries of one result for `principal`, yielding to the event loop in between."""

    def __init__(
        self, rule_set: RuleSet, principal: Principal | None, unmatched_rule_logger: UnmatchedRuleLogger | None = None
    ) -> None:
        self._unmatched_rule_logger = unmatched_rule_logger
        self._visibility = Visibility(rule_set, principal)
        self._rule_set = rule_set
        self._principal = principal
        self._time_slice = TimeSlice()

    async def filter_entries(self, member: str, array: msgspec.Raw) -> list[Any]:
        """Return the visible entries of `array`, which is the value of the result member `member`."""
        try:
            entries = _decode_entries(array) or ()
        except ValueError:
            raise build_unreadable_response_error(f"`{member}` is not an array") from None
        target_type, name_key = _LIST_MEMBERS[member]
        visible_entries = []
        for entry in entries:
            try:
                entry_members = _decode_members(entry)
                name = _decode_string(entry_members[name_key])
                annotations = entry_members.get("annotations") if self._rule_set.reads_tool else None
                annotations = annotations and msgspec.json.decode(annotations)
            except ValueError, KeyError, RecursionError:
                continue
            if self._unmatched_rule_logger and member == "tools":
                self._unmatched_rule_logger.add_tool(name)
            if await self._is_listed(target_type, ListEntry(name, member == _TEMPLATES, annotations)):
                visible_entries.append(await self.filter_manifest(entry) if member == _SKILLS else entry)
        return visible_entries

    async def filter_manifest(self, skill: msgspec.Raw) -> Any:
        """Return `skill` with only the visible files in its manifest."""
        try:
            members = _decode_members(skill)
        except ValueError:
            return skill
        if not bytes(members.get("resources", b"")).startswith(b"["):  # A generated skill has the string "dynamic".
            return skill
        return members | {"resources": await self.filter_entries("resources", members["resources"])}

    async def is_listed_by_tool(self, list_tool: DispatcherMatch, entry: ListEntry) -> bool:
        """Return whether `entry` in a result of `list_tool` is visible."""
        target_type = list_tool.dispatcher.lists or "tools"
        names = list_tool.get_public_names(target_type, entry.name)
        return all([await self._is_listed(target_type, entry._replace(name=name)) for name in names])

    async def _is_listed(self, target_type: TargetType, entry: ListEntry) -> bool:
        await self._time_slice.yield_if_expired()
        if entry.is_template:
            return await self._rule_set.evaluate(
                self._visibility.is_template_listed, entry.name, principal=self._principal
            )
        tool_json = None
        if target_type == "tools" and self._rule_set.reads_tool:
            tool_json = msgspec.json.encode(build_tool_variable(entry.name, entry.annotations))
        return await self._rule_set.evaluate(
            self._visibility.is_listed, target_type, entry.name, tool_json, principal=self._principal
        )


def register_list_call(
    principal: Principal | None, request_id: RequestId | None, list_tools: Sequence[DispatcherMatch]
) -> None:
    """Record a legacy call to `list_tools`, because its result may arrive on another of the principal's streams."""
    key = _compute_call_key(principal, request_id)
    other_tools = [tool for tool in _list_tools_by_call.get(key, ()) if tool not in list_tools]
    _list_tools_by_call[key] = [*list_tools, *other_tools[:MAX_DISPATCHED_CALLS]]


def _compute_call_key(principal: Principal | None, request_id: RequestId | None) -> int:
    return hash((principal and principal.identity, str(request_id)))


class ResponseFilter(ResponseInterceptor):
    """Apply `result_filter` to one response for `principal`, and drop notifications about unreadable resources."""

    def __init__(
        self,
        mode: FilterMode,
        result_filter: ResultFilter,
        principal: Principal | None,
        list_tools: Sequence[DispatcherMatch] = (),
    ) -> None:
        self.trigger_patterns = _TRIGGER_PATTERNS.get(mode, ResponseInterceptor.trigger_patterns)
        self.mode = mode
        self._result_filter = result_filter
        self._principal = principal
        self._list_tools = list_tools
        self._is_cached = False

    def on_response_start(self, start: ResponseStart) -> Inspection:
        self._is_cached = start.is_cached
        if self.mode is FilterMode.NOTIFICATIONS:
            return Inspection.INSPECT if start.body_format is BodyFormat.SSE else Inspection.SKIP
        must_filter = _may_hide_list(start) if self.mode is FilterMode.STREAM else start.status == 200
        return Inspection.INSPECT_OR_BLOCK if must_filter else Inspection.INSPECT

    async def prepare_streaming(self, prefix: bytes) -> bool:
        return self.mode is FilterMode.NOTIFICATIONS

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage | None:
        if message.method == RESOURCE_UPDATED:
            uri = (message.params or {}).get("uri")
            is_readable = isinstance(uri, str) and await self._result_filter.rule_set.may_read(uri, self._principal)
            return message if is_readable else None
        if message.result is None or self.mode is FilterMode.NOTIFICATIONS:
            return message
        make_private = self.mode is FilterMode.RESTRICTED_READ
        result = await self._result_filter.filter_result(
            message.result, self._principal, make_private=make_private, is_cached=self._is_cached
        )
        for list_tool in self._get_list_tools(message.id):
            entry_filter = _EntryFilter(self._result_filter.rule_set, self._principal)
            result = await ListToolFilter(list_tool, entry_filter.is_listed_by_tool).filter_result(result)
        return message if result is message.result else JSONRPCMessage(message.id, result)

    def _get_list_tools(self, request_id: RequestId | None) -> Sequence[DispatcherMatch]:
        if self.mode is not FilterMode.STREAM or not _list_tools_by_call:
            return self._list_tools
        return _list_tools_by_call.get(_compute_call_key(self._principal, request_id)) or self._list_tools


def _may_hide_list(start: ResponseStart) -> bool:
    """Return True for a stream or compressed JSON. An unreadable error page or download holds no list."""
    content_type = start.get_header(b"content-type").lower()
    is_compressed_json = content_type.startswith(b"application/json") and start.body_format is not BodyFormat.JSON
    return is_event_stream(content_type) or is_compressed_json
