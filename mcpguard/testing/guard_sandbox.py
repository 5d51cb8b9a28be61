"""A guard that is served offline with mock issuers, and the tokens and clients for it."""

import contextlib
import copy
import functools
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.types import ASGIApp
lazy from mcp import Client
lazy from mcp.client.streamable_http import streamable_http_client

from ..downstream import DownstreamError
from ..downstream.tokens import DownstreamTokens, IssuedToken
from ..guard import Guard
from ..oauth.discovery import get_issuer_metadata_urls
from ..oauth.principal import Principal
from ..policy import Policy
from ..policy.base import require_extra
from ..resources import GuardResources
from ..stack import create_services
from .server import serving


@contextlib.asynccontextmanager
async def sandbox(guard: Guard, app: ASGIApp | None = None) -> AsyncIterator[Sandbox]:
    """Serve `guard` on loopback with mock issuers, for the duration of an `async with` block.

    The guard runs all its checks, but it verifies tokens with a generated key instead of its issuers' keys, and it
    uses an empty in-memory store. A broker is replaced by a plain issuer, and every token is a bearer JWT.
    Downstream tokens are fakes: see `Sandbox.downstream_tokens`.

    Args:
        guard: The guard under test. Its own policy and services are restored when the block exits.
        app: The app that `guard` is mounted in, if any. It is served instead of `guard`.

    Yields:
        A `Sandbox` that creates tokens and clients.

    Raises:
        TypeError: `guard` is not a `Guard`.
        PolicyError: The `demo` extra is not installed.
        RuntimeError: The app failed to start.
    """
    if not isinstance(guard, Guard):
        raise TypeError(
            f"guard must be a Guard, got {type(guard).__name__}. Pass the app that it is mounted in as app."
        )
    policy = guard.policy
    issuers = [issuer.replace(introspection=None, dpop="accepted") for issuer in policy.get_trusted_issuers()]
    offline_policy = policy.replace(
        issuers=issuers, broker=None, store="memory", store_password_env=None, downstream={}
    )
    instance = Sandbox(offline_policy)
    services = create_services(
        offline_policy, GuardResources(offline_policy, instance._create_issuer_client), guard.services.verifiers
    )
    grants = {name: functools.partial(instance._issue_downstream_token, name) for name in policy.downstream}
    downstream_tokens = DownstreamTokens(policy.downstream, grants, services.resources.revocations) if grants else None
    with guard.override_services(copy.replace(services, downstream_tokens=downstream_tokens)):
        async with serving(app or guard) as instance._address:
            try:
                yield instance
            finally:
                await services.resources.revocations.aclose()


class Sandbox:
    """Creates tokens and clients for a guard that `sandbox` is serving. Do not instantiate it directly.

    Attributes:
        downstream_tokens: Maps an API's name to the token that `get_downstream_token` returns, or to the
            `DownstreamError` that it raises. For any other API in the policy, the token is `NAME-token-for-SUBJECT`.
    """

    _address: str

    def __init__(self, policy: Policy) -> None:
        self.downstream_tokens: dict[str, str | DownstreamError] = {}
        self._policy = policy
        self._key = ec.generate_private_key(ec.SECP256R1())

    def token(self, **claims: Any) -> str:
        """Return an access token for this server, as the policy's first issuer or the one in `iss` would issue it.

        Args:
            **claims: Claims that override the defaults, which are the policy's audience and scopes, the subject
                `test-user` and a lifetime of one hour. `scope`, `client_id` and `roles` are stored under the claim
                names that the issuer uses. A claim whose value is None is omitted.

        Returns:
            A signed JWT that only this sandbox accepts.

        Raises:
            ValueError: The policy has no issuers.
        """
        issuers, now = self._policy.issuers, int(time.time())
        if not issuers:
            raise ValueError(
                "Cannot create a token: the policy has no issuers. Use a credential that a custom verifier accepts."
            )
        issuer = next((issuer for issuer in issuers if issuer.url == claims.get("iss")), issuers[0])
        defaults = {
            "iss": issuer.url,
            "aud": self._policy.resource,
            "sub": "test-user",
            "client_id": (*issuer.clients, "test-client")[0],
            "scope": " ".join(self._policy.scopes),
            "iat": now,
            "exp": now + 3600,
            "jti": secrets.token_urlsafe(),
        }
        if issuer.tenants and issuer.tenant_claim:
            defaults[issuer.tenant_claim] = issuer.tenants[0]
        claim_names = {"scope": issuer.scope_claims, "client_id": issuer.client_claims, "roles": issuer.role_claims}
        issuer_names = {name: candidates[0] for name, candidates in claim_names.items() if candidates}
        claims = {
            issuer_names.get(name, name): value for name, value in (defaults | claims).items() if value is not None
        }
        return jwt.encode(claims, jwt.Key.load(self._key, "ES256"), headers={"typ": "at+jwt"})

    def http(self, token: str | None = None) -> httpx2.AsyncClient:
        """Return an HTTP client that addresses the policy's `resource` but connects to the sandbox.

        Args:
            token: The bearer token to send. If it is None, requests are anonymous.

        Returns:
            A client whose base URL is the origin of `resource`. The caller must close it.
        """
        return httpx2.AsyncClient(
            base_url=httpx2.URL(self._policy.resource).join("/"),
            headers={} if token is None else {"authorization": f"Bearer {token}"},
            transport=_LoopbackTransport(httpx2.URL(self._address)),
            timeout=httpx2.Timeout(30, read=None),
        )

    @contextlib.asynccontextmanager
    async def client(
        self, token: str | None = None, *, path: str | None = None, **options: Any
    ) -> AsyncIterator[Client]:
        """Connect an MCP SDK client to the sandbox, for the duration of an `async with` block.

        Args:
            token: The bearer token to send. If it is None, the client is anonymous.
            path: The endpoint's path, if a proxy would rewrite the path of the policy's `resource`.
            **options: Keyword arguments for `mcp.Client`, such as `mode="legacy"`.

        Yields:
            The connected `mcp.Client`.

        Raises:
            PolicyError: The `demo` extra is not installed.
            ExceptionGroup: The guard rejected the connection. The group contains an `mcp.MCPError`.
        """
        require_extra("demo", "mcp")
        url = str(httpx2.URL(self._policy.resource).join(path or ""))
        async with self.http(token) as http, Client(streamable_http_client(url, http_client=http), **options) as client:
            yield client

    async def _issue_downstream_token(self, name: str, principal: Principal, incoming_token: str) -> IssuedToken:
        token = self.downstream_tokens.get(name, f"{name}-token-for-{principal.subject}")
        if isinstance(token, DownstreamError):
            raise token
        return IssuedToken(token, reusable_until=0)

    async def _create_issuer_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=httpx2.MockTransport(self._handle_issuer_request))

    def _handle_issuer_request(self, request: httpx2.Request) -> httpx2.Response:
        for issuer in self._policy.issuers:
            if request.url in get_issuer_metadata_urls(issuer.url):
                return httpx2.Response(200, json={"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys"})
        key = jwt.algorithms.ECAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        return httpx2.Response(200, json={"keys": [key]})


class _LoopbackTransport(httpx2.AsyncHTTPTransport):
    """Sends every request to `address` over plain HTTP and keeps the public `Host` header, like a TLS proxy."""

    def __init__(self, address: httpx2.URL) -> None:
        super().__init__(verify=False)  # This transport never uses TLS, and a trust store is slow to load.
        self._address = address

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = self._address.copy_with(raw_path=request.url.raw_path)
        return await super().handle_async_request(
            httpx2.Request(
                request.method, url, headers=request.headers, stream=request.stream, extensions=request.extensions
            )
        )
