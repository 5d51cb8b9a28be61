import asyncio
import base64
import contextlib
import gc
import gzip
import json
import tracemalloc

import httpx2
import pytest
from mcp.server import MCPServer
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response

from mcpguard import Guard
from mcpguard.proxy import Proxy
from tests.support.asgi import (
    RecordedResponse,
    build_event_stream,
    build_message,
    build_notification,
    encode_event,
    send_http,
    send_rpc,
)
from tests.support.issuer import RESOURCE
from tests.support.servers import wait_until
from tests.support.tls import write_certificate

CALL = "tools/call", {"name": "add"}
NO_CONTENT_TYPE = {"content-type": None}


def get_log_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "mcpguard"]


@pytest.fixture
async def new_gateway(issuer):
    """Return a factory for a guard around `Proxy(url, **options)`. Its `policy` argument adds policy keys."""
    async with contextlib.AsyncExitStack() as proxies:

        def create_gateway(url, policy=None, **options):
            proxy = Proxy(url, **options)
            proxies.push_async_callback(proxy.aclose)
            paths = {"public_paths": ["/open/*"], "token_paths": ["/files/*"]}
            return Guard(proxy, resource=RESOURCE, issuer=issuer.url, **paths | (policy or {}))

        yield create_gateway


@pytest.fixture
async def upstream(live_server, app):
    await live_server.serve(app, lifespan="off")
    return f"{live_server.url}/tenants/a/mcp"


@pytest.fixture
def gateway(new_gateway, upstream):
    return new_gateway(upstream)


@pytest.fixture
async def start_raw_upstream():
    """Return a function that starts a TCP server, which calls `write_response(writer)` for each request.

    The function returns the server's URL and the list of request heads received.
    """
    async with contextlib.AsyncExitStack() as servers:

        async def start_server(write_response):
            request_heads = []

            async def handle_connection(reader, writer):
                with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                    while not writer.is_closing():
                        request_heads.append(await reader.readuntil(b"\r\n\r\n"))
                        write_response(writer)

            server = await asyncio.start_server(handle_connection, "127.0.0.1")
            servers.callback(server.close)
            return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp", request_heads

        yield start_server


@pytest.mark.parametrize("streams", [False, True])
async def test_proxy_forwards_request_and_response_unchanged(gateway, app, issuer, streams):
    app.streams, app.handler = streams, lambda call: {"echo": call.params["arguments"]}
    params = {"name": "add", "arguments": {"text": "zoë" + "." * 2_000_000}}
    response = await send_rpc(gateway, "tools/call", params, token=issuer.create_token())
    assert response.result == {"echo": params["arguments"]}
    assert app.calls[0].body == build_message("tools/call", params)[0]
    assert app.calls[0].headers["mcp-name"] == "add"


async def test_proxy_does_not_forward_rejected_request(gateway, app):
    assert (await send_rpc(gateway, *CALL)).status_and_reason == (401, "missing_token")
    assert app.calls == []


async def test_proxy_without_guard_rejects_mcp_message(gateway, app):
    assert (await send_rpc(gateway.app, *CALL)).status_and_reason == (403, "not_the_endpoint")
    assert app.calls == []


async def test_proxy_replaces_client_credentials_with_configured_headers(new_gateway, upstream, app, issuer):
    token = issuer.create_token()
    client_headers = {"cookie": "a=secret", "proxy-authorization": "Basic secret", "x-api-key": "secret"}
    await send_rpc(new_gateway(upstream), *CALL, token=token, headers=client_headers | {"x-api-key": None})
    configured_headers = {"Authorization": "Bearer configured", "X-Api-Key": "configured"}
    await send_rpc(new_gateway(upstream, headers=configured_headers), *CALL, token=token, headers=client_headers)
    await send_http(new_gateway(upstream), "GET", "/open/a", token=token, headers={"dpop": "secret"})
    assert [call.headers.getlist("authorization") for call in app.calls] == [[], ["Bearer configured"], []]
    assert app.calls[1].headers.getlist("x-api-key") == ["configured"]
    for call in app.calls:
        assert "secret" not in str(call.scope["headers"]) and token not in str(call.scope["headers"])


async def test_configured_header_cannot_be_shadowed_by_name_variant(new_gateway, upstream, app, issuer):
    gateway = new_gateway(upstream, headers={"X_Tenant": "configured"})
    await send_rpc(gateway, *CALL, token=issuer.create_token(), headers={"x-tenant": "forged", "x_tenant": "forged"})
    assert app.calls[0].headers["x_tenant"] == "configured" and "forged" not in str(app.calls[0].headers.raw)


FORGED_HEADERS = {
    "mcpguard-subject": "forged",
    "mcpguard_subject": "forged",
    "mcpguard.scopes": "forged",
    "mcpguard-claims": "forged",
    "x-forwarded-user": "forged",
    "x_forwarded_for": "forged",
    "x-forwarded-for": "forged",
    "x-forwarded-host": "forged",
    "x-forwarded-proto": "forged",
    "x-original-url": "/forged",
    "x-rewrite-url": "/forged",
    "forwarded": "for=forged",
    "x-real-ip": "forged",
    "x-method-override": "forged",
    "x-http-method-override": "forged",
    "mcp_session_id": "forged",
    "connection": "mcpguard-subject, mcpguard-scopes, mcp-name, content-type",
}


async def test_identity_headers_cannot_be_forged_or_removed(gateway, app, issuer):
    await send_rpc(gateway, *CALL, token=issuer.create_token(scope="mcp b a"), headers=FORGED_HEADERS)
    headers = app.calls[0].headers
    assert {name: value for name, value in headers.items() if name.startswith("mcpguard")} == {
        "mcpguard-issuer": issuer.url,
        "mcpguard-subject": "alice",
        "mcpguard-client": "app",
        "mcpguard-scopes": "a b mcp",
    }
    assert "forged" not in str(headers.raw)
    assert (headers["mcp-name"], headers["x-forwarded-for"]) == ("add", "127.0.0.1")
    assert headers["content-type"] == "application/json"


async def test_public_path_has_no_identity_headers(gateway, app):
    await send_http(gateway, "GET", "/open/status", headers=FORGED_HEADERS | {"mcp-session-id": "forged"})
    assert "forged" not in str(app.calls[0].headers.raw) and "mcpguard" not in str(app.calls[0].headers.raw)


async def test_unvalidated_origin_is_forwarded(gateway, app):
    await send_http(gateway, "GET", "/open/status", headers={"origin": "https://other.example.com"})
    assert app.calls[0].headers["origin"] == "https://other.example.com"


async def test_websocket_on_public_path_is_rejected(gateway, app):
    sent = asyncio.Queue()
    await gateway({"type": "websocket", "path": "/open/socket", "headers": []}, None, sent.put)
    assert sent.get_nowait() == {"type": "websocket.close", "code": 1008, "reason": "not_http"}
    assert app.calls == []


async def test_upstream_specific_response_headers_are_removed(gateway, app, issuer):
    app.headers = {"www-authenticate": "Basic", "proxy-authenticate": "Basic", "alt-svc": 'h2=":3000"', "server": "a"}
    response = await send_rpc(gateway, *CALL, token=issuer.create_token())
    assert response.status == 200 and not set(app.headers) & set(response.headers)


@pytest.mark.parametrize("subject", ["a\r\nmcpguard-scopes: admin", "zoë", " padded ", "=?base64?YWRtaW4=?="])
async def test_identity_headers_encode_unsafe_claim_values(new_gateway, upstream, app, issuer, subject):
    token = issuer.create_token(sub=subject, nickname=subject, salary=1)
    await send_rpc(new_gateway(upstream, claims=["nickname", "absent"]), *CALL, token=token)

    def decode_value(value):
        return base64.b64decode(value[9:-2]).decode() if value.startswith("=?base64?") else value

    headers = app.calls[0].headers
    assert decode_value(headers["mcpguard-subject"]) == subject
    assert json.loads(decode_value(headers["mcpguard-claims"])) == {"nickname": subject}
    assert headers.getlist("mcpguard-scopes") == ["mcp"]


async def test_hop_by_hop_headers_are_removed(gateway, app, issuer):
    app.headers = {"connection": "x-down", "x-down": "1", "keep-alive": "timeout=5", "x-kept": "1"}
    hop_by_hop_headers = {
        "connection": "X-Up",
        "x-up": "1",
        "te": "trailers",
        "upgrade": "h2c",
        "expect": "100-continue",
    }
    response = await send_rpc(
        gateway, *CALL, token=issuer.create_token(), headers=hop_by_hop_headers | {"mcp-param-a_b": "1"}
    )
    assert not set(hop_by_hop_headers) & set(app.calls[0].headers)
    assert app.calls[0].headers["mcp-param-a_b"] == "1"
    assert set(app.headers) & set(response.headers) == {"x-kept"}


async def test_connection_header_cannot_remove_cache_vary_header(new_gateway, upstream, app, issuer):
    app.handler = lambda call: {"tenant": call.headers.get("x-tenant"), "ttlMs": 9000, "cacheScope": "public"}
    gateway = new_gateway(upstream, {"cache": {"vary": ["x-tenant"]}})
    await send_rpc(
        gateway, "tools/list", token=issuer.create_token(), headers={"x-tenant": "a", "connection": "x-tenant"}
    )
    response = await send_rpc(gateway, "tools/list", token=issuer.create_token(sub="bob"), headers={"x-tenant": "a"})
    assert response.result["tenant"] == "a"


async def test_non_ascii_header_is_rejected(gateway, app, issuer):
    response = await send_rpc(gateway, *CALL, token=issuer.create_token(), headers={"x-note": "\xff"})
    assert response.status_and_reason == (400, "unreadable_header")
    assert app.calls == []


async def test_cookie_and_cookie2_headers_are_removed(gateway, app, issuer):
    await send_rpc(gateway, "ping", token=issuer.create_token(), headers={"cookie": "a=1", "cookie2": "$Version=1"})
    assert not {"cookie", "cookie2"} & set(app.calls[0].headers)


async def test_upstream_cookies_are_not_stored_or_forwarded(new_gateway, upstream, app, issuer):
    # Use a host name, because a cookie jar ignores cookies from an IP address.
    gateway = new_gateway(upstream.replace("127.0.0.1", "localhost"))
    app.headers = {"set-cookie": "session=alice; Path=/"}
    assert "set-cookie" not in (await send_rpc(gateway, *CALL, token=issuer.create_token())).headers
    await send_rpc(gateway, *CALL, token=issuer.create_token(sub="bob"))
    assert "cookie" not in app.calls[1].headers


@pytest.mark.parametrize(
    "path", ["/mcp/", "/tenants/b/mcp", "/mcp/../admin", "//other/x", "/open/../admin", "/open/%2e"]
)
async def test_request_path_cannot_change_upstream_path(gateway, app, issuer, path):
    await send_rpc(gateway, *CALL, path=path, token=issuer.create_token())
    assert app.calls[0].scope["raw_path"] == b"/tenants/a/mcp"


async def test_query_is_forwarded_unless_upstream_url_has_query(new_gateway, upstream, app, issuer):
    for url in upstream, f"{upstream}?tenant=a":
        await send_rpc(new_gateway(url), *CALL, token=issuer.create_token(), query_string=b"tenant=b&x=%2F+")
    assert [call.scope["query_string"] for call in app.calls] == [b"tenant=b&x=%2F+", b"tenant=a"]


async def test_token_path_streams_upload_to_same_path(gateway, app, issuer):
    headers = {"content-type": "text/csv", "transfer-encoding": "chunked"}
    await send_http(
        gateway, "PUT", "/files/a b?#.csv", body=[b"1,", b"2,", b"3"], token=issuer.create_token(), headers=headers
    )
    call = app.calls[0]
    assert (call.scope["path"], call.body) == ("/files/a b?#.csv", b"1,2,3")
    assert call.headers["mcpguard-subject"] == "alice"


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        (build_message(*CALL, legacy=True)[0], (403, "not_the_endpoint")),
        (b'[{"JSON\\u0072pc": "2.0"}]', (403, "not_the_endpoint")),
        (b"\xef\xbb\xbf" + build_message(*CALL)[0], (400, "invalid_json")),
        (build_message(*CALL)[0].decode().encode("utf-16"), (400, "invalid_json")),
        (b'{"id": 1, "method": "tools/call"}', (403, "not_the_endpoint")),
        ([b"", b" \n", b"{", b' "jsonrpc": "2.0"}'], (403, "not_the_endpoint")),
    ],
)
@pytest.mark.parametrize("content_type", ["Application/JSON; charset=UTF-8", "text/plain", None])
async def test_public_path_rejects_jsonrpc_message(gateway, app, body, content_type, expected_error):
    headers = {"content-type": content_type, "transfer-encoding": "chunked"}
    response = await send_http(gateway, "POST", "/open/hook", body=body, headers=headers)
    assert response.status_and_reason == expected_error
    assert app.calls == []
    assert (await send_http(gateway, "POST", "/open/hook", body=b'{"method": "card"}', headers=headers)).status == 200


async def test_public_path_rejects_json_over_size_limit(gateway, app):
    response = await send_http(gateway, "POST", "/open/hook", body=[b'"', b"." * 4 * 2**20, b'"'])
    assert response.status_and_reason == (413, "body_too_large")
    assert app.calls == []


@pytest.mark.parametrize("charset", ["utf-7", "utf-8; charset=utf-7"])
async def test_public_path_rejects_json_in_other_charset(gateway, app, charset):
    headers = {"content-type": f"application/json; charset={charset}"}
    response = await send_http(gateway, "POST", "/open/hook", body=b'{"+AGo-sonrpc": "2.0"}', headers=headers)
    assert response.status_and_reason == (415, "unsupported_content_type")
    assert app.calls == []


async def test_public_path_rejects_compressed_body(gateway, app):
    body, headers = gzip.compress(build_message(*CALL)[0]), NO_CONTENT_TYPE | {"content-encoding": "gzip"}
    response = await send_http(gateway, "POST", "/open/hook", body=body, headers=headers)
    assert response.status_and_reason == (415, "encoded_body")
    assert app.calls == []


@pytest.mark.parametrize("chunks", [[b"a=1&", b"b" * 5_000_000], [b" ", b"[section]"], [b""]])
async def test_public_path_forwards_non_json_body_unchanged(gateway, app, chunks):
    headers = {"content-type": "text/plain", "transfer-encoding": "chunked"}
    await send_http(gateway, "POST", "/open/hook", body=chunks, headers=headers)
    assert app.calls[0].body == b"".join(chunks)


@pytest.mark.parametrize(
    ("status", "headers"), [(401, {}), (407, {}), (421, {}), (403, {"www-authenticate": 'Bearer scope="x"'})]
)
async def test_upstream_rejection_of_proxy_returns_502_without_challenge(gateway, app, issuer, status, headers):
    app.handler = lambda call: Response(status_code=status, headers=headers)
    response = await send_rpc(gateway, *CALL, token=issuer.create_token())
    assert response.status_and_reason == (502, "upstream_refused")
    assert "www-authenticate" not in response.headers


@pytest.mark.parametrize("status", [202, 403, 404, 500])
async def test_other_upstream_status_is_forwarded(gateway, app, issuer, status):
    app.handler = lambda call: PlainTextResponse("unchanged", status)
    response = await send_rpc(gateway, *CALL, token=issuer.create_token())
    assert (response.status, response.body) == (status, b"unchanged")


@pytest.mark.parametrize(("status", "headers"), [(201, {"location": "/created"}), (300, {})])
async def test_non_redirect_response_is_forwarded(gateway, app, issuer, status, headers):
    app.handler = lambda call: JSONResponse({}, status, headers)
    assert (await send_rpc(gateway, "ping", token=issuer.create_token())).status == status


async def test_upstream_redirect_is_not_followed(gateway, live_server, app, issuer, caplog):
    app.handler = lambda call: RedirectResponse(f"{live_server.url}//open/b?key=secret")
    assert (await send_rpc(gateway, *CALL, token=issuer.create_token())).status_and_reason == (502, "upstream_redirect")
    assert f"{live_server.url}//open/b" in caplog.text and "key=secret" not in "".join(get_log_messages(caplog))
    response = await send_http(gateway, "GET", "/open/a", headers=NO_CONTENT_TYPE)
    assert (response.status, response.headers["location"]) == (307, "/open/b?key=secret")
    assert len(app.calls) == 2


async def test_upstream_redirect_with_forwarded_scheme_is_within_upstream(gateway, live_server, app, issuer, caplog):
    location = live_server.url.replace("http:", "https:") + "/open/b"
    app.handler = lambda call: RedirectResponse(location)
    assert (await send_rpc(gateway, *CALL, token=issuer.create_token())).status_and_reason == (502, "upstream_redirect")
    assert f"location='{live_server.url}/open/b'" in caplog.text
    response = await send_http(gateway, "GET", "/open/a", headers=NO_CONTENT_TYPE)
    assert (response.status, response.headers["location"]) == (307, "/open/b")


async def test_compression_is_not_requested_or_decoded(gateway, app, issuer):
    compressed = gzip.compress(b"0" * 10_000_000)
    app.handler = lambda call: Response(compressed, headers={"content-encoding": "gzip"})
    response = await send_rpc(gateway, *CALL, token=issuer.create_token(), headers={"accept-encoding": "gzip"})
    assert "accept-encoding" not in app.calls[0].headers
    assert (response.body, response.headers["content-encoding"]) == (compressed, "gzip")


async def test_unreachable_upstream_returns_502_without_its_address(new_gateway, live_server, issuer):
    response = await send_rpc(new_gateway(live_server.url), *CALL, id=7, token=issuer.create_token())
    assert response.status_and_reason == (502, "upstream_unreachable")
    assert response.messages[0]["id"] == 7 and str(live_server.port).encode() not in response.body


TRUNCATED_RESPONSE = b'HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 99\r\n\r\n{"jsonrpc":'


@pytest.mark.parametrize("raw_response", [b"", TRUNCATED_RESPONSE])
async def test_upstream_read_timeout_returns_504(new_gateway, start_raw_upstream, issuer, raw_response):
    url, request_heads = await start_raw_upstream(lambda writer: writer.write(raw_response))
    response = await send_rpc(new_gateway(url, timeout=0.2), *CALL, token=issuer.create_token())
    assert response.status_and_reason == (504, "upstream_timeout")
    assert len(request_heads) == 1


@pytest.mark.parametrize(
    "raw_response", [b"", TRUNCATED_RESPONSE, b"not HTTP\r\n\r\n", b"HTTP/1.1 999 Odd\r\ncontent-length: 0\r\n\r\n"]
)
async def test_truncated_or_malformed_response_returns_502(new_gateway, start_raw_upstream, issuer, raw_response):
    url, request_heads = await start_raw_upstream(lambda writer: (writer.write(raw_response), writer.close()))
    response = await send_rpc(new_gateway(url), *CALL, token=issuer.create_token())
    assert response.status_and_reason == (502, "upstream_failed")
    assert len(request_heads) == 1


async def test_upstream_error_log_omits_query_and_response(new_gateway, start_raw_upstream, issuer, caplog):
    url, _ = await start_raw_upstream(lambda writer: writer.write(b"secret\r\n\r\n"))
    await send_rpc(new_gateway(f"{url}?key=secret"), *CALL, token=issuer.create_token())
    (line,) = get_log_messages(caplog)
    assert "upstream_failed" in line and "secret" not in line


async def test_large_response_is_streamed(new_gateway, start_raw_upstream, issuer):
    response_head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 9000000\r\n\r\n"
    url, _ = await start_raw_upstream(lambda writer: writer.write(response_head + b" " * 2_000_000))
    response = await send_http(new_gateway(url, timeout=0.5), "GET", "/open/large")
    assert (response.status, response.complete, len(response.body)) == (200, False, 2_000_000)


async def test_truncated_stream_is_left_incomplete(new_gateway, start_raw_upstream, issuer):
    response_head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    url, _ = await start_raw_upstream(lambda writer: writer.write(response_head))
    response = await send_rpc(new_gateway(url, timeout=0.2), *CALL, token=issuer.create_token())
    assert (response.status, response.complete) == (200, False)


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
async def test_request_is_not_retried_when_reused_connection_fails(new_gateway, start_raw_upstream, issuer, method):
    def respond_once(writer):
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n") if len(request_heads) == 1 else writer.close()

    url, request_heads = await start_raw_upstream(respond_once)
    gateway, token = new_gateway(url), issuer.create_token()
    assert (await send_http(gateway, "GET", token=token)).status == 204
    response = await (
        send_rpc(gateway, *CALL, token=token) if method == "POST" else send_http(gateway, method, token=token)
    )
    assert response.status_and_reason == (502, "upstream_failed")
    assert len(request_heads) == 2


async def test_subscription_is_streamed_without_read_timeout(new_gateway, upstream, app, issuer):
    resume = asyncio.Event()

    async def generate_events():
        yield encode_event(build_notification("notifications/one"))
        await resume.wait()
        yield encode_event(build_notification("notifications/two"))

    app.handler, response = lambda call: build_event_stream(generate_events()), RecordedResponse()
    gateway = new_gateway(upstream, timeout=0.5)
    listen_task = asyncio.create_task(
        send_rpc(gateway, "subscriptions/listen", token=issuer.create_token(), reply=response)
    )
    await wait_until(lambda: b"notifications/one" in response.body)
    await asyncio.sleep(0.7)
    resume.set()
    await listen_task
    assert response.complete and len(response.messages) == 2


@pytest.mark.parametrize("stage", ["upload", "waiting", "streaming"])
async def test_client_disconnect_cancels_upstream_request(new_gateway, new_live_server, issuer, stage):
    received = []

    async def slow_app(scope, receive, send):
        received.append(await receive())
        if stage == "streaming":
            await send({"type": "http.response.start", "status": 200, "headers": []})
        received.append(await receive())

    upstream_server = await new_live_server().serve(slow_app, lifespan="off")
    gateway_server = await new_live_server().serve(new_gateway(upstream_server.url))
    body, headers = build_message(*CALL)
    headers |= {"authorization": f"Bearer {issuer.create_token()}", "content-type": "application/json"}

    async def generate_incomplete_body():
        yield b"part"
        await asyncio.Future()

    async with httpx2.AsyncClient(base_url=gateway_server.url) as client:
        is_upload = stage == "upload"
        request = (
            client.put("/open/a", content=generate_incomplete_body())
            if is_upload
            else client.post("/mcp", content=body, headers=headers)
        )
        request_task = asyncio.create_task(request)
        await wait_until(lambda: received)
        request_task.cancel()
        await asyncio.wait([request_task])
    await wait_until(lambda: len(received) == 2)
    assert received[1] == {"type": "http.disconnect"}


async def test_proxy_passes_sdk_dns_rebinding_protection(new_gateway, live_server, issuer):
    server = MCPServer("upstream")
    server.tool(name="add")(lambda: "sum")
    await live_server.serve(server.streamable_http_app())
    body, headers = build_message(*CALL)
    async with httpx2.AsyncClient() as client:
        direct = await client.post(
            f"{live_server.url}/mcp", json=json.loads(body), headers=headers | {"host": "mcp.example.com"}
        )
    assert direct.status_code == 421

    origin = {"origin": "https://mcp.example.com"}
    response = await send_rpc(new_gateway(f"{live_server.url}/mcp"), *CALL, token=issuer.create_token(), headers=origin)
    assert response.result["content"][0]["text"] == "sum"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"claims": "email"}, r"write \['email'\]"),
        ({"timeout": 0}, "seconds above 0"),
        ({"timeout": "60s"}, "seconds above 0"),
        ({"headers": {"x-key": "hunter2\n"}}, "x-key must be one line"),
        ({"headers": {"x-key": None}}, "x-key must be one line"),
        ({"headers": {"Content-Length": "1"}}, "set by the proxy"),
        ({"headers": {"x-key: hunter2": ""}}, "a header's name"),
    ],
)
def test_proxy_constructor_rejects_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message) as raised:
        Proxy("http://127.0.0.1:1/mcp", **options)
    assert "hunter2" not in str(raised.value)


async def test_client_disconnect_sends_no_response_and_logs_nothing(new_gateway, live_server, issuer, caplog):
    arrived = asyncio.Event()

    async def unresponsive_app(scope, receive, send):
        await receive()
        arrived.set()
        await receive()

    async def disconnecting_client(scope, receive, send):
        unread = [await receive()]

        async def receive_then_disconnect():
            if unread:
                return unread.pop()
            await arrived.wait()
            return {"type": "http.disconnect"}

        await gateway(scope, receive_then_disconnect, send)

    await live_server.serve(unresponsive_app, lifespan="off")
    gateway = new_gateway(live_server.url)
    assert (await send_rpc(disconnecting_client, *CALL, token=issuer.create_token())).status is None
    assert get_log_messages(caplog) == []


async def test_proxy_sends_public_address_from_resource(gateway, app, issuer):
    await send_rpc(gateway, *CALL, token=issuer.create_token(), headers={"host": "other.example.com"})
    await send_http(gateway, "GET", "/open/file")
    addresses = [(call.headers["x-forwarded-proto"], call.headers["x-forwarded-host"]) for call in app.calls]
    assert addresses == [("https", "mcp.example.com")] * 2


async def test_upstream_405_to_post_returns_502_and_logs_fix(gateway, app, issuer, caplog):
    app.handler = lambda call: Response(status_code=405)
    assert (await send_rpc(gateway, *CALL, token=issuer.create_token())).status_and_reason == (502, "upstream_refused")
    assert "HTTP+SSE" in caplog.text
    assert (await send_http(gateway, "GET", token=issuer.create_token())).status == 405


@pytest.mark.parametrize(
    ("method", "raw_response", "expected_body"),
    [
        ("GET", b"HTTP/1.0 200 OK\r\n\r\nbody", b"body"),
        ("GET", b"HTTP/1.1 103 Early Hints\r\nx-a: 1\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\na", b"a"),
        ("GET", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\nx-a: 1\r\n\r\n", b"a"),
        ("HEAD", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", b""),
    ],
)
async def test_proxy_reads_each_response_framing(new_gateway, start_raw_upstream, method, raw_response, expected_body):
    url, _ = await start_raw_upstream(lambda writer: (writer.write(raw_response), writer.close()))
    response = await send_http(new_gateway(url), method, "/open/a")
    assert (response.status, response.body, response.complete) == (200, expected_body, True)
    assert "x-a" not in response.headers


@pytest.mark.parametrize(
    "raw_response",
    [
        b"HTTP/1.1 200 OK\r\nx-large: " + b"a" * 500_000,
        b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n",
    ],
    ids=["large head", "upgrade", "ambiguous length"],
)
async def test_unusable_response_head_returns_502(new_gateway, start_raw_upstream, raw_response):
    url, _ = await start_raw_upstream(lambda writer: writer.write(raw_response))
    assert (await send_http(new_gateway(url), "GET", "/open/a")).status_and_reason == (502, "upstream_failed")


@pytest.mark.parametrize("is_delayed", [False, True])
async def test_surplus_response_never_reaches_next_request(new_gateway, start_raw_upstream, is_delayed):
    head, writers = b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\n", []

    def write_responses(writer):
        writers.append(writer)
        writer.write(head + b"own" + (b"" if is_delayed else head + b"bad"))

    gateway = new_gateway((await start_raw_upstream(write_responses))[0])
    assert (await send_http(gateway, "GET", "/open/a")).body == b"own"
    if is_delayed:
        writers[0].write(head + b"bad")
    await wait_until(writers[0].is_closing)
    assert (await send_http(gateway, "GET", "/open/a")).body == b"own"


async def test_response_before_end_of_upload_closes_connection(new_gateway, start_raw_upstream):
    writers = []

    def reject_upload(writer):
        writers.append(writer)
        writer.write(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")

    gateway = new_gateway((await start_raw_upstream(reject_upload))[0])
    headers = {"content-type": "text/csv", "content-length": "100"}
    for _ in range(2):
        assert (await send_http(gateway, "PUT", "/open/a", body=b"part", headers=headers)).status == 413
    assert writers[0] is not writers[1]


@pytest.mark.parametrize(
    ("host", "is_trusted", "expected_status"),
    [("127.0.0.1", True, 200), ("127.0.0.1", False, 502), ("localhost", True, 502)],
)
async def test_https_upstream_needs_valid_certificate(
    new_gateway, live_server, app, tmp_path, monkeypatch, host, is_trusted, expected_status
):
    certificate = write_certificate(tmp_path / "server.pem", host)
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    await live_server.serve(app, lifespan="off", ssl_certfile=certificate)
    response = await send_http(new_gateway(live_server.url.replace("http:", "https:")), "GET", "/open/a")
    assert (response.status, len(app.calls)) == (expected_status, expected_status == 200)


async def test_proxy_works_with_new_event_loop_per_request(upstream):
    proxy = Proxy(upstream)
    for _ in range(3):
        assert (await asyncio.to_thread(asyncio.run, send_http(proxy, "GET", "/open/a"))).status == 200


async def test_finished_bodies_are_freed_without_garbage_collection(gateway, app, issuer):
    app.handler = lambda call: app.calls.clear() or {"text": "." * 900_000}
    params, token = {"name": "add", "arguments": {"text": "." * 900_000}}, issuer.create_token()
    await send_rpc(gateway, "tools/call", params, token=token)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            await send_rpc(gateway, "tools/call", params, token=token)
        retained_size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert retained_size < 8_000_000


async def test_connection_closed_while_client_reads_slowly_is_not_reused(
    new_gateway, start_raw_upstream, issuer, monkeypatch
):
    monkeypatch.setattr("mcpguard.proxy.connection.MAX_UNREAD_SIZE", 0)
    monkeypatch.setattr("mcpguard.proxy.pool.KEEPALIVE_TIMEOUT", 0.05)

    def respond_and_close(writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nbody")
        writer.close()

    async def slow_client(scope, receive, send):
        async def send_after_delay(message):
            await asyncio.sleep(0.1)
            await send(message)

        await gateway(scope, receive, send_after_delay)

    gateway = new_gateway((await start_raw_upstream(respond_and_close))[0])
    responses = [await send_http(client, "GET", "/open/file") for client in (slow_client, gateway)]
    assert [(response.status, response.body) for response in responses] == [(200, b"body")] * 2
