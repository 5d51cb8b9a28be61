"""Login methods that need no user interaction."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable

from ...oauth.client_auth import OAuthClient
from ...oauth.discovery import DiscoveryError, discover_issuer
from ...oauth.errors import IssuerUnavailable
from ...oauth.token_endpoint import JWT_BEARER_GRANT, TOKEN_EXCHANGE_GRANT, TokenEndpoint
from ..authorization_params import AuthorizationParams
from ..session import OAuthSession
from ..session_manager import SessionManager
from .base import LoginMethod

TOKEN_TYPE_PREFIX = "urn:ietf:params:oauth:token-type:"

type JWTSource = str | Callable[[], str | Awaitable[str]]
"""A JWT, or a function that returns the current JWT."""


class ClientCredentials(LoginMethod):
    """Log in as the client itself, with the secret or private key of `OAuth(client=...)` (RFC 6749 §4.4)."""

    grant_type = "client_credentials"

    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        return await manager.request_grant(params, self.grant_type)


class JwtBearer(LoginMethod):
    """Exchange a JWT that the issuer trusts, such as a workload identity token, for an access token (RFC 7523).

    Requires `OAuth(client=...)`. Tokens are stored in memory, unless `OAuth(account=...)` identifies their subject.

    Args:
        assertion: The JWT, or a function that returns the current one. A synchronous function runs in a thread.
    """

    grant_type = JWT_BEARER_GRANT

    def __init__(self, assertion: JWTSource) -> None:
        self._assertion = assertion

    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        return await manager.request_grant(params, self.grant_type, assertion=await _resolve_jwt(self._assertion))


class IdentityAssertion(LoginMethod):
    """Log in with enterprise-managed authorization: an identity provider exchanges an ID token for a grant.

    Requires `OAuth(client=...)`. Tokens are stored in memory, unless `OAuth(account=...)` identifies their subject.

    Args:
        provider: This program's client at the identity provider, which is the only recipient of the ID token.
        id_token: The ID token, or a function that returns the current one. A synchronous function runs in a thread.
    """

    grant_type = JWT_BEARER_GRANT

    def __init__(self, provider: OAuthClient, id_token: JWTSource) -> None:
        self._provider = provider
        self._id_token = id_token

    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        # The provider may have a private address, because its URL comes from the user and not from the server.
        async with manager.open_http_client(allow_private=True) as http:
            try:
                metadata = await discover_issuer(http, self._provider.issuer)
            except DiscoveryError as error:
                raise IssuerUnavailable(error) from error
            exchanged = await TokenEndpoint(http, metadata, self._provider).request_grant(
                TOKEN_EXCHANGE_GRANT,
                requested_token_type=f"{TOKEN_TYPE_PREFIX}id-jag",
                subject_token=await _resolve_jwt(self._id_token),
                subject_token_type=f"{TOKEN_TYPE_PREFIX}id_token",
                audience=params.metadata.issuer,
                resource=params.resource,
                scope=" ".join(params.scopes),
            )
        return await manager.request_grant(params, self.grant_type, assertion=exchanged.access_token)


async def _resolve_jwt(source: JWTSource) -> str:
    # Use a thread, because a synchronous function may read a file or call a service.
    value = source if isinstance(source, str) else await asyncio.to_thread(source)
    return (await value if inspect.isawaitable(value) else value).strip()
