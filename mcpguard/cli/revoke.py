"""The `mcpguard revoke` command."""

import asyncio

import click

from ..policy import Policy, PolicyError
from ..policy.store import MEMORY_STORE
from ..resources import GuardResources
from ..stack import create_broker, revoke_subject
from ..stores import StoreError
from ..stores.marker import UnusedStore


@click.command()
@click.argument("path", metavar="POLICY")
@click.option("--subject", required=True, help="The subject, as in audit records.")
@click.option("--issuer", metavar="URL", help="Revoke only this issuer's tokens.  [default: every issuer's]")
@click.option("--clear", is_flag=True, help="Remove an earlier revocation with the same --subject and --issuer.")
def revoke(path: str, subject: str, issuer: str | None, clear: bool) -> None:
    """Reject every token issued to a subject so far, and end its broker grants and streams.

    Run it with the server's environment. If POLICY has no store, run it on the server's machine, as the same user.
    """
    try:
        policy = Policy.load(path)
        if policy.store == MEMORY_STORE:
            message = "another process cannot reach this store. Remove the key, or call guard.revoke_subject()"
            raise PolicyError(message, path, "store")
        click.echo(asyncio.run(_update_revocations(policy, subject, issuer, clear)))
    except (ValueError, UnusedStore) as error:
        raise click.ClickException(str(error)) from None
    except StoreError as error:
        raise click.ClickException(f"The store failed, so run the command again: {error}") from None


async def _update_revocations(policy: Policy, subject: str, issuer: str | None, clear: bool) -> str:
    resources = GuardResources(policy)
    try:
        await resources.require_marked_stores()
        if clear:
            if not await resources.revocations.clear_revocation(subject, issuer):
                raise click.ClickException(f"No revocation has the subject {subject!r} and this --issuer.")
            return f"Cleared the revocation of {subject!r}."
        if issuer not in (None, *(trusted.url for trusted in policy.get_trusted_issuers())):
            click.echo(
                f"Warning: {issuer!r} is not an issuer in the policy, so it can match only a verifier.", err=True
            )
        broker = create_broker(policy, resources)
        grant_count = await revoke_subject(resources, broker, subject, issuer)
        if broker and not grant_count and issuer in (None, broker.issuer) and not _is_machine_subject(policy, subject):
            click.echo(
                f"Warning: no broker grant has the subject {subject!r}. `mcpguard grants` lists the subjects.", err=True
            )
        summary = f"Revoked every token issued to {subject!r} so far."
        return f"{summary} Broker grants ended: {grant_count}." if broker else summary
    finally:
        await resources.aclose()


def _is_machine_subject(policy: Policy, subject: str) -> bool:
    clients = policy.broker.clients if policy.broker else ()
    return any(client.is_machine and client.subject == subject for client in clients)
