"""Reading a server's lists, and the client's duties for tools with `x-mcp-header` arguments."""

from collections.abc import Awaitable, Callable
from operator import methodcaller
from typing import Any, Protocol

import click

from ..wire.errors import HEADER_MISMATCH
from ..wire.pagination import TooManyPages, iter_pages
from ..wire.param_headers import build_param_headers, find_param_header_error
from .mcp_client import HeaderMap, JSONObject, MCPClientError
from .terminal import escape_text

type FetchPage = Callable[[JSONObject], Awaitable[JSONObject]]

MAX_PAGES = 1000


async def fetch_complete_list(fetch_page: FetchPage, params: JSONObject) -> JSONObject:
    """Return one result in which the lists of all pages are concatenated. Raise `MCPClientError` after `MAX_PAGES`."""
    merged: JSONObject = {}
    try:
        async for page in iter_pages(fetch_page, params, methodcaller("pop", "nextCursor", None), MAX_PAGES):
            for key, value in page.items():
                if isinstance(value, list) and isinstance(merged.get(key), list):
                    merged[key] += value
                else:
                    merged[key] = value
    except TooManyPages as error:
        raise MCPClientError(f"The server's list has {error}") from None
    return merged


def filter_valid_tools(tools: list[Any]) -> list[Any]:
    """Omit each tool with an invalid `x-mcp-header`, as the specification requires, and report it on stderr."""
    valid_tools = []
    for tool in tools:
        if type(tool) is dict and (reason := find_param_header_error(tool.get("inputSchema"))):
            click.echo(f"Omitted the tool {tool.get('name')!a:.200}: {escape_text(reason)}.", err=True)
        else:
            valid_tools.append(tool)
    return valid_tools


class _Response(Protocol):
    @property
    def error_code(self) -> object: ...


class ToolCaller:
    """Add the `Mcp-Param-*` headers to tool calls. A tool's schema is fetched only after the server rejects a call."""

    def __init__(self) -> None:
        self._schemas: dict[str, object] = {}

    async def call_tool[R: _Response](
        self, params: JSONObject, send_call: Callable[[HeaderMap], Awaitable[R]], fetch_tools_page: FetchPage
    ) -> R:
        """Return the response of `send_call`, which sends the `tools/call` request with `params` and given headers."""
        name, arguments = str(params.get("name")), params.get("arguments")
        response = await send_call(build_param_headers(self._schemas.get(name), arguments))
        if response.error_code != HEADER_MISMATCH:
            return response
        # The server did not run the tool. Only the schema says which arguments need a header.
        tools = (await fetch_complete_list(fetch_tools_page, {})).get("tools")
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("name") == name:
                self._schemas[name] = tool.get("inputSchema")
                break
        return await send_call(build_param_headers(self._schemas.get(name), arguments))
