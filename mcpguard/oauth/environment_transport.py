"""An HTTP transport that uses the proxies in the environment."""

import urllib.request

import httpx2

from .._utils.loop_local import LoopLocal
from .http import get_ssl_context


class EnvironmentTransport(httpx2.AsyncBaseTransport):
    """A transport that honors `HTTPS_PROXY` and related variables, which httpx2 ignores once it is given a transport.

    The inner transports are created on first use, because loading the trust store takes longer than many cache hits.
    Each event loop has its own.
    """

    def __init__(self) -> None:
        self._proxies = urllib.request.getproxies()
        self._transports = LoopLocal(dict[str | None, httpx2.AsyncHTTPTransport])

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = self._proxies.get(request.url.scheme) or self._proxies.get("all")
        # Match `NO_PROXY` against the Host header, because the URL's hostname may have been replaced by an address.
        if proxy and urllib.request.proxy_bypass(request.headers.get("host", request.url.netloc.decode())):
            proxy = None
        transports = self._transports.get_value()
        if proxy not in transports:
            proxy_url = f"http://{proxy}" if proxy and "://" not in proxy else proxy
            transports[proxy] = httpx2.AsyncHTTPTransport(proxy=proxy_url, verify=get_ssl_context())
        return await transports[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in (self._transports.pop_value() or {}).values():
            await transport.aclose()
