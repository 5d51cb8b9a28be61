"""The `mcpguard status` command."""

import json
from datetime import UTC, datetime
from typing import Any

import click

from ..client.session import OAuthSession
from ..client.storage import FileTokenStorage
from .client_options import run_coroutine
from .terminal import escape_line

_STATE_DESCRIPTIONS = frozendict(
    valid="valid",
    refreshable="expired; the next request refreshes it",
    expired="expired; the next request needs a login",
)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
def status(as_json: bool) -> None:
    """List the stored logins. This sends no request and prints no token."""
    sessions = run_coroutine(FileTokenStorage().list_records("session", OAuthSession))
    logins = sorted(map(_describe_session, sessions), key=lambda login: (login["server"], login["account"] or ""))
    if as_json:
        click.echo(json.dumps(logins, indent=2))
    else:
        click.echo("\n\n".join(map(_format_login, logins)) or "No logins are stored. Run: mcpguard login URL")


def _describe_session(session: OAuthSession) -> dict[str, Any]:
    expires_at = session.expires_at or session.renew_at
    state = "valid"
    if session.is_expired:
        state = "refreshable" if session.refresh_token else "expired"
    return {
        "server": session.server or session.resource,
        "account": session.account,
        "user": session.identity.display_name,
        "issuer": session.issuer,
        "client_id": session.client.id,
        "scopes": session.scopes,
        "token_type": session.scheme,
        "state": state,
        "expires_at": _format_time(expires_at) if expires_at else None,
    }


def _format_time(timestamp: float) -> str | None:
    try:
        return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
    except ValueError, OverflowError, OSError:  # An issuer may send a huge lifetime for a token that never expires.
        return None


def _format_login(login: dict[str, Any]) -> str:
    fields = {
        "Account": login["account"],
        "User": login["user"],
        "Issuer": login["issuer"],
        "Client": login["client_id"],
        "Scopes": " ".join(login["scopes"]),
        "Token": f"{login['token_type']}, {_STATE_DESCRIPTIONS[login['state']]}",
        "Expiry": login["expires_at"],
    }
    lines = [login["server"], *(f"  {label + ':':9}{value}" for label, value in fields.items() if value)]
    return "\n".join(map(escape_line, lines))
