import pytest
from starlette.responses import Response

from tests.support.asgi import send_http, send_rpc

APP = "https://app.example.com"


@pytest.fixture
def guard(new_guard):
    return new_guard(origins=["https://App.example.com:443/", "moz-extension://abc/"])


@pytest.mark.parametrize(
    "origin",
    ["https://evil.example", "null", "", "http://app.example.com", f"{APP}:8443", f"{APP}.evil.example", [APP, APP]],
)
async def test_disallowed_origin_is_rejected_for_any_host(guard, app, issuer, origin):
    reply = await send_rpc(
        guard, "ping", token=issuer.create_token(), headers={"origin": origin, "host": "evil.example"}
    )
    assert reply.status_and_reason == (403, "foreign_origin")
    assert "access-control-allow-origin" not in reply.headers
    assert not app.calls


@pytest.mark.parametrize("origin", [APP, "https://mcp.example.com", "moz-extension://abc"])
async def test_every_response_has_cors_headers(guard, app, issuer, origin):
    app.handler = lambda call: {"ttlMs": 60_000}
    app.headers = {"access-control-allow-origin": "*"}
    token, headers = issuer.create_token(), {"origin": origin}
    replies = [await send_rpc(guard, "tools/list", token=sent, headers=headers) for sent in (None, token, token)]
    replies.append(await send_http(guard, "GET", "/.well-known/oauth-protected-resource/mcp", headers=headers))
    assert [reply.status for reply in replies] == [401, 200, 200, 200]
    for reply in replies:
        assert reply.headers.getlist("access-control-allow-origin") == [origin]
        assert "origin" in reply.headers.getlist("vary")
        assert "www-authenticate, mcp-session-id" in reply.headers["access-control-expose-headers"]
    app.headers = {}
    assert "access-control-allow-origin" not in (await send_rpc(guard, "tools/list", token=token)).headers


async def test_preflight_needs_no_token(guard, app):
    preflight_headers = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "Authorization,Mcp-Param-Zone",
    }
    reply = await send_http(guard, "OPTIONS", headers={"origin": APP, **preflight_headers})
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (204, APP)
    assert reply.headers["access-control-allow-headers"] == "authorization, mcp-param-zone"
    assert (
        await send_http(guard, "OPTIONS", headers={"origin": "https://evil.example", **preflight_headers})
    ).status == 403
    assert (await send_http(guard, "POST", headers={"origin": APP, **preflight_headers})).status == 401
    assert not app.calls


@pytest.mark.parametrize(("status", "headers"), [(421, {}), (403, {"origin": APP})])
async def test_rebinding_hint_is_logged_once(guard, app, issuer, caplog, status, headers):
    app.handler = lambda call: Response("Invalid header", status)
    for _ in range(2):
        assert (await send_rpc(guard, "ping", token=issuer.create_token(), headers=headers)).status == status
    assert caplog.text.count("allowed_hosts=['mcp.example.com']") == 1
