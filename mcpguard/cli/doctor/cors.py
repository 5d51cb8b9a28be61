"""Checks of whether a browser client on a given origin can connect."""

from ...wire.headers import parse_header_list
from ..mcp_client import MCPResponse
from ..report import DiagnosticReport, FindingLevel
from .probe import ProbeClient

DEFAULT_ORIGIN = "http://localhost:6274"
"""The origin of the MCP Inspector."""

_REQUEST_HEADERS = ("authorization", "content-type", "mcp-method", "mcp-name", "mcp-protocol-version", "mcp-session-id")


async def check_cors(
    client: ProbeClient, metadata_client: ProbeClient | None, required_origin: str | None, report: DiagnosticReport
) -> None:
    """Check the CORS headers of the endpoint and of its resource metadata. Neither client may have a token.

    A server need not support browsers, so the findings are errors only if `required_origin` is set.
    """
    origin = required_origin or DEFAULT_ORIGIN
    level: FindingLevel = "error" if required_origin else "warning"
    preflight_headers = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": ",".join(_REQUEST_HEADERS),
    }
    preflight = await client.send_http_request("OPTIONS", preflight_headers)
    if not preflight.http_response.is_success or not _allows_origin(preflight, origin):
        _report_failed_preflight(preflight, origin, report, "error" if required_origin else "note")
        return

    initial_finding_count = len(report.findings)
    if missing_headers := _find_disallowed_headers(preflight):
        message = f"The preflight does not allow the headers {', '.join(missing_headers)}."
        report.add_finding(level, "cors_headers", message, "Add them to Access-Control-Allow-Headers.")
    response = await client.probe_stateless({"origin": origin})
    exposed_headers = _parse_header_names(response, "access-control-expose-headers")
    if not _allows_origin(response, origin):
        message = f"A browser cannot read the response to a POST (HTTP {response.status})."
        fix = "Wrap the authentication middleware in the CORS middleware, so that errors get CORS headers too."
        report.add_finding(level, "cors_answer", message, fix)
    elif response.status == 401 and exposed_headers.isdisjoint({"www-authenticate", "*"}):
        fix = "Add WWW-Authenticate to Access-Control-Expose-Headers."
        report.add_finding(level, "cors_challenge", "A browser client cannot read the challenge.", fix)
    if metadata_client:
        metadata_response = await metadata_client.send_http_request("GET", {"origin": origin})
        if not _allows_origin(metadata_response, origin):
            fix = "Send Access-Control-Allow-Origin on the well-known route too."
            report.add_finding(level, "cors_metadata", "A browser cannot read the resource metadata.", fix)
    if len(report.findings) == initial_finding_count:
        report.add_ok("cors", f"CORS lets a browser client on {origin} start to connect.")


def _report_failed_preflight(
    preflight: MCPResponse, origin: str, report: DiagnosticReport, level: FindingLevel
) -> None:
    if preflight.status == 401:
        fix = "Respond to preflight requests before authentication: browsers send them without a token."
    else:
        fix = "If they need to, allow that origin (in mcpguard, under `origins`). Pass --origin to check another."
    message = f"Browser clients on {origin} cannot connect: the preflight returned HTTP {preflight.status}"
    message += ", without Access-Control-Allow-Origin." if preflight.http_response.is_success else "."
    report.add_finding(level, "cors_closed", message, fix)


def _find_disallowed_headers(preflight: MCPResponse) -> list[str]:
    allowed_headers = _parse_header_names(preflight, "access-control-allow-headers")
    if "*" in allowed_headers:
        # The wildcard does not cover Authorization.
        allowed_headers |= set(_REQUEST_HEADERS) - {"authorization"}
    return [name for name in _REQUEST_HEADERS if name not in allowed_headers]


def _allows_origin(response: MCPResponse, origin: str) -> bool:
    return response.get_header("access-control-allow-origin") in ("*", origin)


def _parse_header_names(response: MCPResponse, header: str) -> set[str]:
    return {name.decode() for name in parse_header_list(response.get_header(header).encode())}
