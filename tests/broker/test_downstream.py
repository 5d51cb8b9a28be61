"""The provider's token as a downstream token, and the revocation of a brokered user."""

import httpx2
import pytest

from mcpguard import DownstreamError, get_downstream_token
from mcpguard.stack import revoke_subject
from tests.broker.fakes import INVALID_GRANT, get_oauth_error
from tests.support.asgi import send_rpc


@pytest.fixture
async def call_tool(deployment, provider):
    async def return_token(call):
        try:
            return {"token": await get_downstream_token("provider")}
        except DownstreamError as error:
            return {"reason": error.reason}

    provider.token_changes = {"expires_in": 300}
    deployment.app.handler = return_token
    await deployment.start(replicas=2, downstream={"provider": {"grant": "provider"}})
    return lambda tokens: send_rpc(deployment, "tools/call", {"name": "list"}, token=tokens["access_token"])


async def test_provider_grant_returns_users_token_and_refreshes_it(call_tool, client, provider, clock):
    tokens = await client.login()
    first = (await call_tool(tokens)).result["token"]
    clock.shift(250)
    second = (await call_tool(tokens)).result["token"]
    assert first != second
    assert [provider.issued_tokens[token][0] for token in (first, second)] == ["alice", "alice"]


@pytest.mark.parametrize(("status", "reason"), [(400, "downstream_consent_required"), (503, "downstream_unavailable")])
async def test_provider_grant_with_failed_refresh_has_distinct_reason(
    call_tool, client, provider, clock, status, reason
):
    tokens = await client.login()
    clock.shift(301)
    provider.response_overrides["token"] = httpx2.Response(status, json={"error": "invalid_grant"})
    assert (await call_tool(tokens)).result == {"reason": reason}


async def test_revoke_subject_ends_tokens_and_grants_but_allows_new_login(call_tool, deployment, client):
    tokens = await client.login()
    assert [(await call_tool(tokens)).status for _ in range(2)] == [200, 200]
    services = deployment.replicas[0].services
    assert await revoke_subject(services.resources, services.broker, "alice", None) == 1

    assert [(await call_tool(tokens)).status_and_reason for _ in range(2)] == [(401, "token_revoked")] * 2
    assert len(deployment.app.calls) == 2
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT
    assert (await call_tool(await client.login())).status == 200
