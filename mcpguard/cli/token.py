"""The `mcpguard token` command."""

import click

from ..client import OAuth
from .client_options import add_auth_options, allow_login_option, run_coroutine


@click.command()
@add_auth_options
@allow_login_option
def token(auth: OAuth) -> None:
    """Print a valid access token for the MCP server at URL, after refreshing it if necessary."""
    click.echo(run_coroutine(auth.get_access_token()))
