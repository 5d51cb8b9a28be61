import asyncio
import time

import pytest

from mcpguard import current_principal
from tests.support.asgi import (
    RecordedResponse,
    build_event_stream,
    build_notification,
    encode_event,
    send_http,
    send_rpc,
)

METADATA = 'resource_metadata="https://mcp.example.com/.well-known/oauth-protected-resource/mcp"'


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE", "PUT", "OPTIONS"])
@pytest.mark.parametrize("path", ["/mcp", "/", "/admin", "/.well-known/other"])
async def test_missing_token_gets_challenge_on_any_path(new_guard, app, method, path):
    reply = await send_http(new_guard(scopes=["mcp", "more"]), method, path, headers={"host": "evil.example"})
    assert reply.status_and_reason == (401, "missing_token")
    assert reply.headers["www-authenticate"] == f'Bearer {METADATA}, scope="mcp more"'
    assert not app.calls
    assert not reply.body_was_read


async def test_insufficient_scope_gets_challenge(new_guard, app, issuer):
    reply = await send_rpc(new_guard(scopes=["mcp", "more"]), "ping", token=issuer.create_token(scope="mcp"))
    assert reply.status_and_reason == (403, "insufficient_scope")
    challenge = reply.headers["www-authenticate"]
    assert challenge.startswith('Bearer error="insufficient_scope"')
    assert challenge.endswith(f'{METADATA}, scope="mcp more"')
    assert not app.calls


async def test_implied_scopes_are_transitive(new_guard, app, issuer):
    guard = new_guard(scopes=["read"], implies={"admin": ["write"], "write": ["read", "admin"]})
    await send_rpc(guard, "ping", token=issuer.create_token(scope="admin"))
    assert app.calls[0].principal.scopes == {"admin", "write", "read"}


@pytest.mark.parametrize("with_header", [False, True])
@pytest.mark.parametrize("name", ["access_token", "a=1&access%5Ftoken"])
async def test_token_in_query_is_rejected(guard, app, issuer, name, with_header):
    token = issuer.create_token()
    reply = await send_rpc(guard, "ping", token=token if with_header else None, query_string=f"{name}={token}".encode())
    assert reply.status_and_reason == (401, "token_in_query")
    assert not app.calls


@pytest.mark.parametrize("templates", [["Basic {}"], ["{}"], ["Bearer"], ["Bearer {0}", "Bearer {0}"]])
async def test_malformed_authorization_header_is_rejected(guard, app, issuer, templates):
    reply = await send_rpc(
        guard, "ping", headers={"authorization": [template.format(issuer.create_token()) for template in templates]}
    )
    assert reply.status == 401
    assert not app.calls


async def test_scheme_is_case_insensitive(guard, issuer):
    assert (await send_rpc(guard, "ping", headers={"authorization": f"bEARER  {issuer.create_token()}"})).status == 200


async def test_principal_is_exposed_only_during_request(guard, app, issuer):
    await send_rpc(guard, "ping", token=issuer.create_token())
    scope = app.calls[0].scope
    assert (scope["user"].is_authenticated, scope["user"].display_name, scope["auth"].scopes) == (
        True,
        "alice",
        ["mcp"],
    )
    assert current_principal() is None


async def test_metadata_url_overrides_default(new_guard):
    url = "https://mcp.example.com/api/.well-known/oauth-protected-resource"
    assert (
        f'resource_metadata="{url}"'
        in (await send_rpc(new_guard(metadata_url=url), "ping")).headers["www-authenticate"]
    )


@pytest.mark.parametrize("legacy", [False, True])
async def test_stream_closes_at_token_expiry(guard, app, issuer, legacy):
    changed, stopped = build_notification("notifications/tools/list_changed"), asyncio.Event()

    async def stream_forever():
        try:
            yield encode_event(changed) + b'data: {"half an'
            await asyncio.Event().wait()
        finally:
            stopped.set()

    app.handler = lambda call: build_event_stream(stream_forever())
    token, reply = issuer.create_token(exp=time.time() + 0.5), RecordedResponse()
    await send_rpc(guard, "ping", token=token, headers={"content-type": None})  # Fetches the keys.
    if legacy:
        await send_http(guard, "GET", token=token, reply=reply)
    else:
        await send_rpc(guard, "subscriptions/listen", id=7, token=token, reply=reply)
    error = {"code": 401, "message": "The token has expired.", "data": {"reason": "token_expired"}}
    final_message = {"jsonrpc": "2.0", "id": 7, "error": error}
    assert reply.messages == ([changed] if legacy else [changed, final_message])
    assert reply.complete
    assert stopped.is_set()


async def test_call_in_progress_survives_token_expiry(guard, app, issuer):
    async def respond_slowly():
        await asyncio.sleep(0.4)
        yield encode_event({"jsonrpc": "2.0", "id": 1, "result": {"done": True}})

    app.handler = lambda call: build_event_stream(respond_slowly())
    reply = await send_rpc(
        guard, "tools/call", {"name": "respond_slowly"}, token=issuer.create_token(exp=time.time() + 0.1)
    )
    assert reply.result == {"done": True}
