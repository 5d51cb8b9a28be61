"""Binding of legacy session IDs, in the `Mcp-Session-Id` header or an HTTP+SSE URL, to their principal."""

from starlette.types import Scope, Send

from ..._utils.memoize import memoize_bounded
from ...asgi.context import RequestContext
from ...asgi.interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from ...asgi.response_pipeline import add_interceptor
from ...asgi.scope import get_route_path, replace_headers
from ...crypto import SECRET_ENV_VAR, Secret
from ...oauth.principal import Principal
from ...policy import Policy
from ...wire.constants import SESSION_HEADER
from ...wire.errors import INVALID_REQUEST, NotFound, Reason
from ...wire.legacy_sse import replace_session_ids
from .sealer import PrincipalSealer


class SessionBinder:
    """Seal session IDs in responses and unseal them in requests."""

    def __init__(self, secret: Secret, policy: Policy, *, is_secret_generated: bool) -> None:
        self._sealer = PrincipalSealer(secret, "sessions", policy.resource)
        self._may_be_endpoint = policy.may_be_endpoint
        self._is_secret_generated = is_secret_generated
        # A sealed session ID does not expire, and a client sends it with every request.
        self._unseal_id_cached = memoize_bounded(self._unseal_id)

    def bind_session(self, scope: Scope, context: RequestContext, send: Send) -> tuple[Scope, Send]:
        """Return `scope` with its session header unsealed, and a `send` that seals the response's session ID.

        Raises:
            NotFound: The session ID was not sealed for the request's principal.
        """
        if context.request is None:
            scope = context.remove_accept_encoding(scope)
        sealed_ids = {}
        if sealed_id := context.get_headers(scope).get(SESSION_HEADER):
            session_id = self._unseal_id_cached(context.principal, sealed_id)
            sealed_ids[session_id] = sealed_id
            scope = replace_headers(scope, {SESSION_HEADER: session_id})
        return scope, add_interceptor(scope, send, _SessionSealingInterceptor(self._sealer, context, sealed_ids))

    def unseal_query(self, scope: Scope, owner: Principal | None) -> Scope:
        """Return `scope` with the session IDs in its query string unsealed.

        This applies to stateless requests too: an HTTP+SSE app reads the query whatever the protocol version.

        Raises:
            NotFound: A session ID was not sealed for `owner`, and the path is not the MCP endpoint.
        """

        def unseal_parameter(sealed_id: bytes) -> bytes:
            try:
                return self._unseal_id(owner, sealed_id)
            except NotFound:
                # At the MCP endpoint, the parameter may be part of the server URL that the user configured.
                if self._may_be_endpoint(get_route_path(scope)):
                    return sealed_id
                raise

        return {**scope, "query_string": replace_session_ids(scope["query_string"], unseal_parameter)}

    def _unseal_id(self, owner: Principal | None, sealed_id: bytes) -> bytes:
        session_id = self._sealer.unseal(sealed_id.decode("latin-1"), owner)
        if session_id is None:
            error = NotFound(Reason.UNKNOWN_SESSION, "Session not found. Initialize a new one.", code=INVALID_REQUEST)
            if self._is_secret_generated:
                error.log_fields["hint"] = f"if several machines share sessions, give them one {SECRET_ENV_VAR}"
            raise error
        return session_id.encode("latin-1")


class _SessionSealingInterceptor(ResponseInterceptor):
    trigger_patterns = (b"?",)

    def __init__(self, sealer: PrincipalSealer, context: RequestContext, sealed_ids: dict[bytes, bytes]) -> None:
        self._sealer = sealer
        self._context = context
        self._sealed_ids = sealed_ids

    def on_response_start(self, start: ResponseStart) -> Inspection:
        if session_id := start.get_header(SESSION_HEADER):
            start.remove_header(SESSION_HEADER)
            start.headers.append((SESSION_HEADER, self._seal_id(session_id)))
        is_legacy_stream = self._context.request is None and start.body_format is BodyFormat.SSE
        return Inspection.INSPECT if is_legacy_stream else Inspection.SKIP

    def process_endpoint_url(self, url: bytes) -> bytes:
        return replace_session_ids(url, self._seal_id)

    def _seal_id(self, session_id: bytes) -> bytes:
        """Return the sealed ID that the client sent, if any, so that it is stable across secret rotation."""
        owner = self._context.principal
        return self._sealed_ids.get(session_id) or self._sealer.seal(session_id.decode("latin-1"), owner).encode()
