"""Argument parsing and result output for `mcpguard call`."""

import json
import re
import sys
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any

import click
import httpx2
import msgspec

from ...client import CachingTransport, OAuth
from ...client.http_client import CONNECT_TIMEOUT
from ...client.persistent_cache import get_default_cache_url
from ...wire.constants import NAME_PARAMS
from ..client_options import add_auth_options, allow_login_option, is_interactive, run_coroutine
from ..mcp_client import JSONObject, MCPClient, MCPClientError
from ..terminal import escape_text
from .connection import ServerConnection, convert_value
from .elicitation import collect_input_response

MAX_INPUT_ROUNDS = 10
"""Maximum number of `input_required` results for one call."""

_METHODS_WITH_ARGUMENTS = ("tools/call", "prompts/get")
_HEADER_PATTERN = re.compile(r"([A-Za-z0-9!#$%&'*+.^_`|~-]+):([\t\x20-\x7e]*)")
_RESERVED_HEADERS = ("accept", "content-length", "content-type", "transfer-encoding")


def _parse_headers(context: click.Context, parameter: click.Parameter, lines: tuple[str, ...]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in lines:
        match = _HEADER_PATTERN.fullmatch(line)
        if match is None:  # The message omits the line, which may contain a credential.
            raise click.BadParameter("each header must have the form 'Name: value', in printable ASCII.")
        name, value = match[1].lower(), match[2].strip()
        if name in _RESERVED_HEADERS or name.startswith("mcp-"):
            raise click.BadParameter(f"the header {name!r} is set by the protocol.")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


@click.command()
@add_auth_options
@click.argument("method")
@click.argument("arguments", nargs=-1, metavar="[NAME] [KEY=TEXT | KEY:=JSON]...")
@allow_login_option
@click.option(
    "-H",
    "--header",
    "headers",
    multiple=True,
    callback=_parse_headers,
    metavar="'NAME: VALUE'",
    help="A header to send to the server. Authorization replaces the stored login. Repeatable.",
)
@click.option(
    "--ask/--no-ask",
    "allow_prompts",
    default=is_interactive,
    help="Prompt for input that the server requests. Default: on a terminal.",
)
@click.option("--refresh", is_flag=True, help="Fetch a new result even if the cached one is fresh.")
@click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=300, help="Read timeout in seconds.")
def call(
    auth: OAuth,
    method: str,
    arguments: tuple[str, ...],
    headers: dict[str, str],
    allow_prompts: bool,
    refresh: bool,
    no_cache: bool,
    timeout: float,
) -> None:
    """Send one request to the MCP server at URL, and print its result as JSON.

    \b
      mcpguard call URL tools/list
      mcpguard call URL tools/call search query=invoices limit:=5
      mcpguard call URL search query=invoices      (a name without a slash is a tool)
      mcpguard call URL resources/read file:///notes.txt

    The exit status is 1 if the request fails or the tool reports an error.
    """
    if "/" not in method and method != "ping":
        method, arguments = "tools/call", (method, *arguments)
    params = _parse_params(method, arguments)
    elicitation_handler = partial(collect_input_response, allow_prompts=True) if allow_prompts else None

    async def call_server() -> JSONObject:
        cache = None if no_cache else CachingTransport(store=get_default_cache_url())
        timeouts = httpx2.Timeout(timeout, connect=CONNECT_TIMEOUT)
        client_auth = None if "authorization" in headers else auth
        async with httpx2.AsyncClient(
            auth=client_auth, headers=headers, transport=cache, timeout=timeouts
        ) as http_client:
            client = MCPClient(http_client, auth.config.server, elicitation_handler=elicitation_handler)
            with cache.refreshing() if cache and refresh else nullcontext():
                async with aclosing(ServerConnection(client)) as connection:
                    await connection.negotiate_era()
                    return await _fetch_complete_result(connection, method, params, allow_prompts)

    try:
        result = run_coroutine(call_server())
    except MCPClientError as error:
        raise click.ClickException(escape_text(str(error))) from None
    click.echo(_format_result(result))
    sys.exit(1 if result.get("isError") else 0)


def _parse_params(method: str, arguments: tuple[str, ...]) -> JSONObject:
    params: JSONObject = {}
    if name_key := NAME_PARAMS.get(method):
        if not arguments:
            raise click.UsageError(f"{method} must be followed by a {name_key}.")
        params[name_key], arguments = arguments[0], arguments[1:]
    values = dict(map(_parse_key_value, arguments))
    if not isinstance(values.get("_meta", {}), dict):
        raise click.UsageError("_meta must be a JSON object.")
    return params | ({"arguments": values} if method in _METHODS_WITH_ARGUMENTS else values)


def _parse_key_value(argument: str) -> tuple[str, Any]:
    key, separator, text = argument.partition("=")
    if not separator or key in ("", ":"):
        raise click.UsageError(f"{argument!r} is neither KEY=TEXT nor KEY:=JSON.")
    if not key.endswith(":"):
        return key, text
    key = key.removesuffix(":")
    try:
        return key, msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"The value of {key!r} is not JSON: {error}") from None


async def _fetch_complete_result(
    connection: ServerConnection, method: str, params: JSONObject, allow_prompts: bool
) -> JSONObject:
    """Return all pages of a list. For any other method, repeat the request until the server needs no more input."""
    if method.endswith("/list") and "cursor" not in params:
        return await connection.fetch_all_pages(method, params)
    retry_params: JSONObject = {}
    for _ in range(MAX_INPUT_ROUNDS):
        result = await connection.fetch_result(method, params | retry_params)
        if result.get("resultType") != "input_required":
            return result
        retry_params = {"requestState": result["requestState"]} if "requestState" in result else {}
        if input_requests := convert_value(result.get("inputRequests", {}), dict[str, JSONObject]):
            retry_params["inputResponses"] = {
                key: collect_input_response(request, allow_prompts) for key, request in input_requests.items()
            }
    raise MCPClientError(f"The server still requires input after {MAX_INPUT_ROUNDS} rounds")


def _format_result(result: JSONObject) -> str:
    """Return `result` as indented JSON. If any character is not printable, escape all non-ASCII characters."""
    text = json.dumps(result, indent=2, ensure_ascii=False)
    return text if text.replace("\n", "").isprintable() else json.dumps(result, indent=2)
