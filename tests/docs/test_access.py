"""Run the snippets of the pages on downstream tokens and revocation."""

import runpy
from pathlib import Path

import pytest

from mcpguard import Guard
from mcpguard.testing import sandbox
from tests.docs.snippets import use_snippets
from tests.support.asgi import send_rpc

pytestmark = pytest.mark.usefixtures("user_environment")


@use_snippets("downstream", policy="[downstream.orders]", code="async def list_orders")
async def test_downstream_snippet_sends_token_to_api(policy, code, app, live_server, monkeypatch):
    await live_server.serve(app, lifespan="off")
    monkeypatch.setenv("ORDERS_SECRET", "unused")
    Path("policy.toml").write_text(policy.get_text())
    Path("orders.py").write_text(code.get_text({"https://api.example.com": live_server.url}))
    async with sandbox(runpy.run_path("orders.py")["app"]) as box, box.client(box.token(sub="alice")) as client:
        assert not (await client.call_tool("list_orders")).is_error
    assert [call.headers["authorization"] for call in app.calls] == ["Bearer orders-token-for-alice"]


@use_snippets("revocation", script="mcpguard revoke")
async def test_revoke_snippet_rejects_token(script, run_shell, policy_file, app, issuer):
    Path("policy.toml").write_text(policy_file().read_text())
    token = issuer.create_token()
    assert (await send_rpc(Guard(app, "policy.toml"), "ping", token=token)).status == 200
    app.calls.clear()
    await run_shell(script.get_text())
    reply = await send_rpc(Guard(app, "policy.toml"), "ping", token=token)
    assert reply.status_and_reason == (401, "token_revoked")
    assert not app.calls
