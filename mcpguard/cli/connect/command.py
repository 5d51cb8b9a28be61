"""The options of `mcpguard connect`."""

import asyncio
import contextlib
import signal

import click

from ...client import OAuth, create_http_client
from ..client_options import add_auth_options, run_coroutine
from .bridge import Bridge
from .host import Host
from .remote import RemoteServer


@click.command("connect")
@click.option("--no-cache", is_flag=True, help="Neither read nor store results.")
@add_auth_options
def run_connect(auth: OAuth, no_cache: bool) -> None:
    """Serve the MCP server at URL to a desktop host over stdio, with OAuth and the persistent cache."""
    context = click.get_current_context()
    host: Host = context.obj
    host.start()
    run_coroutine(_run_bridge(host, context.params["url"], auth, use_cache=not no_cache))


async def _run_bridge(host: Host, url: str, auth: OAuth, *, use_cache: bool) -> None:
    token_path = auth.session_manager.get_session_path() if use_cache else None
    async with create_http_client(url, auth=auth, cache=use_cache) as http_client:
        task = asyncio.create_task(Bridge(host, RemoteServer(http_client, url), token_path).run())
        with contextlib.suppress(NotImplementedError):  # Windows has no signal handlers.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task
