"""The snippets that start a server from a shell, put it behind a proxy, or diagnose it."""

import json
import os
import re
from pathlib import Path

import httpx2
import pytest

from mcpguard import Guard
from tests.docs.snippets import use_snippets
from tests.support.logins import create_notes_server
from tests.support.ports import reserve_port
from tests.support.servers import wait_until
from tests.support.serving import fetch_status, post_rpc

pytestmark = pytest.mark.usefixtures("user_environment")

ORDERS_MODULE = """
from mcp.server import MCPServer

app = MCPServer("orders").streamable_http_app()
"""


@use_snippets("wrapping", code='"development"', script="uvicorn module:app")
async def test_development_issuer_snippet_allows_local_call(code, script, start_command, run_shell):
    port = reserve_port()
    Path("module.py").write_text(code.get_text({":8000": f":{port}"}))
    serve, call = script.get_commands({":8000": f":{port}"})
    await start_command(f"{serve} --port {port}", port=port)
    assert (await post_rpc(f"http://127.0.0.1:{port}", "tools/list")).status == 401
    controller, terminal = os.openpty()  # `call` opens a browser only when it runs in a terminal.
    with os.fdopen(controller), os.fdopen(terminal):
        assert json.loads(await run_shell(call, stdin=terminal, stderr=terminal))["tools"] == []


@use_snippets("deployment", script="mcpguard serve orders:app")
async def test_serve_commands_guard_app_and_upstream(script, start_command, policy_file, live_server, issuer):
    policy_file()
    Path("orders.py").write_text(ORDERS_MODULE)
    await live_server.serve(create_notes_server().streamable_http_app())
    commands = script.get_commands({"http://127.0.0.1:3000": live_server.url})
    for command, tool_count in zip(commands, (0, 3), strict=True):
        port = reserve_port()
        server = await start_command(f"{command} --port {port}", port=port)
        assert (await post_rpc(server.url, "tools/list")).status == 401
        assert (
            len((await post_rpc(server.url, "tools/list", token=issuer.create_token())).result["tools"]) == tool_count
        )


@use_snippets("observability", script="--metrics-port")
async def test_metrics_port_exports_rejected_requests(script, start_command, policy_file):
    policy_file()
    Path("orders.py").write_text(ORDERS_MODULE)
    port, metrics_port = reserve_port(), reserve_port()
    [command] = script.get_commands({"9464": metrics_port})
    server = await start_command(f"{command} --port {port}", port=port)
    assert (await post_rpc(server.url, "tools/list")).status == 401
    rejection_pattern = r'^mcp_server_operation_duration_seconds_count{.*mcpguard_decision="refused".*} 1.0$'
    with httpx2.Client(base_url=f"http://127.0.0.1:{metrics_port}", verify=False) as metrics:
        assert await wait_until(lambda: re.search(rejection_pattern, metrics.get("/metrics").text, re.MULTILINE))


@use_snippets("policy", script="export MCPGUARD_SECRET")
async def test_secret_command_satisfies_check(script, run_shell, issuer):
    check = "PROVIDER_SECRET=example mcpguard check policy.toml"
    endpoints = {"authorization_endpoint": f"{issuer.url}/authorize", "token_endpoint": f"{issuer.url}/token"}
    metadata = issuer.documents["/.well-known/oauth-authorization-server"]
    issuer.documents["/.well-known/openid-configuration"] = metadata | endpoints
    broker = f'upstream = "{issuer.url}", client_id = "guard", client_secret_env = "PROVIDER_SECRET", allow = true'
    Path("policy.toml").write_text(f'resource = "http://127.0.0.1/mcp"\nbroker = {{ {broker} }}')
    assert "MCPGUARD_SECRET" in await run_shell(check, status=1)
    assert "MCPGUARD_SECRET" not in await run_shell(script.get_text() + check)


@use_snippets("wrapping", config="proxy_pass")
async def test_nginx_snippet_forwards_endpoint_and_metadata(config, nginx, app, live_server, issuer):
    port = reserve_port()
    public_url = f"http://127.0.0.1:{port}"
    resource = f"{public_url}/orders/mcp"
    await live_server.serve(Guard(app, resource=resource, issuer=issuer.url), lifespan="off")
    nginx(
        f"server {{ listen 127.0.0.1:{port}; {config.get_text({'http://127.0.0.1:8000': live_server.url})} }}",
        port=port,
    )

    metadata = f"{public_url}/.well-known/oauth-protected-resource/orders/mcp"
    assert metadata in (await post_rpc(public_url, "tools/list", path="/orders/mcp")).headers["www-authenticate"]
    assert await fetch_status(metadata) == 200
    assert (
        await post_rpc(public_url, "tools/list", path="/orders/mcp", token=issuer.create_token(aud=resource))
    ).status == 200
    assert (app.calls[0].scope["path"], app.calls[0].headers["host"]) == ("/mcp", f"127.0.0.1:{port}")


@use_snippets("diagnosis", script="mcpguard check")
async def test_check_commands_work_offline_online_and_across_policies(script, run_shell, issuer):
    for name in "policy", "orders", "billing":
        trusted = f'{{url = "{issuer.url}", audiences = ["api://shared"]}}'
        Path(f"{name}.toml").write_text(f'resource = "http://127.0.0.1/{name}"\nissuers = [{trusted}]')
    offline, online, combined = script.get_commands()
    assert await run_shell(offline) and not issuer.requests
    assert await run_shell(online) and "/jwks" in issuer.requests
    assert "orders.toml and billing.toml would accept each other's tokens" in await run_shell(combined, status=1)


@use_snippets("diagnosis", script="mcpguard doctor")
async def test_doctor_commands_report_cors_and_protocol(
    script, run_shell, start_guarded_server, oidc, new_live_server, monkeypatch
):
    page = new_live_server().url
    url = await start_guarded_server(oidc.url, origins=[page])
    monkeypatch.setenv("TOKEN", oidc.obtain_token(url))
    commands = script.get_commands({"https://mcp.example.com/mcp": url, "https://app.example.com": page})
    plain, from_page, with_token = [await run_shell(command) for command in commands]
    assert "cannot connect" in plain and f"lets a browser client on {page}" in from_page
    assert "requires a token" in plain and "supports the stateless protocol" in with_token
