"""Which request headers are part of a cache key: all of them, except those that are known to be irrelevant."""

import functools
import logging
import re
from collections.abc import Iterable

from cachetools import LRUCache

from ..policy import CacheSettings
from ..policy.patterns import Patterns
from ..wire.headers import Headers

logger = logging.getLogger("mcpguard")

type HeaderValues = list[tuple[bytes, bytes]]

IRRELEVANT_HEADERS = {
    "HTTP": "accept accept-encoding cache-control connection content-length content-type date expect host keep-alive "
    "pragma priority sec-ch-* sec-fetch-* te transfer-encoding user-agent via",
    # The key has the same information from the body or the session. A DPoP proof is new for each request.
    "MCP": "dpop mcp-method mcp-name mcp-protocol-version mcp-session-id",
    "Client address": "true-client-ip x-client-ip x-client-port x-forwarded-for x-forwarded-port x-forwarded-server "
    "x-original-forwarded-for x-real-ip",
    "Request IDs": "correlation-id request-id x-correlation-id x-queue-start x-request-id x-request-start",
    "Tracers": "b3 baggage elastic-apm-traceparent grpc-trace-bin newrelic ot-tracer-* sentry-trace sw8 sw8-* "
    "traceparent tracestate uber-trace-id x-b3-* x-datadog-* x-dynatrace x-instana-* x-newrelic-* x-ot-span-context",
    "Envoy": "x-envoy-attempt-count x-envoy-decorator-operation x-envoy-downstream-service-* "
    "x-envoy-expected-rq-timeout-ms x-envoy-external-address x-envoy-internal x-envoy-peer-metadata*",
    "Cloudflare": "cdn-loop cf-connecting-ip cf-connecting-ipv6 cf-pseudo-ipv4 cf-ray cf-request-id cf-warp-tag-id",
    "AWS": "cloudfront-viewer-address x-amz-cf-id x-amzn-lambda-context x-amzn-request-id x-amzn-requestid "
    "x-amzn-trace-id",
    "Google": "function-execution-id x-appengine-request-log-id x-appengine-user-ip x-cloud-trace-context",
    "Azure": "client-ip request-context x-appgw-trace-id x-arr-log-id x-azure-clientip x-azure-ja4-fingerprint "
    "x-azure-ref x-azure-requestchain* x-azure-socketip x-ms-client-request-id x-ms-request-id",
}
"""Patterns of the headers that track a request, and do not select a response. The server and the client share them."""

_MIN_DISTINCT_VALUES = 3
_MAX_TRACKED_HEADERS = 1024
_MAX_LOGGED_HEADERS = 20
_MAX_MEMOIZED_NAMES_SIZE = 4096
# The `host` and `proto` parameters of `Forwarded` (RFC 7239) can select a response, but its addresses cannot.
_FORWARDED_ADDRESS = re.compile(rb"(?i)\b(?:for|by)=[^;,]*")


class HeaderSelector:
    """Select the headers for a cache key, and report a header that prevents hits.

    Args:
        settings: Supplies `ignore_headers`.
        credential_names: Headers that the caller puts in the key in another way.
    """

    def __init__(self, settings: CacheSettings, credential_names: Iterable[str] = ()) -> None:
        built_in = " ".join(IRRELEVANT_HEADERS.values()).split()
        self._ignored = Patterns([*built_in, *settings.ignore_headers, *credential_names])
        # A client sends the same header names with every request.
        self._select_names_cached = functools.lru_cache(maxsize=256)(self._select_names)
        self._values_on_misses = LRUCache[int, set[int]](_MAX_TRACKED_HEADERS)
        self._logged_names = {b"authorization"}

    def select_headers(self, headers: Headers) -> HeaderValues:
        """Return the relevant `headers`, sorted by name."""
        joined_names = b" ".join(headers)
        select = self._select_names_cached if len(joined_names) <= _MAX_MEMOIZED_NAMES_SIZE else self._select_names
        return [
            (name, _FORWARDED_ADDRESS.sub(b"", headers[name]) if name == b"forwarded" else headers[name])
            for name in select(joined_names)
        ]

    def record_miss(self, request_key: object, headers: Headers) -> None:
        """Log once if a header keeps changing between misses that have the same `request_key`."""
        for name, value in self.select_headers(headers):
            if name in self._logged_names or len(self._logged_names) > _MAX_LOGGED_HEADERS:
                continue
            values = self._values_on_misses.setdefault(hash((request_key, name)), set())
            values.add(hash(value))
            if len(values) >= _MIN_DISTINCT_VALUES:
                self._logged_names.add(name)
                logger.warning(
                    "The request header %.100r changes between otherwise equal requests, which prevents cache hits. "
                    "If it cannot affect a response, add it to the cache setting `ignore_headers`.",
                    name.decode("latin-1"),
                )

    def _select_names(self, joined_names: bytes) -> list[bytes]:
        return [name for name in sorted(joined_names.split()) if not self._ignored.match(name.decode("latin-1"))]
