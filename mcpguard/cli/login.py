"""The `mcpguard login` command."""

import click

from ..client import OAuth
from .client_options import add_auth_options, run_coroutine
from .terminal import escape_line


@click.command()
@add_auth_options
def login(auth: OAuth) -> None:
    """Log in to the MCP server at URL, and store the tokens."""
    session = run_coroutine(auth.login())
    name = session.identity.display_name
    user = f" as {name}" if name else ""
    scopes = " ".join(session.scopes) or "none"
    click.echo(escape_line(f"Logged in to {session.resource}{user} through {session.issuer}. Scopes: {scopes}."))
