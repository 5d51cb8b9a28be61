import asyncio
import json
import logging
import subprocess
import sys

import pytest
from starlette.responses import JSONResponse, Response

from mcpguard import Guard, PolicyError
from tests.support.asgi import CAPABILITIES_KEY, send_http, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.servers import wait_until

CALL = "tools/call", {"name": "add", "arguments": {"password": "hunter2"}}
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"


@pytest.fixture
def guard(new_guard):
    return new_guard(audit=True, public_paths=["/status"])


@pytest.fixture
def get_records(caplog):
    return lambda: [record.audit for record in caplog.records if record.name == "mcpguard.audit"]


def get_fields(record, *names):
    return tuple(record[name] for name in names)


async def test_audit_record_has_expected_fields_and_no_secrets(guard, issuer, get_records, caplog):
    token = issuer.create_token()
    await send_rpc(
        guard,
        *CALL,
        token=token,
        meta={CLIENT_INFO_KEY: {"name": "editor", "version": "2.1"}},
        query_string=b"key=hunter2",
    )
    (record,) = get_records()
    assert json.loads(caplog.messages[-1]) == record
    assert record.pop("duration_ms") > 0 and record.pop("time") > 0
    assert record == {
        "v": 1,
        "issuer": issuer.url,
        "subject": "alice",
        "client": "app",
        "client_name": None,
        "outcome": "success",
        "agent": "editor/2.1",
        "address": "127.0.0.1",
        "http_method": "POST",
        "path": "/mcp",
        "method": "tools/call",
        "name": "add",
        "protocol_version": "2026-07-28",
        "deprecated": [],
        "decision": "allowed",
        "reason": None,
        "trials": [],
        "status": 200,
        "cache": "bypass",
    }
    assert token not in caplog.text and "hunter2" not in caplog.text


async def test_audit_is_disabled_by_default(new_guard, issuer, get_records, caplog):
    caplog.set_level(logging.DEBUG)
    await send_rpc(new_guard(), *CALL, token=issuer.create_token())
    assert get_records() == []


async def test_audit_logs_one_record_per_request(guard, issuer, get_records):
    await send_rpc(guard, *CALL)
    await send_rpc(guard, *CALL, token=issuer.create_token(aud="other"))
    await send_rpc(guard, *CALL, token=issuer.create_token(), headers={"origin": "https://other.example"})
    await send_rpc(guard, *CALL, token=issuer.create_token(), headers={"mcp-name": "other"})
    await send_http(guard, "GET", "/.well-known/oauth-protected-resource")
    await send_http(guard, "GET", "/status")
    assert [get_fields(record, "decision", "reason", "status", "subject") for record in get_records()] == [
        ("refused", "missing_token", 401, None),
        ("refused", "wrong_audience", 401, None),
        ("refused", "foreign_origin", 403, None),
        ("refused", "header_mismatch", 400, "alice"),
        ("allowed", None, 200, None),
        ("allowed", None, 200, None),
    ]


async def test_audit_records_confirmation_prompt_and_dry_run_denial(new_guard, issuer, get_records, with_secret):
    rules = [{"tools": ["add"], "confirm": "Add?"}, {"tools": ["old"], "deny": True, "enforce": False}]
    guard = new_guard(audit=True, rules=rules, unmatched="allow")
    await send_rpc(guard, *CALL, token=issuer.create_token(), meta={CAPABILITIES_KEY: {"elicitation": {"form": {}}}})
    await send_rpc(guard, "tools/call", {"name": "old"}, token=issuer.create_token())
    assert [get_fields(record, "decision", "trials") for record in get_records()] == [
        ("asked", []),
        ("allowed", ["rules #2: denied"]),
    ]


async def test_audit_records_broker_requests(new_guard, get_records, with_secret):
    guard = new_guard(audit=True, resource="http://localhost/mcp", broker={"upstream": "development"})
    for body in b'{"redirect_uris": ["http://127.0.0.1/callback"]}', b"[]":
        await send_http(guard, path="/mcp/oauth/register", body=body, headers={"host": "localhost"})
    assert [get_fields(record, "decision", "deprecated") for record in get_records()] == [
        ("allowed", ["dynamic_client_registration"]),
        ("refused", ["dynamic_client_registration"]),
    ]


async def test_audit_records_cache_status(guard, app, issuer, get_records):
    app.handler, token = lambda call: {"tools": [], "ttlMs": 60_000}, issuer.create_token()
    for _ in range(2):
        await send_rpc(guard, "tools/list", token=token)
    assert [get_fields(record, "cache", "status") for record in get_records()] == [("miss", 200), ("hit", 200)]


async def test_audit_records_server_error_as_failed(guard, app, issuer, get_records):
    issuer.down = True
    await send_rpc(guard, *CALL, token=issuer.create_token())
    app.handler = lambda call: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await send_http(guard, "GET", "/status")
    assert [get_fields(record, "decision", "status") for record in get_records()] == [("failed", 503), ("failed", None)]
    assert get_records()[1]["reason"] == "exception"


async def test_audit_records_cancelled_request(guard, app, issuer, get_records):
    app.handler = lambda call: asyncio.Future()
    request_task = asyncio.create_task(send_rpc(guard, *CALL, token=issuer.create_token()))
    await wait_until(lambda: app.calls)
    request_task.cancel()
    await asyncio.wait([request_task])
    assert get_fields(*get_records(), "name", "decision", "status") == ("add", "allowed", None)


async def test_audit_line_is_printable_and_bounded(guard, issuer, caplog):
    name = 'a\n{"v":1}\u2028\x85\x1b[2J\u202e%s' + "x" * 100_000
    await send_rpc(guard, "tools/call", {"name": name}, legacy=True, token=issuer.create_token())
    line = caplog.messages[-1]
    assert line.isprintable() and len(line) < 1000
    assert json.loads(line)["name"] == name[:300]


async def test_audit_truncates_client_controlled_fields(guard, issuer, get_records):
    long_text, options = "1" * 1000, {"legacy": True, "token": issuer.create_token()}
    initialize_params = {"protocolVersion": long_text, "clientInfo": {"name": long_text, "version": long_text}}
    await send_rpc(guard, "initialize", initialize_params, **options)
    await send_rpc(
        guard,
        long_text,
        path=f"/{long_text}",
        headers={"user-agent": long_text, "mcp-protocol-version": long_text},
        **options,
    )
    assert get_fields(get_records()[0], "agent", "protocol_version") == (
        f"{long_text[:300]}/{long_text[:300]}",
        long_text[:300],
    )
    assert [len(text) for text in get_fields(get_records()[1], "method", "path", "agent", "protocol_version")] == [
        300
    ] * 4


async def test_audit_records_disconnect_before_body_as_abandoned(guard, app, issuer, get_records):
    async def receive_disconnect():
        return {"type": "http.disconnect"}

    await send_rpc(lambda scope, _, send: guard(scope, receive_disconnect, send), *CALL, token=issuer.create_token())
    assert get_fields(*get_records(), "decision", "status") == ("abandoned", None)
    assert app.calls == []


async def test_audit_records_receive_error_as_failed(guard, issuer, get_records):
    async def raise_os_error():
        raise OSError

    with pytest.raises(OSError):
        await send_rpc(lambda scope, _, send: guard(scope, raise_os_error, send), *CALL, token=issuer.create_token())
    assert get_fields(*get_records(), "decision", "reason") == ("failed", "exception")


@pytest.mark.parametrize(
    ("method", "options", "features"),
    [
        ("tools/list", {"meta": {CAPABILITIES_KEY: {"roots": {}, "elicitation": {}}}}, ["roots"]),
        ("tools/list", {"meta": {CAPABILITIES_KEY: {"sampling": {"context": {}}}}}, ["sampling", "include_context"]),
        ("tools/list", {"meta": {"io.modelcontextprotocol/logLevel": "info"}}, ["logging"]),
        ("logging/setLevel", {"legacy": True}, ["logging"]),
        ("notifications/roots/list_changed", {"legacy": True, "id": None}, ["roots"]),
        ("initialize", {"legacy": True, "params": {"capabilities": {"sampling": {}}}}, ["sampling"]),
        ("initialize", {"legacy": True, "params": {"capabilities": 1, "clientInfo": [], "protocolVersion": 1}}, []),
        ("ping", {"legacy": True, "path": "/messages/", "query_string": b"session_id=1"}, ["http_sse"]),
    ],
)
async def test_audit_lists_deprecated_features(guard, app, issuer, get_records, method, options, features):
    app.handler = lambda call: Response(status_code=202)
    await send_rpc(guard, method, token=issuer.create_token(), **options)
    assert get_records()[0]["deprecated"] == features


async def test_audit_records_legacy_client_version_and_agent(guard, issuer, get_records):
    initialize_params = {"protocolVersion": "2025-03-26", "clientInfo": {"name": "old", "version": "1"}}
    await send_rpc(
        guard,
        "initialize",
        initialize_params,
        legacy=True,
        token=issuer.create_token(),
        headers={"mcp-protocol-version": None},
    )
    await send_rpc(guard, "ping", legacy=True, token=issuer.create_token(), headers={"user-agent": "node"})
    assert [get_fields(record, "protocol_version", "agent") for record in get_records()] == [
        ("2025-03-26", "old/1"),
        ("2025-11-25", "node"),
    ]


def test_audit_logs_to_stderr_without_logging_configuration():
    program = """
import asyncio, sys, mcpguard
from tests.support.asgi import RecordingApp, send_rpc
guard = mcpguard.Guard(RecordingApp(), resource="https://a.example", issuer="https://b.example", audit=True)
asyncio.run(send_rpc(guard, "ping"))
assert "opentelemetry" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(process.stderr)["reason"] == "missing_token"


async def test_audit_records_unanswered_post_on_public_path_as_allowed(issuer, get_records):
    async def return_without_response(scope, receive, send):
        pass

    guard = Guard(return_without_response, resource=RESOURCE, issuer=issuer.url, audit=True, public_paths=["/status"])
    await send_http(guard, "POST", "/status")
    assert get_fields(*get_records(), "decision", "status") == ("allowed", None)


async def test_audit_and_log_redact_resource_uri(new_guard, issuer, get_records, caplog):
    rules = [{"resources": ["postgres:*"], "deny": True}, {"resources": ["*"], "deny": True, "enforce": False}]
    guard = new_guard(audit=True, unmatched="allow", rules=rules)
    for uri in "postgres://app:hunter2@db/orders", "https://files.example.com/a?signature=hunter2":
        await send_rpc(guard, "resources/read", {"uri": uri}, token=issuer.create_token())
    names = [record["name"] for record in get_records()]
    assert names == ["postgres://***@db/orders", "https://files.example.com/a?signature=***"]
    assert all(repr(name) in caplog.text for name in names)
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        ({"content": [], "structuredContent": {"isError": True}}, "success"),
        ({"content": [], "isError": True}, "tool_error"),
        ({"resultType": "input_required", "inputRequests": {}}, "input_required"),
        ({"resultType": "task", "taskId": "1"}, "task"),
        (JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": ""}}), "protocol_error"),
        (Response(status_code=202), None),
    ],
)
async def test_audit_records_tool_outcome(guard, app, issuer, get_records, streams, response, outcome):
    app.handler, app.streams = lambda call: response, streams
    await send_rpc(guard, *CALL, token=issuer.create_token())
    assert get_fields(*get_records(), "decision", "outcome") == ("allowed", outcome)


async def test_audit_records_only_chosen_claims_and_arguments(new_guard, issuer, get_records, caplog):
    guard = new_guard(audit=True, audit_claims=["email", "org.id"], audit_arguments={"get_*": ["id", "url", "tags"]})
    token = issuer.create_token(email="alice@example.com", phone="hunter2", client_name="Editor")
    arguments = {"id": 7, "url": "db://a:hunter2@db", "tags": [["hunter2"], *["x" * 1000] * 100], "key": "hunter2"}
    for name in "get_order", "delete_order":
        await send_rpc(guard, "tools/call", {"name": name, "arguments": arguments}, token=token)
    first, second = get_records()
    assert get_fields(first, "client_name", "claims") == ("Editor", {"email": "alice@example.com", "org.id": None})
    assert first["arguments"] == {"id": 7, "url": "db://***@db", "tags": ["...", *["x" * 300] * 19]}
    assert second["arguments"] == {}
    assert "hunter2" not in caplog.text


async def test_audit_claims_without_audit_is_rejected(new_guard):
    with pytest.raises(PolicyError, match="without audit = true"):
        new_guard(audit_claims=["email"])


def test_audit_with_unread_stderr_serves_requests_and_exits():
    program = """
import asyncio, mcpguard
from tests.support.asgi import RecordingApp, send_rpc
guard = mcpguard.Guard(RecordingApp(), resource="https://a.example", issuer="https://b.example", audit=True)
async def send_requests():
    return {(await send_rpc(guard, "ping", headers={"authorization": "Basic a"})).status for _ in range(1000)}
print(asyncio.run(send_requests()))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
        assert process.stdout.read() == b"{401}\n"
