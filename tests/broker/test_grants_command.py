"""Listing and revoking the grants of users."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from mcpguard.cli import main
from tests.broker.fakes import INVALID_GRANT, SECRET, get_oauth_error, parse_success_response
from tests.support.issuer import RESOURCE

NEW_SECRET = "the second secret of over thirty-two characters"


@pytest.fixture
async def run_grants(tmp_path, provider, deployment):
    await deployment.replicas[0].services.resources.mark_stores()  # The deployment runs no lifespan.
    path = tmp_path / "policy.toml"
    broker = f'upstream = "{provider.issuer}"\nclient_id = "broker"\nclient_secret_env = "UNSET"\nallow = true'
    path.write_text(f'resource = "{RESOURCE}"\n[broker]\n{broker}')
    return lambda *args: asyncio.to_thread(CliRunner().invoke, main, ["grants", str(path), *args])


async def test_grants_lists_active_logins_by_last_use(client, provider, run_grants, clock):
    alice_tokens, revoked_tokens = await client.login(), await client.login()
    await client.post("revoke", token=revoked_tokens["refresh_token"])
    provider.current_user = "bob"
    await client.login()
    clock.shift(60)
    parse_success_response(await client.refresh(alice_tokens))
    header, *rows = [line.split() for line in (await run_grants()).stdout.splitlines()]
    assert header[:3] == ["SUBJECT", "EMAIL", "CLIENT"]
    assert [row[:4] for row in rows] == [[name, f"{name}@example.com", "Notes", "mcp"] for name in ("alice", "bob")]
    row = json.loads((await run_grants("--json", "--subject", "bob")).stdout)
    assert (row["subject"], row["client_id"], row["last_used"]) == ("bob", client.id, rows[1][4])


async def test_grants_control_characters_are_escaped(client, provider, run_grants):
    provider.users["alice"]["email"] = "\x1b[2J\n@example.com"
    await client.login()
    assert r"\x1b[2J\n@example.com" in (await run_grants()).stdout


async def test_grants_without_secret_names_variable(run_grants, monkeypatch):
    monkeypatch.delenv("MCPGUARD_SECRET")
    result = await run_grants()
    assert result.exit_code == 1 and "MCPGUARD_SECRET" in result.stderr


async def test_revoke_subject_grants_ends_grants_and_codes_of_that_subject(deployment, client, provider):
    logins, code = [await client.login(), await client.login()], (await client.authorize())["code"]
    provider.current_user = "bob"
    bob_tokens = await client.login()
    assert await deployment.replicas[0].services.broker.revoke_subject_grants("alice") == 2
    for tokens in logins:
        assert (await deployment.call_tool(tokens), get_oauth_error(await client.refresh(tokens))) == (
            401,
            INVALID_GRANT,
        )
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT
    assert not deployment.app.calls
    provider.current_user = "alice"
    assert [await deployment.call_tool(tokens) for tokens in (bob_tokens, await client.login())] == [200, 200]


async def test_grant_after_secret_rotation_is_listed_and_revocable(deployment, client, run_grants, monkeypatch):
    tokens = await client.login()
    for secrets in f"{NEW_SECRET},{SECRET}", NEW_SECRET:
        monkeypatch.setenv("MCPGUARD_SECRET", secrets)
        await deployment.start()
        assert json.loads((await run_grants("--json")).stdout)["subject"] == "alice"
        tokens = parse_success_response(await client.refresh(tokens))
    assert await deployment.replicas[0].services.broker.revoke_subject_grants("alice") == 1
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_audit_record_for_ended_grant_has_identity(deployment, client, caplog):
    await deployment.start(audit=True)
    tokens = await client.login()
    await client.post("revoke", token=tokens["refresh_token"])
    assert await deployment.call_tool(tokens) == 401 and not deployment.app.calls
    fields = [record.audit for record in caplog.records if record.name == "mcpguard.audit"][-1]
    assert (fields["reason"], fields["subject"], fields["client"]) == ("token_revoked", "alice", client.id)
