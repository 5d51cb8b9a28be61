import gzip
import json

import pytest
from starlette.responses import Response

from tests.support.asgi import build_message, send_http, send_rpc
from tests.support.secret import FIRST_SECRET, SECOND_SECRET

pytestmark = pytest.mark.usefixtures("with_secret")

CALL = {"name": "book", "arguments": {"seat": "1A", "day": 3}}
INPUT_REQUIRED = {"resultType": "input_required", "requestState": "step-é"}


@pytest.fixture(autouse=True)
def input_required_app(app):
    app.handler = lambda call: {"resultType": "complete"} if "requestState" in call.params else INPUT_REQUIRED


async def fetch_request_state(guard, token, method="tools/call", params=CALL):
    return (await send_rpc(guard, method, params, token=token)).result["requestState"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("method", "params"), [("tools/call", CALL), ("prompts/get", CALL), ("resources/read", {"uri": "a://b"})]
)
async def test_request_state_is_unsealed_on_any_replica(new_guard, app, issuer, streams, method, params):
    app.streams = streams
    state = await fetch_request_state(new_guard(), issuer.create_token(), method, params)
    assert "step" not in state
    retry = params | {"requestState": state, "inputResponses": {"a": {"action": "accept"}}}
    response = await send_rpc(new_guard(), method, retry, id=2, meta={"progressToken": 2}, token=issuer.create_token())
    assert response.result == {"resultType": "complete"}
    assert app.calls[-1].params["requestState"] == "step-é"
    assert app.calls[-1].params["inputResponses"] == retry["inputResponses"]
    assert app.calls[-1].headers["content-length"] == str(len(app.calls[-1].body))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("claims", "method", "change"),
    [
        ({"sub": "bob"}, "tools/call", {}),
        ({"client_id": "other"}, "tools/call", {}),
        ({}, "prompts/get", {}),
        ({}, "tools/call", {"name": "cancel"}),
        ({}, "tools/call", {"arguments": {"seat": "1B", "day": 3}}),
        ({}, "tools/call", {"requestState": "step-é"}),
        ({}, "tools/call", {"requestState": ""}),
        ({}, "tools/call", {"requestState": {"step": 1}}),
    ],
)
async def test_request_state_is_rejected_for_other_principal_or_request(
    guard, app, issuer, legacy, claims, method, change
):
    retry = CALL | {"requestState": await fetch_request_state(guard, issuer.create_token())} | change
    response = await send_rpc(guard, method, retry, legacy=legacy, token=issuer.create_token(**claims))
    assert (response.error["code"], response.error["data"]["reason"]) == (-32602, "invalid_request_state")
    assert len(app.calls) == 1


async def test_request_state_survives_secret_rotation_and_expires_after_one_hour(new_guard, issuer, clock, use_secrets):
    retry = CALL | {"requestState": await fetch_request_state(new_guard(), issuer.create_token())}
    use_secrets(SECOND_SECRET, FIRST_SECRET)
    clock.shift(3590)
    assert (await send_rpc(new_guard(), "tools/call", retry, token=issuer.create_token())).result
    clock.shift(20)
    response = await send_rpc(new_guard(), "tools/call", retry, token=issuer.create_token())
    assert response.status_and_reason[1] == "invalid_request_state"


async def test_anonymous_request_state_is_valid_after_login(new_guard, issuer):
    guard = new_guard(unmatched="deny", rules=[{"tools": ["book"], "anonymous": True}])
    retry = CALL | {"requestState": await fetch_request_state(guard, None)}
    response = await send_rpc(guard, "tools/call", retry | {"arguments": {}})
    assert response.status_and_reason[1] == "invalid_request_state"
    response = await send_rpc(guard, "tools/call", retry, token=issuer.create_token())
    assert response.result == {"resultType": "complete"}


async def test_request_state_unsealing_preserves_number_literals(guard, app, issuer):
    async def call_tool(**extra_params):
        body, headers = build_message("tools/call", {"name": "pay", "arguments": {"sums": "SUMS"}} | extra_params)
        return await send_http(
            guard, body=body.replace(b'"SUMS"', number_literals), headers=headers, token=issuer.create_token()
        )

    number_literals = b"[1.10,0.12345678901234567890123,123456789012345678901234567890,1e400,-%b]" % (b"9" * 4300)
    await call_tool(requestState=(await call_tool()).result["requestState"])
    assert len(app.calls) == 2
    assert number_literals in app.calls[-1].body


async def test_request_state_is_sealed_when_client_accepts_gzip(guard, app, issuer):
    def handle_call(call):
        body = json.dumps({"jsonrpc": "2.0", "id": call.id, "result": INPUT_REQUIRED}).encode()
        if "accept-encoding" in call.headers:
            return Response(gzip.compress(body), 200, {"content-encoding": "gzip"}, "application/json")
        return Response(body, media_type="application/json")

    app.handler = handle_call
    response = await send_rpc(
        guard, "tools/call", CALL, token=issuer.create_token(), headers={"accept-encoding": "gzip"}
    )
    assert "step" not in response.result["requestState"]


async def test_structured_content_is_not_sealed(guard, app, issuer):
    result = {"structuredContent": {"requestState": "mine", "taskId": "mine", "task": {"taskId": "mine"}}}
    app.handler = lambda call: result
    assert (await send_rpc(guard, "tools/call", CALL, token=issuer.create_token())).result == result


async def test_request_state_is_not_sealed_when_binding_is_disabled(new_guard, issuer):
    assert await fetch_request_state(new_guard(bind=["tasks"]), issuer.create_token()) == "step-é"
