"""Reading the tools, prompts and resources of a running server, for `init` and `check`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import click
import httpx2
import msgspec

from ..wire.errors import METHOD_NOT_FOUND
from ..wire.tools import build_tool_variable
from .call.connection import ServerConnection, convert_value
from .mcp_client import JSONObject, MCPClient, MCPClientError
from .serve.command import UPSTREAM_TOKEN_ENV_VAR, read_server_environment, read_upstream_credential
lazy from ..middleware import Protocol
lazy from ..proxy import StdioProxy

INVENTORY_TIMEOUT = 120
"""Maximum time, in seconds, for the server to start and to send all of its lists."""


@dataclass(frozen=True)
class ServerTarget:
    """The server at the URL `upstream`, or the stdio server that `command` starts with `environment` added."""

    upstream: str | None
    command: tuple[str, ...]
    environment: dict[str, str] = field(repr=False)
    headers: dict[str, str] = field(repr=False)

    def get_serve_arguments(self) -> list[str]:
        """Return the arguments that select this server in `mcpguard serve`."""
        if self.upstream:
            return ["--upstream", self.upstream]
        return [*(f"--stdio-env={name}" for name in self.environment), "--", *self.command]


class CommandWithServer(click.Command):
    """A command with options that select a server. It receives them as `server`, a `ServerTarget` or None."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += [
            click.Option(
                ["--upstream"],
                metavar="URL",
                help=f"The MCP endpoint of the server, without a guard. {UPSTREAM_TOKEN_ENV_VAR} is the bearer token.",
            ),
            click.Option(
                ["--stdio-env"],
                metavar="NAME",
                multiple=True,
                callback=read_server_environment,
                help="Pass this environment variable to COMMAND.",
            ),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separator_index = args.index("--") if "--" in args else len(args)
        remaining_args = super().parse_args(ctx, args[:separator_index])
        upstream, command = ctx.params.pop("upstream"), tuple(args[separator_index + 1 :])
        headers = read_upstream_credential() if upstream else {}
        server = ServerTarget(upstream, command, ctx.params.pop("stdio_env"), headers)
        if server.upstream and server.command:
            raise click.UsageError("Pass --upstream or a command after --, not both.", ctx)
        if server.environment and not server.command:
            raise click.UsageError("--stdio-env requires a command after --.", ctx)
        ctx.params["server"] = server if server.upstream or server.command else None
        return remaining_args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


class ServerInventory(msgspec.Struct, frozen=True):
    """What a server lists. Every string comes from the server, and is untrusted."""

    tools: dict[str, JSONObject]
    """The condition variable `tool`, by name."""
    prompts: list[str]
    resources: list[str]
    templates: list[str]


async def fetch_inventory(server: ServerTarget) -> ServerInventory:
    """Return the lists of `server`.

    Raises:
        MCPClientError: The server cannot be reached or started, or it does not send its lists.
    """
    try:
        async with (
            _open_client(server) as client,
            contextlib.aclosing(ServerConnection(client)) as connection,
            asyncio.timeout(INVENTORY_TIMEOUT),
        ):
            await connection.negotiate_era()
            tools = await _fetch_entries(connection, "tools/list", "tools", "name")
            return ServerInventory(
                {name: build_tool_variable(name, tool.get("annotations")) for name, tool in tools.items()},
                list(await _fetch_entries(connection, "prompts/list", "prompts", "name")),
                list(await _fetch_entries(connection, "resources/list", "resources", "uri")),
                list(await _fetch_entries(connection, "resources/templates/list", "resourceTemplates", "uriTemplate")),
            )
    except MCPClientError as error:
        if error.status != 401 or not server.upstream:
            raise
        if server.headers:
            message = f"The server rejected the token in {UPSTREAM_TOKEN_ENV_VAR} (HTTP 401)"
        else:
            message = f"The server requires a credential (HTTP 401). Set {UPSTREAM_TOKEN_ENV_VAR} to a bearer token"
        raise MCPClientError(message, error.status) from None
    except TimeoutError:
        raise MCPClientError(f"The server did not send its lists within {INVENTORY_TIMEOUT} seconds") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        raise MCPClientError(f"The server cannot be reached: {str(error) or type(error).__name__}") from None


@contextlib.asynccontextmanager
async def _open_client(server: ServerTarget) -> AsyncIterator[MCPClient]:
    async with contextlib.AsyncExitStack() as stack:
        transport = None
        if server.command:
            proxy = StdioProxy(server.command, env=server.environment)
            stack.push_async_callback(proxy.aclose)
            transport = httpx2.ASGITransport(Protocol(proxy))
        http_client = await stack.enter_async_context(
            httpx2.AsyncClient(transport=transport, headers=server.headers, timeout=INVENTORY_TIMEOUT)
        )
        yield MCPClient(http_client, server.upstream or "http://localhost/mcp")


async def _fetch_entries(connection: ServerConnection, method: str, member: str, name_key: str) -> dict[str, Any]:
    """Return the entries of a list by name. The list is empty if the server does not implement `method`."""
    try:
        result = await connection.fetch_all_pages(method, {})
    except MCPClientError as error:
        if error.code == METHOD_NOT_FOUND:
            return {}
        raise
    return {
        convert_value(entry.get(name_key), str): entry for entry in convert_value(result.get(member), list[JSONObject])
    }
