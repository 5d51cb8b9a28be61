"""Detection of an upstream that has only the HTTP+SSE transport (2024-11-05), which cannot be proxied."""

import asyncio
import re

import httpx2

PROBE_TIMEOUT = 2
MAX_PROBED_SIZE = 4096

_has_endpoint_event = re.compile(rb"(?m)^event: ?endpoint\r?$").search


async def is_sse_only_server(url: str, headers: dict[str, str]) -> bool:
    """Return True if `url` rejects a POST, and its GET stream starts with an `endpoint` event.

    A server that cannot be reached counts as False, because it may only be starting later than the proxy.
    """
    ping = {"jsonrpc": "2.0", "id": "mcpguard", "method": "ping"}
    headers = {"accept": "application/json, text/event-stream", "accept-encoding": "identity"} | headers
    received = b""
    try:
        async with (
            asyncio.timeout(PROBE_TIMEOUT),
            httpx2.AsyncClient(headers=headers, trust_env=False, verify=url.startswith("https:")) as client,
        ):
            async with client.stream("POST", url, json=ping) as response:
                if response.status_code not in (404, 405):
                    return False
            async with client.stream("GET", url) as response:
                async for chunk in response.aiter_raw():
                    received += chunk
                    if _has_endpoint_event(received) or len(received) > MAX_PROBED_SIZE:
                        break
    except TimeoutError, ValueError, httpx2.HTTPError, httpx2.InvalidURL:
        return False
    return bool(_has_endpoint_event(received))
