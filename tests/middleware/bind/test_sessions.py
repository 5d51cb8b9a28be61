import re

import pytest

from mcpguard import PolicyError
from mcpguard.asgi.context import MiddlewareOrderError
from mcpguard.middleware import Authenticate, Bind, Protocol
from tests.support.asgi import build_event_stream, send_http, send_rpc
from tests.support.secret import FIRST_SECRET, SECOND_SECRET

SESSION_HEADER = "mcp-session-id"


@pytest.fixture(autouse=True)
def app_with_sessions(app, use_secrets):
    use_secrets()
    app.headers[SESSION_HEADER] = "raw-session-id"


async def start_session(guard, token):
    return (await send_rpc(guard, "initialize", legacy=True, token=token)).headers[SESSION_HEADER]


def send_ping(guard, session, token):
    return send_rpc(guard, "ping", legacy=True, token=token, headers={SESSION_HEADER: session})


async def test_session_survives_token_refresh_and_app_receives_raw_id(guard, app, issuer):
    session = await start_session(guard, issuer.create_token())
    assert "raw-session-id" not in session
    response = await send_ping(guard, session, issuer.create_token(scope="mcp more"))
    assert app.calls[-1].headers.getlist(SESSION_HEADER) == ["raw-session-id"]
    assert response.headers.getlist(SESSION_HEADER) == [session]


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
async def test_session_of_other_principal_or_malformed_id_is_unknown(new_guard, app, issuer, new_issuer, method):
    other_issuer = await new_issuer()
    guard = new_guard(issuers=[{"url": issuer.url}, {"url": other_issuer.url}])
    session = await start_session(guard, issuer.create_token())
    body = b'{"jsonrpc":"2.0","id":1,"method":"ping"}' if method == "POST" else b""
    unknown = await send_http(
        guard, method, body=body, token=issuer.create_token(), headers={SESSION_HEADER: "unknown"}
    )
    assert unknown.status_and_reason == (404, "unknown_session")
    other_tokens = (
        issuer.create_token(sub="bob"),
        issuer.create_token(client_id="other"),
        issuer.create_token(client_id=None),
        other_issuer.create_token(),
    )
    malformed_ids = "raw-session-id", session[:-1], [session, session], "\xff"
    for token, value in [(token, session) for token in other_tokens] + [
        (issuer.create_token(), value) for value in malformed_ids
    ]:
        response = await send_http(guard, method, body=body, token=token, headers={SESSION_HEADER: value})
        assert (response.status, response.body) == (404, unknown.body)
    assert len(app.calls) == 1


async def test_anonymous_session_is_unknown_after_login(new_guard, app, issuer):
    guard = new_guard(unmatched="allow", rules=[{"tools": ["status"], "anonymous": True}])
    anonymous = await start_session(guard, None)
    assert (await send_ping(guard, anonymous, None)).status == 200
    assert (await send_ping(guard, anonymous, issuer.create_token())).status_and_reason == (404, "unknown_session")
    authenticated = await start_session(guard, issuer.create_token())
    assert (await send_ping(guard, authenticated, None)).status in (401, 404)
    assert len(app.calls) == 3


async def test_session_header_is_removed_from_stateless_request(guard, app, issuer):
    response = await send_rpc(
        guard, "tools/call", {"name": "a"}, token=issuer.create_token(), headers={SESSION_HEADER: "raw-session-id"}
    )
    assert response.status == 200
    assert SESSION_HEADER not in app.calls[0].headers


async def test_session_header_is_not_added_if_app_sends_none(guard, app, issuer):
    app.headers.clear()
    response = await send_rpc(guard, "initialize", legacy=True, token=issuer.create_token())
    assert response.status == 200
    assert SESSION_HEADER not in response.headers
    assert SESSION_HEADER not in app.calls[0].headers


async def test_session_without_secret_survives_reload(guard, issuer):
    session = await start_session(guard, issuer.create_token())
    await guard.reload(guard.policy.replace(scopes=["mcp"]))
    assert (await send_ping(guard, session, issuer.create_token())).status == 200


async def test_session_id_is_stable_until_secret_is_retired(new_guard, issuer, use_secrets):
    use_secrets(FIRST_SECRET)
    session = await start_session(new_guard(), issuer.create_token())
    use_secrets(SECOND_SECRET, FIRST_SECRET)
    assert (await send_ping(new_guard(), session, issuer.create_token())).headers[SESSION_HEADER] == session
    use_secrets(SECOND_SECRET)
    assert (await send_ping(new_guard(), session, issuer.create_token())).status == 404


async def test_session_is_unknown_at_other_resource(new_guard, issuer):
    session = await start_session(new_guard(), issuer.create_token())
    other_resource = "https://other.example.com/mcp"
    response = await send_ping(new_guard(resource=other_resource), session, issuer.create_token(aud=other_resource))
    assert response.status == 404


async def test_session_is_bound_when_bind_is_empty(new_guard, issuer):
    assert (await send_ping(new_guard(bind=[]), "raw-session-id", issuer.create_token())).status == 404


async def test_bind_policy_rejects_unknown_type(new_guard):
    with pytest.raises(PolicyError, match="'request_state'"):
        new_guard(bind=["requestState"])


async def test_session_is_shared_by_machines_only_with_secret(new_guard, issuer, use_secrets, caplog):
    worker_without_secret = new_guard()
    use_secrets(FIRST_SECRET)
    first_worker, second_worker = new_guard(), new_guard()
    session = await start_session(first_worker, issuer.create_token())
    assert (await send_ping(second_worker, session, issuer.create_token())).status == 200
    assert (await send_ping(second_worker, "unknown", issuer.create_token())).status == 404
    assert "MCPGUARD_SECRET" not in caplog.text
    response = await send_ping(worker_without_secret, session, issuer.create_token())
    assert response.status_and_reason == (404, "unknown_session")
    assert "give them one MCPGUARD_SECRET" in caplog.text


async def open_sse_stream(guard, app, token, url):
    """Open an HTTP+SSE stream whose app announces `url`, and return the query that the client receives."""
    default_handler, app.handler = (
        app.handler,
        lambda call: build_event_stream([f"event: endpoint\r\ndata: {url}\r\n\r\n"]),
    )
    response = await send_http(guard, "GET", token=token, headers={"accept-encoding": "gzip"})
    assert "accept-encoding" not in app.calls[-1].headers
    app.handler = default_handler
    return re.fullmatch(rb"event: endpoint\r\ndata: [/a-z]*\?(.*)\r\n\r\n", response.body)[1]


def post_message(guard, query, token, path="/messages/", legacy=True):
    return send_rpc(guard, "tools/list", legacy=legacy, token=token, path=path, query_string=query)


@pytest.mark.parametrize("name", ["session_id", "sessionId", "sessionid"])
@pytest.mark.parametrize("path", ["/messages/", "/mcp"])
async def test_sse_session_id_is_sealed_and_unsealed(guard, app, issuer, name, path):
    raw_query = f"a=%2F+&{name}=raw%201&b="
    query = await open_sse_stream(guard, app, issuer.create_token(), f"{path}?{raw_query}")
    assert re.fullmatch(rf"a=%2F\+&{name}=[\w-]{{30,}}&b=", query.decode())
    await post_message(guard, query, issuer.create_token(), path)
    assert app.calls[-1].scope["query_string"] == raw_query.encode()


@pytest.mark.parametrize("legacy", [True, False])
async def test_sse_session_of_other_principal_or_raw_id_is_unknown(guard, app, issuer, legacy):
    query = await open_sse_stream(guard, app, issuer.create_token(), "/messages/?session_id=raw")
    response = await post_message(guard, query, issuer.create_token(sub="bob"), legacy=legacy)
    assert response.status_and_reason == (404, "unknown_session")
    for raw in b"session_id=raw", b"s%65ssionId=raw", b"a=1;sessionId[0]=raw", query + b"&session_id=raw":
        response = await post_message(guard, raw, issuer.create_token(), legacy=legacy)
        assert response.status_and_reason == (404, "unknown_session")
    assert len(app.calls) == 1


async def test_endpoint_query_without_valid_sealed_id_is_unchanged(guard, app, issuer):
    for query in (
        b"session_id=part-of-the-url",
        await open_sse_stream(guard, app, issuer.create_token(), "?sessionid=raw"),
    ):
        await post_message(guard, query, issuer.create_token(sub="bob"), "/mcp")
        assert app.calls[-1].scope["query_string"] == query


async def test_sse_in_band_error_becomes_http_400(new_guard, app, issuer, use_secrets):
    use_secrets(FIRST_SECRET)
    guard = new_guard(unmatched="allow", rules=[{"tools": ["delete"], "confirm": "Sure?"}])
    query = await open_sse_stream(guard, app, issuer.create_token(), "/messages/?session_id=raw")
    options = {"legacy": True, "token": issuer.create_token(), "path": "/messages/", "query_string": query}
    response = await send_rpc(guard, "tools/call", {"name": "delete"}, **options)
    assert response.status_and_reason == (400, "cannot_confirm")
    assert (await send_rpc(guard, "tasks/get", {"taskId": "raw"}, **options)).status_and_reason == (400, "unknown_task")
    assert len(app.calls) == 1


async def test_bind_in_manual_stack_requires_authenticate_and_protocol(guard, app, issuer):
    policy = guard.policy
    with pytest.raises(MiddlewareOrderError):
        Protocol(Bind(Authenticate(app, policy), policy))
    stack_without_protocol = Authenticate(Bind(app, policy), policy)
    with pytest.raises(MiddlewareOrderError):
        await start_session(stack_without_protocol, issuer.create_token())
    assert not app.calls
    stack = Authenticate(Protocol(Bind(app, policy)), policy)
    response = await send_ping(stack, await start_session(stack, issuer.create_token()), issuer.create_token(sub="bob"))
    assert response.status == 404
