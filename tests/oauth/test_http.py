import asyncio
import gzip

import httpx2
import pytest
from starlette.responses import JSONResponse

from mcpguard.oauth.http import MAX_DOCUMENT_SIZE, FetchError, create_http_client, fetch_json
from tests.support.tls import write_certificate

URL = "https://id.example.com/keys"


async def fetch_with_handler(handler, url=URL):
    """Call `fetch_json` with a client that follows redirects, as a user-supplied client may."""
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(handler), follow_redirects=True) as http:
        return await fetch_json(http, url)


async def test_fetch_json_accepts_maximum_size():
    content = b'{"keys":[]}'.ljust(MAX_DOCUMENT_SIZE)
    assert await fetch_with_handler(lambda request: httpx2.Response(200, content=content)) == {"keys": []}


@pytest.mark.parametrize(
    ("status", "headers", "content", "expected_message"),
    [
        (302, {"location": "/elsewhere"}, b"{}", "HTTP 302"),
        (200, {"content-encoding": "gzip"}, gzip.compress(b"{}"), "compressed"),
        (200, {}, b"{}".ljust(MAX_DOCUMENT_SIZE + 1), "is over"),
        (200, {}, b"[]", "not a JSON object"),
        (200, {}, b'{"a":' * 100_000, "not a JSON object"),
    ],
    ids=["redirect", "compressed", "large", "array", "deep"],
)
async def test_fetch_json_rejects_invalid_response(status, headers, content, expected_message):
    with pytest.raises(FetchError, match=expected_message) as raised:
        await fetch_with_handler(lambda request: httpx2.Response(status, headers=headers, content=content))
    assert raised.value.status == status


async def test_fetch_json_rejects_insecure_url():
    with pytest.raises(FetchError, match="must use https"):
        await fetch_with_handler(
            lambda request: pytest.fail("The request must not be sent."), "http://id.example.com/keys"
        )


async def test_fetch_json_slow_body_times_out(monkeypatch):
    async def stream_slowly():
        for _ in range(100):
            yield b" "
            await asyncio.sleep(0.01)

    monkeypatch.setattr("mcpguard.oauth.http.REQUEST_TIMEOUT", 0.05)
    with pytest.raises(FetchError, match="TimeoutError"):
        await fetch_with_handler(lambda request: httpx2.Response(200, content=stream_slowly()))


async def test_http_client_rejects_untrusted_certificate(live_server, tmp_path):
    pem = write_certificate(tmp_path / "self_signed.pem", "127.0.0.1")
    await live_server.serve(JSONResponse({}), lifespan="off", ssl_certfile=str(pem))
    async with await create_http_client() as http:
        with pytest.raises(FetchError, match="CERTIFICATE_VERIFY_FAILED"):
            await fetch_json(http, f"https://127.0.0.1:{live_server.port}/")
