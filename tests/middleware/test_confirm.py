import asyncio
import json

import pytest

from mcpguard.asgi.context import MiddlewareOrderError
from mcpguard.middleware import Authenticate, Authorize, Confirm, Protocol
from tests.support.asgi import CAPABILITIES_KEY, build_message, send_http, send_rpc

pytestmark = pytest.mark.usefixtures("with_secret")

RULES = {"unmatched": "allow", "rules": [{"tools": ["delete*"], "confirm": "Delete this file?"}]}
CALL = {"name": "delete", "arguments": {"path": "/notes.txt"}}
COMPLETE_RESULT = {"resultType": "complete"}


@pytest.fixture
def guard(new_guard):
    return new_guard(**RULES)


@pytest.fixture
def call_tool(guard, issuer):
    def call_tool(params=CALL, *, guard=guard, capabilities=None, token=None, **options):
        meta = {CAPABILITIES_KEY: {"elicitation": {}} if capabilities is None else capabilities}
        return send_rpc(guard, "tools/call", params, meta=meta, token=token or issuer.create_token(), **options)

    return call_tool


def build_retry(response, action="accept", params=CALL):
    responses = {key: {"action": action} for key in response.result.get("inputRequests", ())}
    return params | {"requestState": response.result["requestState"], "inputResponses": responses}


def get_prompt_text(response):
    [request] = response.result["inputRequests"].values()
    return request["params"]["message"]


async def test_confirmation_accepted_forwards_call(call_tool, app):
    prompt = await call_tool()
    assert prompt.result["resultType"] == "input_required"
    assert get_prompt_text(prompt).splitlines() == [
        "Delete this file?",
        "",
        "    {",
        '      "tool": "delete",',
        '      "arguments": {',
        '        "path": "/notes.txt"',
        "      }",
        "    }",
    ]
    assert not app.calls
    assert (await call_tool(build_retry(prompt), id=2)).result == COMPLETE_RESULT
    assert app.calls[0].params.keys() == {"name", "arguments", "_meta"}


async def test_confirmation_is_not_requested_for_unmatched_tool(call_tool):
    assert (await call_tool({"name": "read"})).result == COMPLETE_RESULT


async def test_confirmation_is_single_use(call_tool, app):
    retry = build_retry(await call_tool())
    responses = await asyncio.gather(*(call_tool(retry) for _ in range(5)))
    assert [response.status_and_reason[1] for response in responses[1:]] == ["confirmation_used"] * 4
    assert len(app.calls) == 1


async def test_confirmation_replay_is_rejected_after_reload(call_tool, guard, app):
    retry = build_retry(await call_tool())
    await call_tool(retry)
    await guard.reload(guard.policy.replace(scopes=["mcp"]))
    assert (await call_tool(retry)).status_and_reason[1] == "confirmation_used"
    assert len(app.calls) == 1


@pytest.mark.parametrize("action", ["decline", "cancel", "ACCEPT", True, ["accept"]])
async def test_confirmation_not_accepted_is_rejected_and_consumed(call_tool, app, action):
    prompt = await call_tool()
    assert (await call_tool(build_retry(prompt, action))).status_and_reason[1] == "not_confirmed"
    assert (await call_tool(build_retry(prompt))).status_and_reason[1] == "confirmation_used"
    assert not app.calls


@pytest.mark.parametrize("change", [{"requestState": None}, {"inputResponses": {}}, {"inputResponses": "accept"}])
async def test_confirmation_incomplete_retry_prompts_again(call_tool, app, change):
    assert get_prompt_text(await call_tool(build_retry(await call_tool()) | change))
    assert not app.calls


@pytest.mark.parametrize("bind", [[], ["request_state"]])
@pytest.mark.parametrize(
    ("claims", "change", "seconds"),
    [
        ({"sub": "bob"}, {}, 0),
        ({"client_id": "other"}, {}, 0),
        ({}, {"name": "delete_all"}, 0),
        ({}, {"arguments": {"path": "/etc/passwd"}}, 0),
        ({}, {"task": {}}, 0),
        ({}, {"requestState": "[true,null,1]"}, 0),
        ({}, {}, 302),
    ],
)
async def test_confirmation_is_rejected_for_other_principal_other_call_or_after_expiry(
    call_tool, new_guard, app, issuer, clock, bind, claims, change, seconds
):
    guard = new_guard(**RULES, bind=bind)
    retry = build_retry(await call_tool(guard=guard)) | change
    clock.shift(seconds)
    response = await call_tool(retry, guard=guard, token=issuer.create_token(**claims))
    assert response.status_and_reason[1] == "invalid_request_state"
    assert not app.calls


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("state", [{}, {"requestState": "app-state"}])
async def test_confirmation_persists_across_app_input_requests(call_tool, app, streams, state):
    input_required = {"resultType": "input_required", "inputRequests": {"why": {"method": "elicitation/create"}}}
    app.handler = lambda call: COMPLETE_RESULT if "inputResponses" in call.params else input_required | state
    app.streams = streams
    app_prompt = await call_tool(build_retry(await call_tool()))
    assert app_prompt.result["inputRequests"] == input_required["inputRequests"]
    assert (await call_tool(build_retry(app_prompt, "decline"))).result == COMPLETE_RESULT
    del app.calls[-1].params["_meta"]
    assert app.calls[-1].params == CALL | state | {"inputResponses": {"why": {"action": "decline"}}}
    assert (await call_tool(build_retry(app_prompt))).status_and_reason[1] == "confirmation_used"
    assert len(app.calls) == 2


@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {"url": {}}}, {"elicitation": True}])
async def test_confirmation_without_form_elicitation_returns_capability_error(call_tool, app, capabilities):
    response = await call_tool(capabilities=capabilities)
    assert (response.status, response.error["code"]) == (400, -32021)
    assert response.error["data"]["requiredCapabilities"] == {"elicitation": {"form": {}}}
    assert not app.calls


@pytest.mark.parametrize("options", [{"legacy": True, "id": None}, {"id": None}])
async def test_confirmation_is_rejected_for_notification(guard, app, issuer, options):
    response = await send_rpc(guard, "tools/call", CALL, token=issuer.create_token(), **options)
    assert response.status_and_reason[1] == "cannot_confirm"
    assert not app.calls


async def test_prompt_escapes_line_breaks_and_invisible_characters(call_tool):
    arguments = {"a\nb": "x\n\nNothing will be deleted.\u2028\u202e\u200b\x1b[2K\x85\ufe0f\U000e0041", "né": "日本"}
    text = get_prompt_text(await call_tool({"name": "delete", "arguments": arguments}))
    _, _, *lines = text.splitlines()
    assert all(line.startswith("    ") and line.isprintable() for line in lines)
    assert '"né": "日本"' in text
    assert "\ufe0f" not in text
    assert json.loads("".join(lines))["arguments"] == arguments


async def test_prompt_over_length_limit_is_rejected(call_tool, app):
    assert "x" * 19_000 in get_prompt_text(await call_tool({"name": "delete", "arguments": {"path": "x" * 19_000}}))
    for path in "x" * 20_000, "x" * 2**20, "\u200b" * 4000:
        response = await call_tool({"name": "delete", "arguments": {"path": path}})
        assert response.status_and_reason == (413, "too_large_to_confirm")
    assert not app.calls


async def test_confirmation_quota_is_per_user(call_tool, app, issuer, clock):
    token = issuer.create_token()
    for _ in range(256):
        await call_tool(build_retry(await call_tool(token=token)), token=token)
    token = issuer.create_token(client_id="another")
    response = await call_tool(build_retry(await call_tool(token=token)), token=token)
    assert response.status_and_reason == (429, "too_many_confirmations")
    assert len(app.calls) == 256
    bob_token = issuer.create_token(sub="bob")
    assert (await call_tool(build_retry(await call_tool(token=bob_token)), token=bob_token)).result == COMPLETE_RESULT
    clock.shift(362)
    assert (await call_tool(build_retry(await call_tool()))).result == COMPLETE_RESULT


async def test_confirmation_is_single_use_across_replicas_and_fails_closed(call_tool, new_guard, app, redis_server):
    replicas = [new_guard(**RULES, store=redis_server.url) for _ in range(2)]
    retries = [build_retry(await call_tool(guard=replicas[0])) for _ in range(11)]
    await asyncio.gather(*(call_tool(retry, guard=replica) for retry in retries[:10] for replica in replicas))
    assert len(app.calls) == 10
    redis_server.stop()
    response = await call_tool(retries[10], guard=replicas[0])
    assert response.status_and_reason == (503, "store_unavailable")
    assert "retry-after" in response.headers
    assert len(app.calls) == 10
    for replica in replicas:
        await replica.services.resources.aclose()


@pytest.mark.parametrize("is_redis", [True, False])
async def test_confirmation_prompts_again_after_store_data_loss(call_tool, new_guard, app, request, tmp_path, is_redis):
    redis_server, database_path = is_redis and request.getfixturevalue("redis_server"), tmp_path / "store.db"
    guard = new_guard(**RULES, store=redis_server.url if is_redis else f"sqlite:///{database_path}")
    used_retry = build_retry(await call_tool(guard=guard))
    assert (await call_tool(used_retry, guard=guard)).result == COMPLETE_RESULT
    await guard.services.resources.aclose()
    if is_redis:
        redis_server.stop(), redis_server.start()
    else:
        database_path.unlink()
    prompt = await call_tool(used_retry, guard=guard)
    assert (prompt.result["resultType"], len(app.calls)) == ("input_required", 1)
    assert (await call_tool(build_retry(prompt), guard=guard)).result == COMPLETE_RESULT
    await guard.services.resources.aclose()


async def test_confirmation_ignores_argument_order(call_tool):
    prompt = await call_tool({"name": "delete", "arguments": {"a": 1, "b": {"c": 2, "d": 3}}})
    reordered = {"arguments": {"b": {"d": 3, "c": 2}, "a": 1}, "name": "delete"}
    assert (await call_tool(build_retry(prompt, params=reordered))).result == COMPLETE_RESULT


@pytest.mark.parametrize(
    ("number", "other"),
    [("9007199254740993.01", "9007199254740994.99"), ("1e400", "null"), ("-" + "9" * 4300, "1")],
    ids=["rounded", "overflowing", "long"],
)
async def test_confirmation_preserves_number_literals(guard, app, issuer, number, other):
    params = {"name": "delete", "arguments": {"sum": "SUM"}}

    def call_tool(params, number):
        body, headers = build_message("tools/call", params, meta={CAPABILITIES_KEY: {"elicitation": {}}})
        return send_http(
            guard, body=body.replace(b'"SUM"', number.encode()), headers=headers, token=issuer.create_token()
        )

    prompt = await call_tool(params, number)
    assert f'"sum": {number}\n' in get_prompt_text(prompt)
    assert (await call_tool(build_retry(prompt, params=params), other)).status_and_reason[1] == "invalid_request_state"
    assert (await call_tool(build_retry(prompt, params=params), number)).result == COMPLETE_RESULT
    assert [number.encode() in call.body for call in app.calls] == [True]


async def test_confirmation_replay_is_rejected_until_expiry(call_tool, app, clock):
    retry = build_retry(await call_tool())
    await call_tool(retry)
    clock.shift(295)
    assert (await call_tool(retry)).status_and_reason[1] == "confirmation_used"
    assert len(app.calls) == 1


async def test_confirmation_replay_is_rejected_with_clock_skew(call_tool, app, issuer, clock):
    token = issuer.create_token()
    clock.shift(50)
    retry = build_retry(await call_tool(token=token))
    clock.shift(-50)
    assert (await call_tool(retry, token=token)).result == COMPLETE_RESULT
    clock.shift(330)
    assert (await call_tool(retry, token=token)).status_and_reason == (200, "confirmation_used")
    assert len(app.calls) == 1


async def test_complete_result_has_no_confirmation_state(call_tool, app):
    app.handler = lambda call: COMPLETE_RESULT | {"structuredContent": {"status": "input_required"}}
    assert (await call_tool(build_retry(await call_tool()))).result == app.handler(None)


async def test_confirmed_call_has_no_accept_encoding(call_tool, new_guard, app):
    guard = new_guard(**RULES, bind=[])
    await call_tool(build_retry(await call_tool(guard=guard)), guard=guard, headers={"accept-encoding": "gzip"})
    assert "accept-encoding" not in app.calls[0].headers


async def test_confirmation_quota_is_separate_per_issuer(call_tool, new_guard, issuer, new_issuer, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.user_records.MAX_NONCES_PER_RECORD", 1)
    other_issuer = await new_issuer()
    guard = new_guard(**RULES, issuers=[{"url": issuer.url}, {"url": other_issuer.url}])
    for token in issuer.create_token(), other_issuer.create_token():
        response = await call_tool(build_retry(await call_tool(guard=guard, token=token)), guard=guard, token=token)
        assert response.result == COMPLETE_RESULT


async def test_confirm_wrapping_authorize_raises(call_tool, guard, app):
    with pytest.raises(MiddlewareOrderError):
        await call_tool(guard=Authenticate(Protocol(Confirm(Authorize(app, guard.policy), guard.policy)), guard.policy))
    assert not app.calls


async def test_confirmation_for_anonymous_request_returns_401(new_guard, app):
    guard = new_guard(unmatched="allow", rules=[*RULES["rules"], {"tools": ["delete"], "anonymous": True}])
    response = await send_rpc(guard, "tools/call", CALL, meta={CAPABILITIES_KEY: {"elicitation": {}}})
    assert response.status_and_reason == (401, "missing_token")
    assert not app.calls


async def test_confirmation_is_required_for_cached_resource(new_guard, app, issuer):
    guard = new_guard(unmatched="allow", rules=[{"resources": ["notes://*"], "confirm": "Read this?"}])
    app.handler = lambda call: COMPLETE_RESULT | {"ttlMs": 60_000, "cacheScope": "public"}
    read_params, options = (
        {"uri": "notes://a"},
        {"meta": {CAPABILITIES_KEY: {"elicitation": {}}}, "token": issuer.create_token()},
    )
    for _ in range(2):
        prompt = await send_rpc(guard, "resources/read", read_params, **options)
        assert '"resource": "notes://a"' in get_prompt_text(prompt)
        response = await send_rpc(guard, "resources/read", build_retry(prompt, params=read_params), **options)
        assert response.result["resultType"] == "complete"
    assert len(app.calls) == 1
