"""The `mcpguard demo` command: a protected server, the development issuer and the SDK's client, all on loopback."""

import asyncio
import contextlib
import logging

import click

from ..policy.base import PolicyError, require_extra

# These need the `demo` extra.
lazy from ..testing import loopback_socket
lazy from .demo_scenario import run_demo


@click.command()
@click.option("--serve", "keep_serving", is_flag=True, help="Keep the server running, and print how to connect.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1. Default: a free port.")
def demo(keep_serving: bool, port: int) -> None:
    """Run a protected server and sample requests, without any setup."""
    try:
        require_extra("demo", "mcp")
        require_extra("demo", "uvicorn")
        try:
            server_socket = loopback_socket(port)
        except OSError as error:
            raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}.") from None
        # The scenario prints each rejection, so the guard's warnings would be duplicates.
        logging.basicConfig(level=logging.ERROR, format="%(message)s")
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(run_demo(server_socket, keep_serving=keep_serving))
    except PolicyError as error:
        raise click.ClickException(str(error)) from None
