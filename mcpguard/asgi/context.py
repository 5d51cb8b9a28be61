"""The per-request state that middleware shares through the ASGI scope."""

import logging
from collections.abc import Awaitable, Callable
from enum import StrEnum

import msgspec
from starlette.types import Scope

from ..downstream.tokens import DownstreamTokens
from ..oauth.principal import Principal
from ..tokens import VerifiedToken
from ..wire.constants import LISTEN
from ..wire.errors import RequestError
from ..wire.headers import Headers, RawHeaders, encode_header_value, index_headers
from ..wire.requests import JSONRPCRequest
from .scope import replace_headers

logger = logging.getLogger("mcpguard")

CONTEXT_KEY = "mcpguard"
"""The key of the `RequestContext` in the ASGI scope."""

_LISTEN_HEADER_VALUE = LISTEN.encode()


class MiddlewareOrderError(RuntimeError):
    """A middleware is missing from a stack, or is in a position where it would be unsafe."""


class Authentication(msgspec.Struct, frozen=True, gc=False):
    """The result of a successful authentication. `token` is None for an anonymous request."""

    token: VerifiedToken | None = None
    authorization_header: bytes = b""

    @property
    def raw_token(self) -> bytes:
        """The access token, without the authentication scheme."""
        return self.authorization_header.partition(b" ")[2].strip(b" ")

    def __repr__(self) -> str:
        return f"Authentication(token={self.token!r})"


ANONYMOUS = Authentication()


class CacheStatus(StrEnum):
    """How the cache handled a request."""

    HIT = "hit"
    COLLAPSED = "collapsed"
    MISS = "miss"
    BYPASS = "bypass"


class Outcome(msgspec.Struct):
    """What happened to a request, for audit records and telemetry."""

    error: RequestError | None = None
    dry_run_denials: tuple[str, ...] = ()
    """The rules and limits with `enforce = false` that would have rejected the request."""
    cache_status: CacheStatus | None = None
    confirmation_requested: bool = False
    """The response is a confirmation prompt, and the app was not called."""
    is_client_registration: bool = False
    is_abandoned: bool = False
    """The client disconnected before its MCP message had arrived."""

    def record_error(self, error: RequestError) -> None:
        """Set `error`, without its traceback and its chained exceptions.

        Their frames refer to this object, so the request's body would stay in a cycle until a garbage collection.
        """
        error.__traceback__ = error.__context__ = error.__cause__ = None
        self.error = error


class RequestContext(msgspec.Struct):
    """The state of one request. Each field has one writer, which sets it only once it has processed the request."""

    is_origin_validated: bool = False
    """Set by `Origin`."""
    authentication: Authentication | None = None
    """Set by `VerifyCredentials`."""
    build_challenges: Callable[[RequestError], list[bytes]] | None = None
    """Set by `VerifyCredentials`. Returns the `WWW-Authenticate` values for an error from any middleware."""
    revise_error: Callable[[RequestContext, RequestError], Awaitable[RequestError]] | None = None
    """Set by `Broker`. Returns the error to send instead of one from an inner middleware."""
    downstream_tokens: DownstreamTokens | None = None
    """Set by `VerifyCredentials`, if the policy has downstream APIs."""
    is_mcp_request: bool = False
    """Set by `Protocol`, once the request is known to be valid MCP."""
    request: JSONRPCRequest | None = None
    """Set by `Protocol`. None for a request without a body, such as a legacy GET or DELETE."""
    confirmations: tuple[str, ...] | None = None
    """Set by `Authorize`. The prompts that the user must accept."""
    is_inside_cache: bool = False
    """Set by `Cache` when it forwards the request."""
    will_be_cached: bool = False
    """Set by `Cache`. The response may be stored under a key that was computed from the current headers."""
    outcome: Outcome = msgspec.field(default_factory=Outcome)
    _indexed_headers: RawHeaders | None = None
    _header_index: Headers = {}

    @property
    def principal(self) -> Principal | None:
        """The authenticated identity, or None if the request is anonymous or not authenticated yet."""
        token = self.authentication.token if self.authentication else None
        return token.principal if token else None

    def get_headers(self, scope: Scope) -> Headers:
        """Return the headers of `scope` by name. The index is reused until a middleware changes the headers."""
        if scope["headers"] != self._indexed_headers:
            self._indexed_headers = raw_headers = [*scope["headers"]]
            self._header_index = index_headers(raw_headers)
        return self._header_index

    def remove_accept_encoding(self, scope: Scope) -> Scope:
        """Return `scope` without `Accept-Encoding`, so that interceptors get an uncompressed response."""
        if b"accept-encoding" not in self.get_headers(scope):
            return scope
        return replace_headers(scope, {b"accept-encoding": None})

    def require_authenticated_mcp_request(self) -> None:
        """Raise `MiddlewareOrderError` unless `Authenticate` and `Protocol` have both processed the request."""
        if self.authentication is None or not self.is_mcp_request:
            missing_name = "Authenticate" if self.authentication is None else "Protocol"
            raise MiddlewareOrderError(f"{missing_name} must wrap RateLimit, Authorize and Bind, but it did not run.")

    def replace_request(self, scope: Scope, request: JSONRPCRequest) -> Scope:
        """Make the app receive `request` instead of the client's, and return `scope` with matching headers."""
        self.request = request
        changes: dict[bytes, bytes | None] = {b"transfer-encoding": None, b"content-length": b"%d" % len(request.body)}
        if request.name is not None and request.is_stateless:
            changes[b"mcp-name"] = encode_header_value(request.name)
        return replace_headers(scope, changes)

    def record_dry_run_denial(self, location: str, error: RequestError) -> None:
        """Log and record that the rule or limit at `location` would have raised `error` if it were enforced."""
        request, principal = self.request, self.principal
        self.outcome.dry_run_denials += (f"{location}: {error.reason}",)
        description = error.format_for_log(
            method=request and request.method, name=request and request.name, subject=principal and principal.subject
        )
        logger.warning("Dry run: %s would have rejected the request with %d. %s", location, error.status, description)


def get_context(scope: Scope) -> RequestContext | None:
    """Return the context in `scope`, or None if no mcpguard middleware has processed the request."""
    return scope.get(CONTEXT_KEY)


def attach_context(scope: Scope, context: RequestContext) -> Scope:
    """Return a copy of `scope` that holds `context`."""
    return {**scope, CONTEXT_KEY: context}


def may_open_stream(scope: Scope, context: RequestContext) -> bool:
    """Return True if the response may be a stream that never ends: a legacy GET or `subscriptions/listen`."""
    return scope.get("method") == "GET" or context.get_headers(scope).get(b"mcp-method") == _LISTEN_HEADER_VALUE
