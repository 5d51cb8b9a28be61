import itertools

import pytest
from starlette.responses import JSONResponse, Response

from mcpguard import Guard
from mcpguard.proxy import Proxy
from tests.support.asgi import send_http, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.serving import post_rpc

CALL = "tools/call", {"name": "add"}
EXCHANGE = {"grant": "token-exchange", "audience": "api", "client_id": "mcp", "client_secret_env": "API_SECRET"}


@pytest.fixture(autouse=True)
def token_endpoint(issuer, monkeypatch):
    monkeypatch.setenv("API_SECRET", "secret")
    numbers = itertools.count(1)

    async def issue_token(scope, receive, send):
        document = {"access_token": f"api-{next(numbers)}", "token_type": "Bearer", "expires_in": 600}
        await JSONResponse(document)(scope, receive, send)

    issuer.documents["/.well-known/oauth-authorization-server"]["token_endpoint"] = f"{issuer.url}/token"
    issuer.documents["/token"] = issue_token


@pytest.fixture
async def gateway(live_server, app, issuer):
    await live_server.serve(app, lifespan="off")
    proxy = Proxy(live_server.url, downstream_token="api", headers={"Authorization": "Bearer static"})
    yield Guard(proxy, resource=RESOURCE, issuer=issuer.url, downstream={"api": EXCHANGE}, public_paths=["/open"])
    await proxy.aclose()


def get_authorizations(app):
    return [value for call in app.calls for value in call.headers.getlist("authorization")]


async def test_proxy_sends_each_users_own_token(gateway, app, issuer):
    alice, bob = issuer.create_token(), issuer.create_token(sub="bob")
    for token in alice, bob, alice:
        assert (await send_rpc(gateway, *CALL, token=token)).status == 200
    await send_http(gateway, "GET", "/open", token=alice)
    assert get_authorizations(app) == ["Bearer api-1", "Bearer api-2", "Bearer api-1", "Bearer static"]


async def test_proxy_replaces_token_that_upstream_rejected(gateway, app, issuer):
    app.handler, token = lambda call: Response(status_code=401), issuer.create_token()
    for _ in range(2):
        response = await send_rpc(gateway, *CALL, token=token)
        assert response.status == 502 and "www-authenticate" not in response.headers
    assert get_authorizations(app) == ["Bearer api-1", "Bearer api-2"]


@pytest.mark.parametrize(
    ("oauth_error", "reason"),
    [("invalid_target", "downstream_denied"), ("consent_required", "downstream_consent_required")],
)
async def test_proxy_denied_exchange_sends_in_band_error(gateway, app, issuer, oauth_error, reason):
    issuer.documents["/token"] = JSONResponse({"error": oauth_error}, 400)
    response = await send_rpc(gateway, "tools/list", token=issuer.create_token())
    assert (response.status_and_reason, response.error["code"]) == ((200, reason), -32603)
    content = [{"type": "text", "text": response.error["message"]}]
    response = await send_rpc(gateway, *CALL, token=issuer.create_token())
    assert (response.status, response.result["isError"], response.result["content"]) == (200, True, content)
    assert "www-authenticate" not in response.headers and app.calls == []


async def test_proxy_unknown_token_name_forwards_nothing(live_server, app, issuer, caplog):
    await live_server.serve(app, lifespan="off")
    guard = Guard(Proxy(live_server.url, downstream_token="api"), resource=RESOURCE, issuer=issuer.url)
    assert (await send_rpc(guard, *CALL, token=issuer.create_token())).status == 502
    assert "[downstream.api]" in caplog.text and app.calls == []


async def test_serve_upstream_token_sends_downstream_token(run_serve, policy_file, live_server, app, issuer):
    await live_server.serve(app, lifespan="off")
    policy = policy_file("[downstream.api]\n" + "".join(f'{key} = "{value}"\n' for key, value in EXCHANGE.items()))
    server = await run_serve("--policy", policy, "--upstream", live_server.url, "--upstream-token", "api")
    assert (await post_rpc(server.url, *CALL, token=issuer.create_token())).status == 200
    assert get_authorizations(app) == ["Bearer api-1"]
