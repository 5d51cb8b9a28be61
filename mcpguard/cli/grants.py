"""The `mcpguard grants` command: list the logins that the broker holds."""

import asyncio
import json
from datetime import UTC, datetime
from typing import Any

import click

from ..broker.grants import GrantStore, StoredGrant
from ..broker.keys import BrokerKeys
from ..crypto import SECRET_ENV_VAR
from ..oauth.urls import canonicalize_resource
from ..policy import Policy, PolicyError
from ..resources import GuardResources
from ..stores import StoreError
from ..stores.marker import UnusedStore
from .terminal import escape_line

_COLUMNS = {"subject": "SUBJECT", "email": "EMAIL", "client": "CLIENT", "scope": "SCOPES", "last_used": "LAST USED"}
_MAX_CELL_LENGTH = 60


@click.command()
@click.argument("policy_path", metavar="POLICY", type=click.Path(exists=True, dir_okay=False))
@click.option("--subject", help="List only the grants of the user with this `sub`.")
@click.option("--json", "is_json", is_flag=True, help="Print one JSON object for each grant, with all of its fields.")
def grants(policy_path: str, subject: str | None, is_json: bool) -> None:
    """List who is logged in through the broker of POLICY, most recently used first.

    Run it with the server's MCPGUARD_SECRET and access to its store. The last use is that of the refresh token.
    """
    try:
        rows = asyncio.run(_load_rows(Policy.load(policy_path), subject))
    except (PolicyError, UnusedStore) as error:
        raise click.ClickException(str(error)) from None
    except StoreError as error:
        raise click.ClickException(f"The store is unavailable: {error}") from None
    if is_json:
        for row in rows:
            click.echo(json.dumps(row))
    elif rows:
        _print_table(rows)
    else:
        click.echo(
            f"No grants were found. They are visible only with the server's {SECRET_ENV_VAR} and store.", err=True
        )


async def _load_rows(policy: Policy, subject: str | None) -> list[dict[str, Any]]:
    if policy.broker is None:
        raise PolicyError("the policy has no [broker] table, so only its issuers know who is logged in")
    resources = GuardResources(policy)
    try:
        await resources.require_marked_stores(grants_only=True)
        store, secret = resources.get_broker_storage(policy.broker)
        if secret is None:
            raise PolicyError(f"the grants are sealed with {SECRET_ENV_VAR}, which is not set")
        keys = BrokerKeys(secret, canonicalize_resource(policy.resource), policy.broker.upstream)
        grant_store = GrantStore(store, keys)
        if subject is None:
            found = [stored async for stored in grant_store.iter_grants()]
        else:
            found = await grant_store.get_subject_grants(subject)
    finally:
        await resources.aclose()
    return [_build_row(stored) for stored in sorted(found, key=lambda stored: -stored.grant.last_used_at)]


def _build_row(stored: StoredGrant) -> dict[str, Any]:
    grant = stored.grant
    return {
        "subject": grant.user.subject,
        "email": grant.session.claims.get("email"),
        "client": grant.client_name or None,
        "client_id": grant.client_id or None,
        "scope": " ".join(grant.user.scopes),
        "last_used": _format_time(grant.last_used_at),
        "expires": _format_time(grant.expires_at),
    }


def _format_time(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _print_table(rows: list[dict[str, Any]]) -> None:
    lines = [list(_COLUMNS.values()), *([escape_line(str(row[name] or "-")) for name in _COLUMNS] for row in rows)]
    widths = [min(max(map(len, column)), _MAX_CELL_LENGTH) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
