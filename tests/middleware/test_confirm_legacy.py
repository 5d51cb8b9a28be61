"""Confirmation for legacy clients, by `elicitation/create` on the call's response stream."""

import asyncio
import gzip
import json
import logging

import pytest
from starlette.responses import JSONResponse, Response

from tests.support.asgi import CAPABILITIES_KEY, RecordedResponse, send_http, send_rpc
from tests.support.servers import wait_until

RULES = {"unmatched": "allow", "rules": [{"tools": ["delete"], "confirm": "Delete this file?"}]}
CALL = {"name": "delete", "arguments": {"path": "/notes.txt"}}
RESULT = {"content": []}
ACCEPT = {"result": {"action": "accept"}}
METHOD_NOT_FOUND = {"error": {"code": -32601, "message": "Method not found"}}


class PendingCall:
    """A legacy call whose prompt has arrived."""

    def __init__(self, guard, options):
        self.guard, self.options, self.response = guard, options, RecordedResponse()
        self.is_disconnected = asyncio.Event()
        self.task = asyncio.create_task(
            send_rpc(self.call_guard, "tools/call", CALL, legacy=True, reply=self.response, **options)
        )

    async def call_guard(self, scope, receive, send):
        messages = [await receive()]

        async def receive_until_disconnect():
            if messages:
                return messages.pop()
            await self.is_disconnected.wait()
            return {"type": "http.disconnect"}

        await self.guard(scope, receive_until_disconnect, send)

    @property
    def prompt(self):
        return self.response.messages[0]

    async def respond(self, members=ACCEPT, *, guard=None, **options):
        body = json.dumps({"jsonrpc": "2.0", "id": self.prompt["id"], **members}).encode()
        return await send_http(guard or self.guard, body=body, **self.options | options)

    async def cancel(self, request_id=1, *, guard=None, **options):
        params, options = {"requestId": request_id}, self.options | options
        await send_rpc(guard or self.guard, "notifications/cancelled", params, id=None, legacy=True, **options)

    async def get_response(self):
        return await asyncio.wait_for(self.task, 20)


@pytest.fixture
def guard(new_guard, app):
    app.handler = lambda call: RESULT
    return new_guard(**RULES)


@pytest.fixture
async def start_call(guard, issuer):
    calls = []

    async def start_call(guard=guard, **options):
        calls.append(call := PendingCall(guard, {"token": issuer.create_token()} | options))
        await wait_until(lambda: call.response.chunks)
        return call

    yield start_call
    for call in calls:
        call.task.cancel()
    await asyncio.gather(*(call.task for call in calls), return_exceptions=True)
    for used_guard in {call.guard for call in calls}:
        await used_guard.services.resources.aclose()


@pytest.fixture
def open_session(guard, app, issuer):
    async def open_session(session_id, capabilities):
        app.headers = {"mcp-session-id": session_id}
        params = {"protocolVersion": "2025-11-25", "capabilities": capabilities}
        response = await send_rpc(guard, "initialize", params, legacy=True, token=issuer.create_token())
        app.headers = {}
        app.calls.clear()
        return {"mcp-session-id": response.headers["mcp-session-id"]}

    return open_session


@pytest.mark.parametrize("streams", [False, True])
async def test_legacy_confirmation_accepted_forwards_call_once(start_call, app, streams):
    app.streams = streams
    call = await start_call(headers={"accept-encoding": "gzip"})
    assert (call.prompt["method"], app.calls) == ("elicitation/create", [])
    assert [response.status for response in await asyncio.gather(call.respond(), call.respond())] == [202, 202]
    assert (await call.get_response()).messages[1:] == [{"jsonrpc": "2.0", "id": 1, "result": RESULT}]
    await call.respond()
    assert [(request.params, "accept-encoding" in request.headers) for request in app.calls] == [(CALL, False)]


async def test_legacy_prompt_equals_stateless_prompt(start_call, guard, issuer):
    meta = {CAPABILITIES_KEY: {"elicitation": {}}}
    response = await send_rpc(guard, "tools/call", CALL, meta=meta, token=issuer.create_token())
    [request] = response.result["inputRequests"].values()
    assert {"mode": "form", **(await start_call()).prompt["params"]} == request["params"]


@pytest.mark.parametrize("result", [{"action": "decline"}, {"action": "cancel"}, {"action": ["accept"]}, {}])
async def test_legacy_confirmation_not_accepted_is_rejected(start_call, app, result):
    call = await start_call()
    await call.respond({"result": result})
    await call.respond()
    assert (await call.get_response()).status_and_reason == (200, "not_confirmed")
    assert not app.calls


async def test_legacy_response_from_other_principal_or_session_is_ignored(start_call, open_session, app, issuer):
    session, other_session = [await open_session(name, {"elicitation": {}}) for name in ("first", "second")]
    session_call, sessionless_call = await start_call(headers=session), await start_call()
    await session_call.respond(headers=other_session)
    await session_call.respond(headers={})
    await sessionless_call.respond(token=issuer.create_token(sub="bob"))
    await sessionless_call.respond(token=issuer.create_token(client_id="other"))
    for call in session_call, sessionless_call:
        await call.respond({"result": {"action": "decline"}})
        assert (await call.get_response()).status_and_reason == (200, "not_confirmed")
    assert not app.calls


async def test_legacy_response_confirms_only_its_own_call(start_call, app):
    first, second = await start_call(), await start_call()
    await second.respond()
    assert (await second.get_response()).result == RESULT
    assert (first.task.done(), len(app.calls)) == (False, 1)


@pytest.mark.parametrize("store_type", ["default", "redis"])
async def test_legacy_response_at_other_replica_forwards_call(start_call, new_guard, app, request, store_type):
    settings = {"store": request.getfixturevalue("redis_server").url} if store_type == "redis" else {}
    first, second = (new_guard(**RULES, **settings) for _ in range(2))
    call = await start_call(first)
    await call.respond(guard=second)
    assert (await call.get_response()).result == RESULT
    assert len(app.calls) == 1
    await second.services.resources.aclose()


async def test_legacy_response_at_replica_with_other_store_is_logged(start_call, new_guard, app, caplog):
    call = await start_call()
    await call.respond(guard=new_guard(**RULES, store="memory"))
    assert "replicas do not share one `store`" in caplog.text
    assert not app.calls


async def test_legacy_confirmation_expires_and_withdraws_prompt(start_call, app, clock):
    call = await start_call()
    clock.shift(302)
    await call.respond()
    response = await call.get_response()
    assert response.messages[1]["params"] == {"requestId": call.prompt["id"]}
    assert response.status_and_reason == (200, "not_confirmed")
    assert "300 seconds" in response.error["message"]
    assert not app.calls


async def test_legacy_cancellation_at_other_replica_withdraws_prompt(start_call, new_guard, app):
    call, other_replica = await start_call(), new_guard(**RULES)
    await call.cancel(guard=other_replica)
    await call.respond()
    response = await call.get_response()
    assert [message["method"] for message in response.messages] == ["elicitation/create", "notifications/cancelled"]
    assert response.complete
    assert [request.method for request in app.calls] == ["notifications/cancelled"]
    await other_replica.services.resources.aclose()


async def test_legacy_cancellation_of_other_call_is_ignored(start_call, issuer):
    call = await start_call()
    for request_id in 2, "1", None, {"id": 1}, 10**30:
        await call.cancel(request_id)
    await call.cancel(token=issuer.create_token(client_id="other"))
    await call.respond()
    assert (await call.get_response()).result == RESULT


async def test_legacy_disconnect_discards_call(start_call, app):
    call = await start_call()
    call.is_disconnected.set()
    await call.respond()
    await call.get_response()
    assert not app.calls


async def test_legacy_confirmation_is_rejected_after_reload(start_call, guard, app):
    call = await start_call()
    await guard.reload(guard.policy.replace(rules=[*RULES["rules"], {"tools": ["delete"], "deny": True}]))
    await call.respond()
    assert (await call.get_response()).status_and_reason == (200, "access_changed")
    assert not app.calls


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {"url": {}}}, None])
async def test_legacy_session_without_form_elicitation_gets_no_prompt(
    start_call, open_session, app, capabilities, streams
):
    app.streams = streams
    response = await (await start_call(headers=await open_session("first", capabilities))).get_response()
    assert (len(response.messages), response.status_and_reason) == (1, (200, "cannot_confirm"))
    assert "the client did not declare form elicitation" in response.error["message"]
    assert not app.calls
    call = await start_call(headers=await open_session("second", {"elicitation": {"form": {}}}))
    assert call.prompt["method"] == "elicitation/create"


async def test_legacy_sessionless_client_is_prompted_unless_only_declared_without_elicitation(
    start_call, guard, app, issuer
):
    async def initialize(capabilities):
        await send_rpc(guard, "initialize", {"capabilities": capabilities}, legacy=True, token=issuer.create_token())

    await initialize({})
    assert (await (await start_call()).get_response()).status_and_reason == (200, "cannot_confirm")
    assert (await start_call(token=issuer.create_token(client_id="other"))).prompt["method"] == "elicitation/create"
    assert (await start_call(headers={"user-agent": "other"})).prompt["method"] == "elicitation/create"
    await initialize({"elicitation": {}})
    await initialize({})
    assert (await start_call()).prompt["method"] == "elicitation/create"
    assert {request.method for request in app.calls} == {"initialize"}


@pytest.mark.parametrize(("version", "names_version"), [("2025-06-18", False), ("2025-03-26", True), (None, True)])
async def test_legacy_error_response_names_cause(start_call, app, version, names_version):
    call = await start_call(headers={"mcp-protocol-version": version})
    await call.respond(METHOD_NOT_FOUND)
    response = await call.get_response()
    assert response.status_and_reason == (200, "cannot_confirm")
    assert ("negotiated an earlier version" in response.error["message"]) == names_version
    assert not app.calls


async def test_legacy_large_response_does_not_confirm_call(start_call, app):
    call = await start_call()
    await call.respond({"result": {"action": "accept", "content": {"text": "x" * 100_000}}})
    assert (await call.get_response()).status_and_reason == (200, "cannot_confirm")
    assert not app.calls


async def test_legacy_call_that_does_not_accept_stream_is_rejected(start_call, app):
    response = await (await start_call(headers={"accept": "application/json"})).get_response()
    assert response.status_and_reason == (200, "cannot_confirm")
    assert "Accept header" in response.error["message"]
    assert not app.calls


async def test_legacy_response_to_app_request_is_forwarded(guard, app, issuer):
    body = json.dumps({"jsonrpc": "2.0", "id": 7, "result": {"text": "mcpguard-confirm-x"}}).encode()
    await send_http(guard, body=body, token=issuer.create_token())
    assert [request.body for request in app.calls] == [body]


@pytest.mark.parametrize(
    ("app_response", "expected_message"),
    [
        (
            JSONResponse({"jsonrpc": "2.0", "id": None, "error": {"code": 1, "message": "No session"}}, 404),
            "No session",
        ),
        (Response("Bad Gateway", 502), "status 502"),
        (Response(status_code=202), "status 202"),
        (Response(gzip.compress(b""), headers={"content-encoding": "gzip"}, media_type="text/event-stream"), "200"),
    ],
)
async def test_legacy_app_failure_becomes_error_for_call(start_call, app, app_response, expected_message):
    app.handler = lambda call: app_response
    call = await start_call()
    await call.respond()
    response = await call.get_response()
    assert (response.complete, response.messages[-1]["id"]) == (True, 1)
    assert expected_message in response.error["message"]


async def test_legacy_app_exception_ends_stream_with_error(start_call, app):
    app.handler = lambda call: 1 / 0
    call = await start_call()
    await call.respond()
    with pytest.raises(ZeroDivisionError):
        await call.get_response()
    assert (call.response.complete, call.response.error["code"]) == (True, -32603)


async def test_legacy_pending_limit_is_per_user(start_call, new_guard, app, issuer):
    guard = new_guard(**RULES, store="memory")
    calls = [await start_call(guard) for _ in range(33)]
    assert (await calls[-1].get_response()).status_and_reason == (429, "too_many_confirmations")
    assert (await start_call(guard, token=issuer.create_token(sub="bob"))).prompt["method"] == "elicitation/create"
    calls[0].is_disconnected.set()
    await calls[0].get_response()
    assert (await start_call(guard)).prompt["method"] == "elicitation/create"
    assert not app.calls


@pytest.mark.parametrize("restarts", [False, True])
async def test_legacy_confirmation_fails_closed_with_store(
    start_call, new_guard, app, redis_server, monkeypatch, restarts
):
    monkeypatch.setattr("mcpguard.middleware.confirm.legacy.STORE_OUTAGE_TIMEOUT", 10 if restarts else 0)
    call = await start_call(new_guard(**RULES, store=redis_server.url))
    redis_server.stop()
    if restarts:
        redis_server.start()
    else:
        assert (await call.respond()).status_and_reason == (503, "store_unavailable")
        assert (await (await start_call(call.guard)).get_response()).status_and_reason == (503, "store_unavailable")
    assert (await call.get_response()).status_and_reason == (200, "store_unavailable")
    assert not app.calls


async def test_legacy_stream_has_keepalive_comments(start_call, monkeypatch):
    monkeypatch.setattr("mcpguard.middleware.confirm.legacy.KEEPALIVE_INTERVAL", 0)
    call = await start_call()
    await wait_until(lambda: b": keepalive" in call.response.body)
    await call.respond()
    assert (await call.get_response()).result == RESULT


@pytest.mark.parametrize(("action", "decision"), [("accept", "allowed"), ("decline", "refused"), (None, "asked")])
async def test_legacy_confirmation_audit_record_has_final_decision(start_call, new_guard, caplog, action, decision):
    caplog.set_level(logging.INFO, "mcpguard.audit")
    call = await start_call(new_guard(**RULES, audit=True))
    await (call.respond({"result": {"action": action}}) if action else call.cancel())
    await call.get_response()
    records = [json.loads(record.getMessage()) for record in caplog.records if record.name == "mcpguard.audit"]
    assert [record["decision"] for record in records if record.get("method") == "tools/call"] == [decision]
