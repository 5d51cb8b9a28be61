"""Event stream handling in the MCP client that `call` and `doctor` share."""

import gzip
import json

import httpx2
import pytest

from mcpguard.cli import mcp_client
from mcpguard.cli.doctor import probe
from mcpguard.cli.doctor.probe import ProbeClient
from mcpguard.cli.mcp_client import MCPClient, MCPClientError

URL = "https://mcp.example.com/mcp"
RESULT = {"id": 1, "result": {"text": "é"}}
NOTIFICATION = {"method": "notifications/progress"}


def encode_events(*messages):
    return "".join(f"data: {json.dumps(message, ensure_ascii=False)}\n\n" for message in messages).encode()


def create_client(body, headers=frozendict(), client_class=MCPClient):
    """Return a client whose mock server responds with the event stream `body`, and the list of its requests."""
    requests = []

    def handle_request(request):
        requests.append(request)
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream", **headers}, stream=httpx2.ByteStream(body)
        )

    return client_class(httpx2.AsyncClient(transport=httpx2.MockTransport(handle_request)), URL), requests


async def test_client_skips_events_before_its_result():
    client, _ = create_client(encode_events(NOTIFICATION, {"id": 7, "result": {}}, [], RESULT, NOTIFICATION))
    assert (await client.send_stateless_request("tools/list")).result == RESULT["result"]


async def test_client_decodes_stream_as_utf8_despite_bom_and_charset():
    headers = {"content-type": "text/event-stream; charset=latin-1"}
    client, _ = create_client(b"\xef\xbb\xbf" + encode_events(RESULT), headers)
    assert (await client.send_stateless_request("tools/list")).result == RESULT["result"]


async def test_client_responds_to_server_requests_in_session():
    body = encode_events({"id": "a", "method": "ping"}, {"id": "b", "method": "roots/list"}, RESULT)
    client, requests = create_client(body, {"mcp-session-id": "session"})
    await client.initialize_session()
    ping_response, roots_response = (json.loads(request.content) for request in requests[1:])
    assert ping_response == {"jsonrpc": "2.0", "id": "a", "result": {}}
    assert (roots_response["id"], roots_response["error"]["code"]) == ("b", -32601)
    assert [request.headers.get("mcp-session-id") for request in requests] == [None, "session", "session"]


async def test_client_limits_each_event_but_not_the_stream(monkeypatch):
    monkeypatch.setattr(mcp_client, "MAX_MESSAGE_SIZE", 100)
    client, _ = create_client(encode_events(*[NOTIFICATION] * 10, RESULT))
    assert (await client.send_stateless_request("tools/list")).is_final
    client, _ = create_client(encode_events("x" * 100, RESULT))
    with pytest.raises(MCPClientError, match="over 100 bytes"):
        await client.send_stateless_request("tools/list")


async def test_probe_client_limits_the_whole_stream(monkeypatch):
    monkeypatch.setattr(probe, "MAX_RESPONSE_SIZE", 100)
    client, _ = create_client(encode_events(*[NOTIFICATION] * 10, RESULT), client_class=ProbeClient)
    with pytest.raises(MCPClientError, match="over 100 bytes"):
        await client.probe_stateless()


async def test_probe_client_does_not_decompress():
    client, _ = create_client(gzip.compress(encode_events(RESULT)), {"content-encoding": "gzip"}, ProbeClient)
    assert (await client.probe_stateless()).result is None


async def test_probe_client_ignores_server_requests():
    client, requests = create_client(encode_events({"id": "a", "method": "ping"}, RESULT), client_class=ProbeClient)
    assert (await client.probe_stateless()).is_final
    assert len(requests) == 1
