"""Looking up the definition of a tool that the app lists for the principal of the current request."""

import time
from contextlib import aclosing
from typing import Any

import msgspec
from cachetools import TTLCache
from starlette.types import ASGIApp, Scope

from ...asgi.context import RequestContext
from ...asgi.subrequest import is_call_header
from ...cache import HeaderSelector
from ...cache.keys import compute_digest
from ...policy import CacheSettings
from ...wire.constants import RELATED_TASK_KEY, SESSION_HEADER, TRACKING_KEYS
from ...wire.errors import INVALID_PARAMS, BadGateway, ContentTooLarge, InBandError, Reason, RequestError, ToolError
from ...wire.json_size import count_values
from ...wire.pagination import TooManyPages, iter_pages
from ...wire.requests import LARGE_REQUEST_SIZE, JSONRPCRequest
from ...wire.tools import ListedTool, get_component_version
from .subrequest import fetch_result
from .tool_search import build_search_params, find_definition, is_search_tool_for

TOOL_TTL = 10
"""Seconds for which a cached definition is used."""
MAX_CACHE_BYTES = 16 * 2**20
MAX_PAGES = 100
MAX_META_VALUES = 2000
"""The maximum size of the `_meta` that is part of a cache key and is sent with `tools/list`.

Every 100 characters count as one more value.
"""

_HEADER_SELECTOR = HeaderSelector(CacheSettings())
_ENTRY_OVERHEAD = 1000
_CALL_SPECIFIC_META_KEYS = TRACKING_KEYS | {RELATED_TASK_KEY}


class _ToolName(msgspec.Struct):
    name: Any = None


class _ToolsPage(msgspec.Struct, rename="camel"):
    tools: list[msgspec.Raw]
    next_cursor: str | None = None


_decode_name = msgspec.json.Decoder(_ToolName).decode


class ToolCatalog:
    """Fetch tool definitions from `app` by `tools/list`, and cache them for each principal. It needs no extra."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._tools = TTLCache[bytes, tuple[ListedTool, int]](MAX_CACHE_BYTES, TOOL_TTL, time.time, _get_size)

    def get_cached_tool(self, scope: Scope, context: RequestContext, request: JSONRPCRequest) -> ListedTool | None:
        """Return the cached definition of the tool that `request` calls, or None."""
        try:
            return self._tools[_compute_cache_key(scope, context, _get_list_meta(request), request.name)][0]
        except KeyError:
            return None

    async def get_tool(
        self, scope: Scope, context: RequestContext, request: JSONRPCRequest, *, refresh: bool = False
    ) -> ListedTool:
        """Return the definition of the tool that `request` calls. With `refresh`, the cache is not read.

        Raises:
            RequestError: The list is unavailable, or it does not include the tool in the requested version.
        """
        if not refresh and (tool := self.get_cached_tool(scope, context, request)):
            return tool
        meta = _get_list_meta(request)
        cache_key = _compute_cache_key(scope, context, meta, request.name)
        self._tools.pop(cache_key, None)
        tool, size = await self._fetch_tool(scope, context, meta, request.name)
        _validate_version(request, tool)
        if size + _ENTRY_OVERHEAD <= MAX_CACHE_BYTES:
            self._tools[cache_key] = tool, size
        return tool

    async def _fetch_tool(
        self, scope: Scope, context: RequestContext, meta: dict[str, Any], tool_name: str | None
    ) -> tuple[ListedTool, int]:
        """Return the tool and the size of its JSON text."""

        async def fetch_page(params: dict[str, Any]) -> _ToolsPage:
            result = await fetch_result(self._app, scope, context, "tools/list", params)
            return msgspec.json.decode(b"{%b}" % result.text, type=_ToolsPage)

        search_tools: list[msgspec.Raw] = []
        pages = iter_pages(fetch_page, {"_meta": meta} if meta else {}, lambda page: page.next_cursor, MAX_PAGES)
        try:
            async with aclosing(pages):
                async for page in pages:
                    for entry in page.tools:
                        if (listed_name := _decode_name(entry).name) == tool_name:
                            # The copy keeps the cached tool from referencing the entire page.
                            return msgspec.json.decode(bytes(entry), type=ListedTool), len(entry)
                        if is_search_tool_for(listed_name, tool_name or ""):
                            search_tools.append(entry)
        except ValueError, RecursionError:
            raise _build_list_error("it is malformed") from None
        except TooManyPages:
            raise _build_list_error(f"it has over {MAX_PAGES} pages") from None
        return await self._search_for_tool(scope, context, meta, tool_name or "", search_tools)

    async def _search_for_tool(
        self,
        scope: Scope,
        context: RequestContext,
        meta: dict[str, Any],
        tool_name: str,
        search_tools: list[msgspec.Raw],
    ) -> tuple[ListedTool, int]:
        """Like `_fetch_tool`, for a tool that only one of `search_tools` returns."""
        for search_tool in search_tools:
            if params := build_search_params(search_tool, tool_name):
                params |= {"_meta": meta} if meta else {}
                result = await fetch_result(self._app, scope, context, "tools/call", params)
                if definition := find_definition(result, params["name"], tool_name):
                    return msgspec.json.decode(definition, type=ListedTool), len(definition)
        raise InBandError(Reason.UNKNOWN_TOOL, "Unknown tool: the server does not list it.", code=INVALID_PARAMS)


def _validate_version(request: JSONRPCRequest, tool: ListedTool) -> None:
    """FastMCP lists only the highest version of a tool, but runs whichever version `_meta` selects."""
    requested_version, listed_version = get_component_version(request.meta), get_component_version(tool.meta)
    if requested_version not in (None, "", listed_version):
        message = "Only the listed version of this tool can be called, because no other can be validated."
        detail = "Remove `_meta.fastmcp.version`."
        log_fields = {"expected": listed_version, "received": requested_version}
        raise ToolError(
            Reason.INVALID_ARGUMENTS, message, code=INVALID_PARAMS, data={"detail": detail}, log_fields=log_fields
        )


def _get_list_meta(request: JSONRPCRequest) -> dict[str, Any]:
    meta = {key: value for key, value in request.meta.items() if key not in _CALL_SPECIFIC_META_KEYS}
    if len(request.body) > LARGE_REQUEST_SIZE and count_values(meta, MAX_META_VALUES, 100) > MAX_META_VALUES:
        message = "The tool's definition cannot be looked up, because `_meta` is too large."
        raise ContentTooLarge(Reason.BODY_TOO_LARGE, message)
    return meta


def _compute_cache_key(scope: Scope, context: RequestContext, meta: dict[str, Any], tool_name: str | None) -> bytes:
    """Return a digest of everything that the app's `tools/list` result may depend on."""
    headers = context.get_headers(scope)
    relevant_headers = [header for header in _HEADER_SELECTOR.select_headers(headers) if not is_call_header(header[0])]
    address = "" if context.principal else str((scope.get("client") or "?")[0])
    target = scope["path"], scope.get("query_string"), headers.get(SESSION_HEADER)
    return compute_digest(relevant_headers, address, target, meta, tool_name)


def _get_size(entry: tuple[ListedTool, int]) -> int:
    return entry[1] + _ENTRY_OVERHEAD


def _build_list_error(cause: str) -> RequestError:
    message = "The server's tool list cannot be read, so the call cannot be validated."
    return BadGateway(Reason.SUBREQUEST_FAILED, message, log_fields={"cause": cause})
