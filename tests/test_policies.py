"""Tests of the general-purpose example policies. The provider policies are tested in tokens/test_providers.py."""

from pathlib import Path

import pytest
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from mcpguard import Guard
from mcpguard.testing import sandbox
from tests.support.asgi import send_rpc


@pytest.fixture
def calls():
    return []


@pytest.fixture
def create_guard(calls):
    def create_from_policy(name):
        server = MCPServer("orders")
        for tool in "status", "get_order", "delete_order", "account_balance":

            def record_call(tenant: str = "") -> str:
                calls.append(tenant)
                return "done"

            server.tool(name=tool)(record_call)
        security = TransportSecuritySettings(allowed_hosts=["mcp.example.com"])
        policy = Path(__file__).parents[1] / f"policies/{name}.toml"
        return Guard(server.streamable_http_app(transport_security=security), policy)

    return create_from_policy


def is_forbidden(error):
    return error.code == 403


async def list_tool_names(client):
    return {tool.name for tool in (await client.list_tools()).tools}


async def test_read_only_policy_hides_and_denies_write_tools(create_guard, calls):
    async with sandbox(create_guard("read-only")) as environment, environment.client(environment.token()) as client:
        assert await list_tool_names(client) == {"get_order"}
        with pytest.raises(MCPError, check=is_forbidden):
            await client.call_tool("delete_order")
        assert not calls
        await client.call_tool("get_order")
        assert len(calls) == 1


async def test_per_tenant_policy_denies_other_tenants(create_guard, calls):
    guard = create_guard("per-tenant")
    async with sandbox(guard) as environment, environment.client(environment.token(org_id="acme")) as client:
        for arguments in {"tenant": "globex"}, {}:
            with pytest.raises(MCPError, check=is_forbidden):
                await client.call_tool("get_order", arguments)
        await client.call_tool("get_order", {"tenant": "acme"})
        unknown_tenant_token = environment.token(org_id="initech")
        assert (await send_rpc(guard, "tools/list", token=unknown_tenant_token)).status_and_reason == (
            401,
            "unknown_tenant",
        )
    assert calls == ["acme"]


async def test_public_and_private_policy_requires_token_only_for_account_tools(create_guard, calls):
    guard = create_guard("public-and-private")
    async with sandbox(guard) as environment:
        async with environment.client() as client:
            assert await list_tool_names(client) == {"status", "account_balance"}
            await client.call_tool("status", {"tenant": "anyone"})
        for token, status in (None, 401), (environment.token(), 403), (environment.token(scope="account"), 200):
            call = {"name": "account_balance", "arguments": {"tenant": str(status)}}
            assert (await send_rpc(guard, "tools/call", call, token=token)).status == status
    assert calls == ["anyone", "200"]


async def test_roles_policy_adds_roles_and_explains_denial(create_guard, calls):
    async with sandbox(create_guard("roles")) as environment:
        async with environment.client(environment.token(groups=["staff"])) as client:
            assert await list_tool_names(client) == {"status", "get_order"}
            denial = await client.call_tool("delete_order", {"tenant": "staff"})
            assert denial.is_error and "This account has no access" in denial.content[0].text
        async with environment.client(environment.token(groups=["admin"])) as client:
            result = await client.call_tool("delete_order", {"tenant": "production"})
            assert result.is_error and "Cancel the order instead" in result.content[0].text
            await client.call_tool("delete_order", {"tenant": "test"})
    assert calls == ["test"]
