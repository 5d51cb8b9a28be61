import itertools
import json

import pytest
from starlette.responses import Response

from tests.support.asgi import build_event_stream, build_notification, encode_event, send_http, send_rpc
from tests.support.secret import FIRST_SECRET, SECOND_SECRET

pytestmark = pytest.mark.usefixtures("with_secret")

RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"
LISTEN, ACKNOWLEDGED = "subscriptions/listen", "notifications/subscriptions/acknowledged"


def build_task(task_id):
    return {"taskId": task_id, "status": "working", "ttlMs": None}


def build_related_meta(task_id):
    return {"_meta": {RELATED_TASK_KEY: {"taskId": task_id}}}


@pytest.fixture(autouse=True)
def unprotected_app(app):
    """Make `app` issue sequential task ids, list every task to every principal, and stream `app.events`."""
    numbers, tasks = itertools.count(1), []

    def handle_call(call):
        if call.method in (None, LISTEN):
            return build_event_stream(map(encode_event, app.events))
        if call.method == "tools/call":
            tasks.append(build_task(f"raw-{next(numbers)}"))
            return {"task": tasks[-1]} if "task" in call.params else {"resultType": "task", **tasks[-1]}
        if call.method == "tasks/list":
            return {"tasks": tasks, "nextCursor": "more"}
        if call.method == "tasks/result":
            return {"content": [], **build_related_meta(call.params["taskId"])}
        return build_task(call.params["taskId"]) if "taskId" in call.params else {}

    app.handler, app.events = handle_call, []


async def start_task(guard, token, legacy=False):
    if legacy:
        response = await send_rpc(guard, "tools/call", {"name": "slow", "task": {}}, legacy=True, token=token)
        return response.result["task"]["taskId"]
    return (await send_rpc(guard, "tools/call", {"name": "slow"}, token=token)).result["taskId"]


async def list_task_ids(guard, token):
    return [item["taskId"] for item in (await send_rpc(guard, "tasks/list", legacy=True, token=token)).result["tasks"]]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("legacy", [False, True])
async def test_task_id_is_stable_across_replicas_and_secret_rotation(
    new_guard, app, issuer, use_secrets, legacy, streams
):
    app.streams = streams
    task_id = await start_task(new_guard(), issuer.create_token(), legacy)
    assert "raw" not in task_id
    for secrets in [FIRST_SECRET], [SECOND_SECRET, FIRST_SECRET]:
        use_secrets(*secrets)
        response = await send_rpc(
            new_guard(), "tasks/get", {"taskId": task_id}, legacy=legacy, token=issuer.create_token()
        )
        assert response.result == build_task(task_id)
        assert app.calls[-1].params["taskId"] == "raw-1"
        assert app.calls[-1].headers.get("mcp-name") == (None if legacy else "raw-1")


@pytest.mark.parametrize(
    ("legacy", "method", "build_params"),
    [
        *((False, f"tasks/{verb}", build_task) for verb in ("get", "update", "cancel")),
        *((True, f"tasks/{verb}", build_task) for verb in ("get", "result", "cancel")),
        *((legacy, "tools/list", build_related_meta) for legacy in (False, True)),
    ],
)
async def test_task_of_other_principal_is_unknown(guard, app, issuer, legacy, method, build_params):
    def send_request(task_id, **claims):
        params = build_params(task_id)
        return send_rpc(
            guard, method, params, meta=params.get("_meta"), legacy=legacy, token=issuer.create_token(**claims)
        )

    task_id = await start_task(guard, issuer.create_token(), legacy)
    unknown = await send_request("unknown")
    assert (unknown.error["code"], unknown.error["data"]["reason"]) == (-32602, "unknown_task")
    for response in (
        await send_request(task_id, sub="bob"),
        await send_request(task_id, client_id="other"),
        await send_request("raw-1"),
    ):
        assert (response.status, response.body) == (unknown.status, unknown.body)
    assert len(app.calls) == 1


async def test_related_task_id_is_unsealed_and_resealed(guard, app, issuer):
    task_id = await start_task(guard, issuer.create_token(), legacy=True)
    response = await send_rpc(
        guard,
        "tasks/result",
        {"taskId": task_id},
        meta=build_related_meta(task_id)["_meta"],
        legacy=True,
        token=issuer.create_token(),
    )
    assert app.calls[-1].params == {"taskId": "raw-1", **build_related_meta("raw-1")}
    assert response.result == {"content": [], **build_related_meta(task_id)}


async def test_client_response_keeps_related_task_only_for_owner(guard, app, issuer):
    task_id = await start_task(guard, issuer.create_token(), legacy=True)
    for sent_value, claims, expected in (
        (task_id, {}, build_related_meta("raw-1")),
        (task_id, {"sub": "bob"}, {"_meta": {}}),
        ("raw-1", {}, {"_meta": {}}),
    ):
        body = json.dumps({"jsonrpc": "2.0", "id": 7, "result": build_related_meta(sent_value)}).encode()
        await send_http(guard, body=body, token=issuer.create_token(**claims))
        assert json.loads(app.calls[-1].body) == {"jsonrpc": "2.0", "id": 7, "result": expected}


async def test_subscription_receives_only_requested_tasks(guard, app, issuer):
    task_id = await start_task(guard, issuer.create_token())
    app.events = [
        build_notification(ACKNOWLEDGED, notifications={"taskIds": ["raw-1", "raw-2"]}),
        build_notification("notifications/tasks", **build_task("raw-2")),
        build_notification("notifications/tasks", **build_task("raw-1"), result=build_related_meta("raw-1")),
    ]
    response = await send_rpc(guard, LISTEN, {"notifications": {"taskIds": [task_id]}}, token=issuer.create_token())
    assert app.calls[-1].params["notifications"] == {"taskIds": ["raw-1"]}
    assert response.messages == [
        build_notification(ACKNOWLEDGED, notifications={"taskIds": [task_id]}),
        build_notification("notifications/tasks", **build_task(task_id), result=build_related_meta(task_id)),
    ]


@pytest.mark.parametrize(
    ("build_filter", "reason"),
    [
        (lambda task_id: {"taskIds": [task_id]}, "unknown_task"),
        (lambda task_id: {"taskIds": [1]}, "unknown_task"),
        (lambda task_id: {"taskIds": "raw-1"}, "invalid_params"),
        (lambda task_id: {"taskIds": [task_id] * 1001}, "invalid_params"),
        (lambda task_id: {"task_ids": ["raw-1"]}, "ambiguous_key"),
    ],
)
async def test_subscription_rejects_unowned_or_malformed_task_ids(guard, app, issuer, build_filter, reason):
    task_id = await start_task(guard, issuer.create_token())
    response = await send_rpc(
        guard, LISTEN, {"notifications": build_filter(task_id)}, token=issuer.create_token(sub="bob")
    )
    assert response.status_and_reason[1] == reason
    assert len(app.calls) == 1


async def test_task_list_contains_only_principals_tasks(guard, issuer):
    first, bob_task_id, second = [
        await start_task(guard, issuer.create_token(sub=sub), legacy=True) for sub in ("alice", "bob", "alice")
    ]
    assert await list_task_ids(guard, issuer.create_token()) == [first, second]
    assert await list_task_ids(guard, issuer.create_token(sub="bob")) == [bob_task_id]
    assert await list_task_ids(guard, issuer.create_token(sub="carol")) == []


async def test_task_registry_limit_is_per_user(guard, issuer):
    bob_task_id, token = await start_task(guard, issuer.create_token(sub="bob"), legacy=True), issuer.create_token()
    task_ids = [await start_task(guard, token, legacy=True) for _ in range(101)]
    assert await list_task_ids(guard, token) == task_ids[1:]
    assert await list_task_ids(guard, issuer.create_token(sub="bob")) == [bob_task_id]
    response = await send_rpc(guard, "tasks/get", {"taskId": task_ids[0]}, legacy=True, token=token)
    assert response.result == build_task(task_ids[0])


async def test_task_list_unparsable_response_is_blocked(guard, app, issuer):
    app.handler = lambda call: Response(b"raw-1", media_type="text/plain")
    response = await send_rpc(guard, "tasks/list", legacy=True, token=issuer.create_token())
    assert response.status_and_reason == (502, "unreadable_answer")


async def test_task_list_requires_shared_store_but_polling_does_not(new_guard, issuer, redis_server, use_secrets):
    first_replica = new_guard(store=redis_server.url)
    task_id = await start_task(first_replica, issuer.create_token(), legacy=True)
    use_secrets(SECOND_SECRET, FIRST_SECRET)
    second_replica = new_guard(store=redis_server.url)
    assert await list_task_ids(second_replica, issuer.create_token()) == [task_id]
    redis_server.stop()
    response = await send_rpc(second_replica, "tasks/list", legacy=True, token=issuer.create_token())
    assert response.status_and_reason == (503, "store_unavailable")
    task_id = await start_task(second_replica, issuer.create_token(), legacy=True)
    response = await send_rpc(
        second_replica, "tasks/get", {"taskId": task_id}, legacy=True, token=issuer.create_token()
    )
    assert response.result == build_task(task_id)
    for guard in first_replica, second_replica:
        await guard.services.resources.aclose()


async def test_anonymous_task_is_unlisted_and_valid_after_login(new_guard, issuer):
    guard = new_guard(unmatched="deny", rules=[{"tools": ["slow"], "anonymous": True}])
    task_id = await start_task(guard, None, legacy=True)
    assert await list_task_ids(guard, None) == []
    for token in None, issuer.create_token():
        response = await send_rpc(guard, "tasks/get", {"taskId": task_id}, legacy=True, token=token)
        assert response.result == build_task(task_id)


async def test_legacy_stream_omits_other_principals_tasks(guard, app, issuer):
    def build_events(task_id):
        return [
            build_notification("notifications/tasks/status", **build_task(task_id)),
            build_notification("notifications/message", data="hello", **build_related_meta(task_id)),
            {"jsonrpc": "2.0", "id": 1, "result": {"tasks": [build_task(task_id)]}},
        ]

    task_id = await start_task(guard, issuer.create_token(), legacy=True)
    app.events = build_events("raw-1")
    assert (await send_http(guard, "GET", token=issuer.create_token())).messages == build_events(task_id)
    response = await send_http(guard, "GET", token=issuer.create_token(sub="bob"))
    assert response.messages == [
        build_notification("notifications/message", data="hello", _meta={}),
        {"jsonrpc": "2.0", "id": 1, "result": {"tasks": []}},
    ]


async def test_resumed_stream_seals_task_ids(guard, app, issuer):
    def build_events(task_id):
        return [
            {"jsonrpc": "2.0", "id": 1, "result": {"task": build_task(task_id)}},
            {"jsonrpc": "2.0", "id": 2, "result": build_task(task_id)},
            {"jsonrpc": "2.0", "id": 3, "result": build_related_meta(task_id)},
            {"jsonrpc": "2.0", "id": 0, "method": "elicitation/create", "params": build_related_meta(task_id)},
            {
                "jsonrpc": "2.0",
                "id": 1,
                "method": "tasks/get",
                "params": {"taskId": "own", **build_related_meta("own")},
            },
        ]

    app.events = build_events("raw-9")
    response = await send_http(guard, "GET", token=issuer.create_token(), headers={"last-event-id": "1"})
    task_id = response.messages[0]["result"]["task"]["taskId"]
    assert response.messages == build_events(task_id)
    await send_rpc(guard, "tasks/get", {"taskId": task_id}, legacy=True, token=issuer.create_token())
    assert app.calls[-1].params["taskId"] == "raw-9"


async def test_task_id_is_not_sealed_when_binding_is_disabled(new_guard, issuer):
    assert await start_task(new_guard(bind=["request_state"]), issuer.create_token()) == "raw-1"


async def test_task_without_secret_is_bound_on_every_worker(new_guard, app, issuer, use_secrets):
    use_secrets()
    params = {"taskId": await start_task(new_guard(), issuer.create_token())}
    response = await send_rpc(new_guard(), "tasks/get", params, token=issuer.create_token(sub="bob"))
    assert (response.status_and_reason[1], len(app.calls)) == ("unknown_task", 1)
    await send_rpc(new_guard(), "tasks/get", params, token=issuer.create_token())
    assert app.calls[1].params["taskId"] == "raw-1"


async def test_task_registry_shares_user_record_but_isolates_clients(new_guard, issuer, monkeypatch):
    monkeypatch.setattr("mcpguard.middleware.bind.task_registry.MAX_USERS", 2)
    guard = new_guard()
    tokens = [*(issuer.create_token(client_id=client) for client in "abc"), issuer.create_token(sub="bob")]
    ids = [await start_task(guard, token, legacy=True) for token in tokens]
    assert [await list_task_ids(guard, token) for token in tokens] == [[task_id] for task_id in ids]


async def test_task_list_reseals_ids_after_secret_is_retired(guard, issuer, use_secrets):
    await start_task(guard, issuer.create_token(), legacy=True)
    use_secrets(SECOND_SECRET)
    await guard.reload(guard.policy)
    [task_id] = await list_task_ids(guard, issuer.create_token())
    response = await send_rpc(guard, "tasks/get", {"taskId": task_id}, legacy=True, token=issuer.create_token())
    assert response.result == build_task(task_id)


@pytest.mark.parametrize("json_value", [b"-" + b"9" * 4400, rb'"half an emoji \ud83d"'])
@pytest.mark.parametrize("method", ["GET", "tasks/list", LISTEN])
async def test_task_filter_handles_unusual_json(guard, app, issuer, json_value, method):
    alice_task = build_task("raw-1") | {"extra": "VALUE"}
    messages = (
        {"jsonrpc": "2.0", "id": 1, "result": {"tasks": [alice_task]}},
        build_notification("notifications/tasks", **alice_task),
    )
    sent_value = {"GET": messages, "tasks/list": messages[:1], LISTEN: messages[1:]}[method]
    app.handler = lambda call: build_event_stream(
        encode_event(message).replace(b'"VALUE"', json_value) for message in sent_value
    )
    bob_token = issuer.create_token(sub="bob")
    if method == "GET":
        response = await send_http(guard, "GET", token=bob_token)
    else:
        response = await send_rpc(guard, method, legacy=method != LISTEN, token=bob_token)
    assert response.status == 200
    assert b"working" not in response.body


async def test_sealed_session_id_is_not_valid_task_id(guard, app, issuer):
    app.headers["mcp-session-id"] = "raw-1"
    session = (await send_rpc(guard, "initialize", legacy=True, token=issuer.create_token())).headers["mcp-session-id"]
    response = await send_rpc(guard, "tasks/get", {"taskId": session}, token=issuer.create_token())
    assert response.status_and_reason[1] == "unknown_task"
    assert len(app.calls) == 1


@pytest.mark.parametrize(
    "meta", [{RELATED_TASK_KEY.upper(): {"taskId": "raw-1"}}, {RELATED_TASK_KEY: {"task_id": "raw-1"}}]
)
async def test_client_response_rejects_ambiguous_related_task_key(guard, app, issuer, meta):
    body = json.dumps({"jsonrpc": "2.0", "id": 7, "result": {"_meta": meta}}).encode()
    assert (await send_http(guard, body=body, token=issuer.create_token())).status_and_reason == (400, "ambiguous_key")
    assert not app.calls


async def test_task_status_omits_unowned_related_task(guard, app, issuer):
    task_id = await start_task(guard, issuer.create_token())
    app.events = [build_notification("notifications/tasks", **build_task("raw-1"), result=build_related_meta("raw-2"))]
    response = await send_rpc(guard, LISTEN, {"notifications": {"taskIds": [task_id]}}, token=issuer.create_token())
    assert response.messages == [build_notification("notifications/tasks", **build_task(task_id), result={"_meta": {}})]


async def test_task_result_related_id_is_sealed(guard, app, issuer):
    task_id = await start_task(guard, issuer.create_token())
    app.handler = lambda call: build_task("raw-1") | {"result": build_related_meta("raw-1")}
    response = await send_rpc(guard, "tasks/get", {"taskId": task_id}, token=issuer.create_token())
    assert response.result == build_task(task_id) | {"result": build_related_meta(task_id)}


async def test_task_id_in_non_task_result_is_not_sealed(guard, app, issuer):
    app.handler = lambda call: {"resultType": "complete", "taskId": "raw-1"}
    assert await start_task(guard, issuer.create_token()) == "raw-1"
