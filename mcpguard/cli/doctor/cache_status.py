"""Reporting why a guard did not cache a result, from the `detail` parameter of its `Cache-Status` (RFC 9211)."""

import re
from collections.abc import Mapping

from ...cache.directives import NotCachedReason
from ..mcp_client import MCPResponse
from ..report import DiagnosticReport

_find_detail = re.compile(r"(?:^|,)\s*mcpguard\s*;[^,]*\bdetail=([\w-]{1,40})", re.ASCII).search
_FIXES: dict[str, str] = {
    NotCachedReason.NO_TTL: "If they rarely change, give the server cache hints, or set [cache.hints] in the policy.",
    NotCachedReason.TOO_LARGE: "Raise cache.max_size in the policy to at least eight times the size of the result.",
    NotCachedReason.NO_STORE: "Remove `Vary: *` from the server's responses.",
    NotCachedReason.NO_PARTITION: "A private result is cached only for a known user. Pass --with-token.",
    NotCachedReason.UNKNOWN_SESSION: "Route all requests of a legacy session to one process.",
}
_DEFAULT_FIX = "docs/cache.md describes each detail."


def report_cache_details(responses: Mapping[str, MCPResponse], era: str, report: DiagnosticReport) -> None:
    """Add a note for each reason why a guard did not cache some of `responses`, whose keys are methods."""
    methods_by_detail: dict[str, list[str]] = {}
    for method, response in responses.items():
        if match := _find_detail(response.get_header("cache-status")):
            methods_by_detail.setdefault(match[1], []).append(method)
    for detail, methods in methods_by_detail.items():
        message = f"For {era} clients, the guard does not cache {', '.join(methods)}: detail={detail}."
        report.add_note("cache_detail", message, _FIXES.get(detail, _DEFAULT_FIX))
