"""Checks of the MCP endpoint itself: unexpected responses, protocol eras and cache hints."""

from ...oauth.urls import split_url
from ...wire.constants import INITIALIZED, STATELESS_VERSION
from ..connect.messages import LISTED_CAPABILITIES
from ..mcp_client import JSONObject, MCPResponse
from ..report import DiagnosticReport, append_url_hint
from .cache_status import report_cache_details
from .probe import ProbeClient


def report_unexpected_response(response: MCPResponse, url: str, report: DiagnosticReport) -> None:
    """Add an error with the likely cause of `response`, which is neither a result nor a challenge."""
    if response.http_response.next_request is not None:
        target = str(response.http_response.next_request.url)
        message = f"The server redirects to {target!r}, and many clients do not follow redirects."
        if url.startswith("https:") and target.startswith("http:"):
            fix = "Serve MCP at this URL, and configure the app to trust its proxy's X-Forwarded-Proto."
        else:
            fix = "Serve MCP at this URL, or give clients the target URL. Replace a login redirect with a 401."
        report.add_error("redirect", append_url_hint(message, [url], target), fix)
    elif response.status == 421:
        host = split_url(url).netloc
        message = f"The server returned {response}. The SDK's DNS rebinding protection rejects a public Host header."
        fix = (
            f"Pass transport_security=TransportSecuritySettings(allowed_hosts=[{host!r}]) to the SDK's app, or "
            "allowed_hosts to FastMCP's. A proxy must forward the Host header."
        )
        report.add_error("host_refused", message, fix)
    elif response.status == 403 and (origin := response.http_response.request.headers.get("origin")):
        fix = f"The app has its own allowlist. With the SDK, add {origin!r} to transport_security's allowed_origins."
        report.add_error("origin_refused", f"For the origin {origin}, the server returned {response}.", fix)
    elif response.status in (404, 405):
        fix = "Pass the endpoint's complete URL. Most end in /mcp; /sse is the older HTTP+SSE transport."
        report.add_error("not_found", f"There is no MCP endpoint at this URL: {response}.", fix)
    elif response.status >= 500:
        fix = "Check the logs of the server, and of any proxy in front of it."
        report.add_error("server_error", f"The server returned {response}.", fix)
    else:
        fix = "Check that this is a Streamable HTTP endpoint, and that it returns 401 if it requires a token."
        report.add_error("not_mcp", f"The server returned {response} instead of an MCP result.", fix)


def check_protocol_eras(stateless: MCPResponse, legacy: MCPResponse, report: DiagnosticReport) -> None:
    """Report which eras the server supports. At least one of the two responses must have a result."""
    if stateless.result is not None:
        versions = stateless.result.get("supportedVersions")
        report.add_ok("stateless", f"The server supports the stateless protocol: {versions!r:.200}.")
    else:
        message = (
            f"The server does not support {STATELESS_VERSION}, so it has no cache hints. "
            f"server/discover returned {stateless}."
        )
        report.add_warning("no_stateless", message, "Upgrade the server's SDK.")
    if legacy.result is not None:
        version = legacy.result.get("protocolVersion")
        report.add_ok("legacy", f"The server supports the legacy protocol: {version!r:.100}.")
    else:
        message = f"Legacy clients cannot connect: initialize returned {legacy}."
        report.add_warning("no_legacy", message, "Serve both eras, unless all clients support the stateless protocol.")


async def check_cache_hints(client: ProbeClient, discovery: JSONObject, report: DiagnosticReport) -> None:
    """Check `ttlMs` and `cacheScope` in the `discovery` result and in the first page of each advertised list."""
    results = {"server/discover": discovery} | await _fetch_lists(client, discovery.get("capabilities"), report)
    uncached_methods = []
    for method, result in results.items():
        ttl_ms, cache_scope = result.get("ttlMs"), result.get("cacheScope")
        if not isinstance(ttl_ms, int | float) or ttl_ms < 0 or cache_scope not in ("public", "private"):
            message = f"{method} has ttlMs {ttl_ms!r:.50} and cacheScope {cache_scope!r:.50}."
            fix = 'Send a ttlMs of at least 0, and a cacheScope of "public" or "private".'
            report.add_warning("bad_hints", message, fix)
        elif ttl_ms == 0:
            uncached_methods.append(method)
        else:
            audience = "all clients" if cache_scope == "public" else "this token only"
            report.add_ok("hints", f"{method} may be cached for {ttl_ms} ms, for {audience}.")
    if uncached_methods:
        fix = "If they rarely change, pass cache_hints to the SDK's server, or set [cache.hints] in mcpguard's policy."
        report.add_note(
            "not_cached", f"These results have ttlMs 0 and are not cached: {', '.join(uncached_methods)}.", fix
        )


async def check_legacy_caching(client: ProbeClient, report: DiagnosticReport) -> None:
    """Request the lists in a new legacy session, and report why a guard did not cache them."""
    initialization = await client.initialize_session()
    headers = initialization.get_session_headers()
    try:
        await client.send_http_request("POST", headers, {"method": INITIALIZED})
        methods = _get_list_methods((initialization.result or {}).get("capabilities"))
        responses = {method: await client.send_request(method, {}, headers) for method in methods}
    finally:
        await client.delete_session(headers)
    report_cache_details(responses, "legacy", report)


async def _fetch_lists(client: ProbeClient, capabilities: object, report: DiagnosticReport) -> dict[str, JSONObject]:
    responses = {method: await client.send_stateless_request(method) for method in _get_list_methods(capabilities)}
    report_cache_details(responses, "stateless", report)
    for method, response in responses.items():
        if response.result is None:
            message = f"The server advertises {method.partition('/')[0]}, but {method} returned {response}."
            fix = "Use a token that may list them, or stop advertising the capability."
            report.add_warning("list_failed", message, fix)
    return {method: response.result for method, response in responses.items() if response.result is not None}


def _get_list_methods(capabilities: object) -> list[str]:
    advertised = capabilities if isinstance(capabilities, dict) else {}
    return [method for method, name in LISTED_CAPABILITIES.items() if name in advertised]
