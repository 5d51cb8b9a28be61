"""The options of `mcpguard init`, and the creation of the policy file."""

import asyncio
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from ...policy import Policy, PolicyError
from ...policy.broker import DEVELOPMENT
from ...policy.presets import PRESETS
from ..inventory import CommandWithServer, ServerTarget, fetch_inventory
from ..mcp_client import MCPClientError
from ..serve.command import DEFAULT_PORT
from ..terminal import escape_line
from .policy_writer import format_policy


@click.command(cls=CommandWithServer)
@click.option(
    "--output",
    "output_path",
    type=click.Path(path_type=Path),
    default="policy.toml",
    show_default=True,
    help="The file to create.",
)
@click.option(
    "--resource",
    metavar="URL",
    help=f"The guard's public URL. Default: http://127.0.0.1:{DEFAULT_PORT}/mcp, "
    "or the next port if --upstream has that one.",
)
@click.option("--issuer", metavar="URL", help="The token issuer. Default: the development issuer.")
@click.option("--provider", type=click.Choice(sorted(PRESETS)), help="The preset for --issuer.")
@click.option("--audience", "audiences", multiple=True, help="An audience of --issuer's tokens. Repeatable.")
def init(
    server: ServerTarget | None,
    output_path: Path,
    resource: str | None,
    issuer: str | None,
    provider: str | None,
    audiences: tuple[str, ...],
) -> None:
    """Write a deny-by-default policy for the tools, prompts and resources that a server lists.

    The server is at --upstream, or it is the stdio server that COMMAND starts. No tool is called, and an existing
    file is never overwritten.
    """
    if server is None:
        raise click.UsageError("Pass --upstream URL, or a stdio server's command after --.")
    if (provider or audiences) and not issuer:
        raise click.UsageError("--provider and --audience require --issuer.")
    if os.path.lexists(output_path):
        raise click.ClickException(f"{output_path} already exists. Pass another path as --output.")
    issuer_settings: dict[str, Any] = {"provider": provider, "url": issuer, "audiences": audiences}
    issuer_settings = {key: value for key, value in issuer_settings.items() if value}
    port = DEFAULT_PORT + 1 if _get_port(server.upstream or "") == DEFAULT_PORT else DEFAULT_PORT
    if resource is None:
        resource = f"http://127.0.0.1:{port}/mcp"
    _validate_options(resource, issuer_settings)
    if urlsplit(resource).scheme == "http":  # A loopback URL, at which clients connect to the guard directly.
        port = _get_port(resource) or port
    try:
        inventory = asyncio.run(fetch_inventory(server))
    except MCPClientError as error:
        raise click.ClickException(escape_line(str(error))) from None
    try:
        text = format_policy(inventory, resource, issuer_settings)
        with output_path.open("x", encoding="utf-8") as file:
            file.write(text)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"{output_path} cannot be created: {error.strerror}") from None
    resource_count = len(inventory.resources) + len(inventory.templates)
    counts = f"tools: {len(inventory.tools)}, prompts: {len(inventory.prompts)}, resources: {resource_count}"
    port_arguments = [] if port == DEFAULT_PORT else ["--port", str(port)]
    serve_arguments = ["--policy", str(output_path), *port_arguments, *server.get_serve_arguments()]
    serve_command = shlex.join(["mcpguard", "serve", *serve_arguments])
    click.echo(f"Wrote {output_path} ({counts}). Review it, and then run:\n  {escape_line(serve_command)}")


def _get_port(url: str) -> int | None:
    """Return the explicit port of `url`, or None if it has none or `url` is invalid."""
    with suppress(ValueError):
        return urlsplit(url).port
    return None


def _validate_options(resource: str, issuer_settings: dict[str, Any]) -> None:
    settings = {"issuers": [issuer_settings]} if issuer_settings else {"broker": {"upstream": DEVELOPMENT}}
    try:
        Policy(resource=resource, **settings)
    except PolicyError as error:
        raise click.UsageError(f"These options would give an invalid policy: {error}") from None
