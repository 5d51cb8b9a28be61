"""The `mcpguard logout` command."""

import click

from ..client import OAuth
from .client_options import add_auth_options, run_coroutine
from .connect.snapshot import delete_snapshots


@click.command()
@add_auth_options
def logout(auth: OAuth) -> None:
    """Delete and revoke the stored tokens for the MCP server at URL."""
    delete_snapshots(auth.config.server)
    was_logged_in = run_coroutine(auth.logout())
    click.echo("Logged out." if was_logged_in else "No login is stored for this URL and account.")
