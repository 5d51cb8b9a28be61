"""Verifying a request's access token and DPoP proof."""

import copy
from urllib.parse import parse_qs, quote

from starlette.types import ASGIApp, Receive, Scope, Send

from ...asgi.context import ANONYMOUS, Authentication, RequestContext, may_open_stream
from ...asgi.identity import ExposePrincipal
from ...asgi.scope import WELL_KNOWN_ROUTED_KEY, get_route_path
from ...downstream.factory import create_downstream_tokens
from ...downstream.tokens import DownstreamTokens
from ...oauth.urls import build_resource_metadata_url, get_origin
from ...policy import Policy
from ...resources import GuardResources
from ...tokens import TokenVerifier, VerifiedToken
from ...tokens.dpop import validate_proof
from ...tokens.dpop_replay import ProofReplayCache
from ...wire.errors import InsufficientScope, InvalidToken, Reason, Unauthenticated
from ...wire.headers import DUPLICATE_SEPARATOR, Headers
from ..base import Middleware, Stage, validate_policy_enforcement
from ..challenges import DPOP, ChallengeBuilder, get_advertised_schemes
from ..metadata import WELL_KNOWN_PATH
from ..rebinding_hint import LogRebindingHint
from .stream_authorizer import StreamAuthorizer
from .streams import StreamSupervisor


class VerifyCredentials(Middleware):
    """Set `context.authentication`, or reject the request with a challenge.

    `Guard` uses this class, and adds `ExposePrincipal` between `Cache` and the app so that a cache hit skips it. The
    subclass `Authenticate` combines the two for a stack that is built by hand.
    """

    stage = Stage.AUTHENTICATE

    def __init__(
        self,
        app: ASGIApp,
        policy: Policy,
        resources: GuardResources | None = None,
        token_verifier: TokenVerifier | None = None,
        downstream_tokens: DownstreamTokens | None = None,
    ) -> None:
        super().__init__(app)
        validate_policy_enforcement(policy, app)
        resources = self.resolve_resources(policy, resources)
        self._policy = policy
        http_client_factory, revocations = resources.http_client_factory, resources.revocations
        # Polls write the marker too, for a host without a lifespan and for a store that has been deleted.
        revocations.after_poll = resources.mark_stores
        self._start_resources = resources.handle_startup
        self._verifier = token_verifier or TokenVerifier(policy, resources.key_sets, http_client_factory, revocations)
        self._downstream_tokens = downstream_tokens or create_downstream_tokens(
            policy, http_client_factory, revocations
        )
        self._allows_anonymous = any(rule.anonymous for rule in policy.rules)
        self._required_scopes = frozenset(policy.scopes)
        self._used_proofs = ProofReplayCache(resources.store)
        self._open_streams = resources.open_streams
        self._stream_authorizer = StreamAuthorizer(policy, self._verifier)
        metadata_url = policy.metadata_url or build_resource_metadata_url(policy.resource)
        self._challenge_builder = ChallengeBuilder(policy, metadata_url, get_advertised_schemes(policy))

    async def handle_startup(self) -> None:
        await self._start_resources()

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        context.build_challenges = challenge_builder = self._get_challenge_builder(scope)
        context.downstream_tokens = self._downstream_tokens
        streams_generation = self._open_streams.generation
        headers = context.get_headers(scope)
        raw_token, is_dpop = _parse_credentials(scope, headers)
        if is_dpop:
            context.build_challenges = copy.replace(challenge_builder, schemes=[DPOP])
        if raw_token:
            token = await self._verifier.verify_token(raw_token, scope.get("client"))
            if is_dpop:
                await self._verify_proof(token, raw_token, scope, headers)
            elif token.bound_key:
                raise InvalidToken(Reason.SENDER_BOUND_TOKEN, "The token is bound to a key: use the DPoP scheme.")
            context.authentication = Authentication(token, headers[b"authorization"])
            if not self._required_scopes <= token.principal.scopes:
                raise InsufficientScope(self._required_scopes, token.principal.scopes)
        elif self._allows_anonymous and self._is_endpoint(scope):
            context.authentication = ANONYMOUS
        else:
            raise Unauthenticated(Reason.MISSING_TOKEN, "This server needs an access token.")

        if may_open_stream(scope, context):
            supervisor = StreamSupervisor(context, self._stream_authorizer, self._open_streams, streams_generation)
            await supervisor.run_app(self.app, scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _verify_proof(self, token: VerifiedToken, raw_token: bytes, scope: Scope, headers: Headers) -> None:
        if token.bound_key is None:
            raise InvalidToken(Reason.UNBOUND_TOKEN, "The token is not bound to a key: use the Bearer scheme.")
        proof = validate_proof(
            headers.get(b"dpop"),
            token=raw_token,
            bound_key=token.bound_key,
            method=scope.get("method", "GET"),
            url=get_origin(self._policy.resource) + self._get_public_path(scope),
        )
        await self._used_proofs.consume_proof(proof, token.principal)

    def _get_public_path(self, scope: Scope) -> str:
        """Return the path that the client requested, before a proxy removed a prefix."""
        resource_path, endpoint = self._policy.resource_path, self._policy.endpoint
        path: str = scope["path"]
        if self._is_endpoint(scope) or self._policy.may_be_endpoint(path):
            return resource_path
        if endpoint is not None and resource_path.endswith(endpoint := endpoint.removesuffix("/")):
            return resource_path.removesuffix(endpoint) + get_route_path(scope)
        return path

    def _is_endpoint(self, scope: Scope) -> bool:
        if self._policy.endpoint is not None:
            return get_route_path(scope).removesuffix("/") == self._policy.endpoint.removesuffix("/")
        return bool(scope["path"].removesuffix("/") == self._policy.resource_path)

    def _get_challenge_builder(self, scope: Scope) -> ChallengeBuilder:
        """Point to the metadata under the mount if a plain Starlette `Mount` keeps the root path from reaching us."""
        root_path = scope.get("root_path")
        is_mounted = root_path and root_path != scope.get("app_root_path", root_path)
        if not is_mounted or WELL_KNOWN_ROUTED_KEY in scope or self._policy.metadata_url:
            return self._challenge_builder
        prefix, mount_path, _ = f"{self._policy.resource_path}/".partition(f"{root_path}/")
        if not mount_path:
            return self._challenge_builder
        metadata_url = get_origin(self._policy.resource) + quote(f"{prefix}{root_path}") + WELL_KNOWN_PATH
        return copy.replace(self._challenge_builder, metadata_url=metadata_url)


class Authenticate(VerifyCredentials):
    """Verify each request's token, and expose its principal to `app`. Requests without a valid token get 401.

    If the policy has an `anonymous` rule, a request to the MCP endpoint may omit the token, and `Authorize` decides.

    Args:
        app: The next ASGI app.
        policy: Supplies the issuers, the required scopes, and the `store` that records used DPoP proofs.

    Raises:
        MiddlewareOrderError: `app` lacks a middleware that the policy needs, such as `Authorize` for `rules`.
    """

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        super().__init__(ExposePrincipal(LogRebindingHint(app, policy), policy.resource), policy)


def _parse_credentials(scope: Scope, headers: Headers) -> tuple[bytes, bool]:
    """Return the token in the `Authorization` header, or `b""` without one, and whether the scheme is DPoP."""
    if (query := scope.get("query_string")) and "access_token" in parse_qs(query.decode("latin-1")):
        raise InvalidToken(Reason.TOKEN_IN_QUERY, "Send the token in the Authorization header, never in the URL.")
    authorization = headers.get(b"authorization")
    if authorization is None:
        return b"", False
    scheme, _, token = authorization.partition(b" ")
    scheme = scheme.lower()
    if scheme not in (b"bearer", b"dpop"):
        raise Unauthenticated(Reason.UNSUPPORTED_SCHEME, "The Authorization header must use the Bearer or DPoP scheme.")
    token = token.strip(b" ")
    if not token or DUPLICATE_SEPARATOR in token:
        raise InvalidToken(Reason.MALFORMED_TOKEN, "Send one Authorization header, with one token.")
    return token, scheme == b"dpop"
