"""HTTP requests to OAuth servers, with time and size limits and without redirects to other origins."""

import asyncio
import codecs
import functools
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

import msgspec
lazy import httpx2

from .urls import get_origin, validate_secure_url

type HTTPClientFactory = Callable[[], Awaitable[httpx2.AsyncClient]]

REQUEST_TIMEOUT = 10.0
MAX_DOCUMENT_SIZE = 1024 * 1024
MAX_REDIRECTS = 3


class FetchError(Exception):
    """A request got no usable response. `status` is the HTTP status, or None if there was no response."""

    def __init__(self, url: str, detail: str, status: int | None = None) -> None:
        super().__init__(f"{url!r}: {detail}")
        self.status = status


async def create_http_client() -> httpx2.AsyncClient:
    """Return a new client for requests to OAuth servers. The caller must close it."""
    # The first call imports httpx2 and loads the trust store, which would stall other requests on the event loop.
    ssl_context = await asyncio.to_thread(get_ssl_context)
    return httpx2.AsyncClient(verify=ssl_context, timeout=REQUEST_TIMEOUT)


async def fetch_json(http: httpx2.AsyncClient, url: str, *, follow_redirects: bool = False) -> dict[str, Any]:
    """Return the JSON object at `url`. Raise `FetchError` for any other body, or a status other than 200.

    With `follow_redirects`, up to `MAX_REDIRECTS` redirects are followed within the origin of `url`.
    """
    response, body = await send_request(http, "GET", url)
    for _ in range(MAX_REDIRECTS if follow_redirects else 0):
        if (location := _get_same_origin_location(response, url)) is None:
            break
        url = location
        response, body = await send_request(http, "GET", url)
    status, document = response.status_code, decode_json_object(body)
    if status != 200:
        raise FetchError(url, f"expected HTTP 200, got HTTP {status}", status)
    if document is None:
        raise FetchError(url, "the response is not a JSON object", status)
    return document


async def request_json(
    http: httpx2.AsyncClient, method: str, url: str, **options: Any
) -> tuple[int, dict[str, Any] | None]:
    """Call `send_request`. Return the status, and the body if it is a JSON object or else None."""
    response, body = await send_request(http, method, url, **options)
    return response.status_code, decode_json_object(body)


def decode_json_object(body: bytes) -> dict[str, Any] | None:
    """Return the JSON object in `body`, or None if `body` is anything else."""
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except ValueError, RecursionError:
        return None


def _get_same_origin_location(response: httpx2.Response, url: str) -> str | None:
    with suppress(ValueError):
        location = urljoin(url, response.headers.get("location", ""))
        if response.has_redirect_location and get_origin(location) == get_origin(url):
            return location
    return None


async def send_request(
    http: httpx2.AsyncClient, method: str, url: str, *, max_size: int = MAX_DOCUMENT_SIZE, **options: Any
) -> tuple[httpx2.Response, bytes]:
    """Return the response and its body. `options` are passed to `httpx2.AsyncClient.stream`.

    Raises:
        FetchError: `url` is not secure, the request failed or exceeded `REQUEST_TIMEOUT`, or the body is compressed
            or exceeds `max_size` bytes.
    """
    # Compression is disabled, so that `max_size` also limits memory use.
    headers = {"accept": "application/json", "accept-encoding": "identity", **options.pop("headers", {})}
    body = bytearray()
    try:
        validate_secure_url(url)
        stream = http.stream(method, url, headers=headers, follow_redirects=False, **options)
        async with asyncio.timeout(REQUEST_TIMEOUT), stream as response:
            if response.headers.get("content-encoding", "identity") != "identity":
                raise FetchError(url, "the response is compressed despite Accept-Encoding", response.status_code)
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > max_size:
                    raise FetchError(url, f"the response is over {max_size} bytes", response.status_code)
    except (ValueError, TimeoutError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise FetchError(url, str(error) or type(error).__name__) from error
    return response, bytes(body)


@functools.cache
def get_ssl_context() -> ssl.SSLContext:
    """Return the shared TLS context. The first call blocks, so async code calls this in a worker thread."""
    return httpx2.create_ssl_context()
