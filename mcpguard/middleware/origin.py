"""Validation of the `Origin` header, and CORS."""

from collections.abc import Awaitable, Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi.context import RequestContext
from ..asgi.interceptors import Inspection, ResponseInterceptor, ResponseStart
from ..asgi.response_pipeline import add_interceptor
from ..asgi.scope import get_route_path
from ..oauth.urls import get_origin
from ..policy import Policy
from ..wire.errors import Forbidden, Reason
from ..wire.headers import Headers, parse_header_list
from .base import Middleware, Stage, iter_middleware
from .metadata import WELL_KNOWN_PATH

_ALLOW_ORIGIN = b"access-control-allow-origin"
_EXPOSED_HEADERS = b"www-authenticate, mcp-session-id, mcp-protocol-version, retry-after, cache-status, dpop-nonce"


class Origin(Middleware):
    """Reject requests from disallowed browser origins, respond to preflights, and add CORS headers.

    Args:
        app: The next ASGI app.
        policy: The origin of its `resource` and those in its `origins` are allowed.
        cross_origin_paths: Paths that inner middleware serves to any origin. The resource metadata is always served.
    """

    stage = Stage.ORIGIN

    def __init__(self, app: ASGIApp, policy: Policy, *, cross_origin_paths: Collection[str] = ()) -> None:
        super().__init__(app)
        self._origins = [get_origin(policy.resource), *policy.origins]
        self._cors_interceptors = {origin.encode(): _CORSInterceptor(origin.encode()) for origin in self._origins}
        self._cross_origin_paths = cross_origin_paths
        self._metadata_paths = {WELL_KNOWN_PATH, WELL_KNOWN_PATH + policy.resource_path}
        self._serves_metadata = any(inner.stage is Stage.METADATA for inner in iter_middleware(app))

    def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> Awaitable[None]:
        headers = context.get_headers(scope)
        origin = headers.get(b"origin")
        if origin is not None:
            interceptor = self._cors_interceptors.get(origin)
            if interceptor is None and not self._is_cross_origin_request_allowed(scope):
                log_fields = {"expected": self._origins, "received": origin.decode("latin-1")}
                raise Forbidden(Reason.DISALLOWED_ORIGIN, "This origin is not allowed.", log_fields=log_fields)
            send = add_interceptor(scope, send, interceptor or _CORSInterceptor(b"*"))
            if scope.get("method") == "OPTIONS" and b"access-control-request-method" in headers:
                return _send_preflight_response(send, headers)
        context.is_origin_validated = True
        return self.app(scope, receive, send)

    def _is_cross_origin_request_allowed(self, scope: Scope) -> bool:
        """Return True if the request is for a public document or endpoint, and so cannot reach the app."""
        if scope["type"] != "http":
            return False
        if scope["path"] in self._cross_origin_paths:
            return True
        if get_route_path(scope).removesuffix("/") not in self._metadata_paths or not self._serves_metadata:
            return False
        is_preflight = scope["method"] == "OPTIONS" and b"access-control-request-method" in dict(scope["headers"])
        return is_preflight or scope["method"] in ("GET", "HEAD")


async def _send_preflight_response(send: Send, request_headers: Headers) -> None:
    # Tools define their own `Mcp-Param-*` headers, so an allowed origin may send any header.
    requested_headers = b", ".join(parse_header_list(request_headers.get(b"access-control-request-headers", b"")))
    headers = [
        (b"access-control-allow-methods", b"GET, HEAD, POST, PUT, PATCH, DELETE"),
        (b"access-control-allow-headers", requested_headers or b"authorization"),
        (b"access-control-max-age", b"600"),
    ]
    await send({"type": "http.response.start", "status": 204, "headers": headers})
    await send({"type": "http.response.body", "body": b""})


class _CORSInterceptor(ResponseInterceptor):
    def __init__(self, origin: bytes) -> None:
        self._headers = [
            (_ALLOW_ORIGIN, origin),
            (b"access-control-expose-headers", _EXPOSED_HEADERS),
            (b"vary", b"origin"),
        ]

    def on_response_start(self, start: ResponseStart) -> Inspection:
        start.remove_header(_ALLOW_ORIGIN)  # Browsers reject a response that has two.
        start.headers += self._headers
        return Inspection.SKIP
