"""The MCP authorization flow as an `httpx2.Auth`."""

import copy
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import suppress

import httpx2

from ..crypto import Secret
from ..oauth.client_auth import OAuthClient
from ..oauth.errors import OAuthError
from ..oauth.resource_metadata import is_within_resource
from ..oauth.token_endpoint import JWT_BEARER_GRANT
from ..oauth.urls import validate_secure_url
from ..stores import MemoryStore
from .authorization_params import AuthChallenge, is_same_issuer
from .config import OAuthConfig
from .logins import Browser, LoginMethod
from .network import NetworkPolicy
from .persistent_cache import erase_cached_results
from .request_credentials import RequestAuthenticator, format_request_url
from .sdk_compat import get_httpx_compatible_class, is_login_allowed, pause_request_timeout
from .session import OAuthSession
from .session_manager import AUTHORIZATION_CODE_GRANT, SessionManager
from .storage import FileTokenStorage, SealedTokenStorage, TokenStorage
from .sync_bridge import run_blocking
from .token_renewal import RetryState, TokenRenewer

IN_MEMORY = ":memory:"
MAX_RENEWALS = 3
"""Maximum number of new tokens that one request obtains by refresh, login or step-up."""


class OAuth(httpx2.Auth):
    """Obtain, store and renew the access tokens for one MCP server.

    Works with synchronous and asynchronous clients of httpx2 and httpx. Response bodies are never read, so streaming is
    unaffected. A request raises `OAuthError` if no token can be obtained, and returns the server's 401 or 403
    response if a new token would not help.

    Args:
        server: The URL of the MCP server. It must use HTTPS, unless it is on loopback.
        login: How to obtain the first token. Defaults to `Browser()`.
        client: A preregistered client, whose issuer the server must list. With a sequence, each client is used at
            its own issuer, and other issuers are allowed too.
        client_metadata_url: The URL of a client ID metadata document, used at issuers that support one. If neither
            this nor `client` applies, the client registers dynamically (RFC 7591).
        client_name: The `client_name` of a dynamic registration.
        issuer: The only issuer to accept. By default, any issuer that the server lists is accepted.
        scopes: Scopes to request in addition to those in the server's challenge.
        account: A name that separates several logins to the same server.
        tokens: The directory of the token files, or `":memory:"`. Defaults to `MCPGUARD_TOKENS`, or else to a
            directory in the user's state directory.
        dpop: Whether to bind tokens to a key (RFC 9449) if the server requires it, or if both the server and the
            issuer support it.
        allow_private: Whether a public server may supply URLs with loopback or private addresses.
        require_pkce_metadata: Whether the issuer must advertise PKCE. False is for issuers that support it without
            advertising it, such as Entra and Cognito, and requires `issuer` or a single `client`.
        prompt: The `prompt` parameter of authorization requests, such as `select_account` or `login`.
        login_hint: The `login_hint` parameter of authorization requests, usually an email address.
        transport: The transport for metadata and token requests. It must be asynchronous, even with a synchronous
            client.

    Raises:
        TypeError: `login` is not an instance of a login method, or `transport` is not asynchronous.
        ValueError: `server` or `client_metadata_url` is invalid, `login` requires a `client` and has none, or
            `require_pkce_metadata` is false and no issuer is named.
    """

    def __init__(
        self,
        server: str,
        *,
        login: LoginMethod | None = None,
        client: OAuthClient | Sequence[OAuthClient] = (),
        client_metadata_url: str | None = None,
        client_name: str = "mcpguard",
        issuer: str | None = None,
        scopes: Iterable[str] = (),
        account: str = "",
        tokens: str | os.PathLike[str] | TokenStorage | None = None,
        dpop: bool = True,
        allow_private: bool = False,
        require_pkce_metadata: bool = True,
        prompt: str | None = None,
        login_hint: str | None = None,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        login = login or Browser()
        if not isinstance(login, LoginMethod):
            raise TypeError(
                "login must be an instance of a login method, as in login=Browser() or login=ClientCredentials(), "
                f"got an object of type {type(login).__name__}"
            )
        if isinstance(client, OAuthClient):
            issuer = issuer or client.issuer
        has_client_at_issuer = isinstance(client, OAuthClient) and is_same_issuer(client.issuer, issuer or "")
        if login.grant_type != AUTHORIZATION_CODE_GRANT and not has_client_at_issuer:
            expected_issuer = repr(issuer) if issuer else "..."
            raise ValueError(
                f"login={type(login).__name__} requires client=OAuthClient(issuer={expected_issuer}, id=...)"
            )
        clients = [client] if isinstance(client, OAuthClient) else client
        self.config = OAuthConfig(
            server=_parse_server_url(server),
            account=account,
            issuer=issuer,
            clients=frozendict({configured.issuer: configured for configured in clients}),
            client_metadata_url=client_metadata_url,
            client_name=client_name,
            grant_type=login.grant_type,
            redirect_uri=login.redirect_uri,
            scopes=tuple(scopes.split() if isinstance(scopes, str) else scopes),
            dpop=dpop,
            allow_private=allow_private,
            require_pkce_metadata=require_pkce_metadata,
            prompt=prompt,
            login_hint=login_hint,
        )
        self._network = NetworkPolicy(transport, allow_private)
        self.session_manager = SessionManager(self.config, _create_storage(tokens, self.config), self._network)
        self._renewer = TokenRenewer(self.config, self.session_manager, self._network, login)
        self._authenticator = RequestAuthenticator()
        self.cache_store_urls: set[str] = set()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` consults this, so httpx accepts the instance, and a program without httpx need not import it.
        return get_httpx_compatible_class(type(self))

    async def session(self) -> OAuthSession | None:
        """Load the stored session.

        Returns:
            The session, with its `issuer` and `scopes`, or None if there is none.

        Raises:
            OAuthError: The token storage is unavailable.
        """
        return await self.session_manager.load_session()

    async def login(self) -> OAuthSession:
        """Log in now, even if tokens are stored.

        Returns:
            The new session.

        Raises:
            OAuthError: Discovery or the login failed.
            httpx2.HTTPError: The server is unreachable.
        """
        response = await self._renewer.request_challenge()
        return await self._renewer.log_in(await self._renewer.discover_params(response, await self.session()))

    async def ensure_login(self) -> OAuthSession | None:
        """Log in, unless a stored session has the configured scopes and is valid or can be refreshed.

        Call this before connecting through a framework, whose connect timeout would end a browser login. It sends no
        request if the stored token is not due for a refresh.

        Returns:
            The session, or None if the server has no authorization.

        Raises:
            OAuthError: Discovery or the login failed.
            httpx2.HTTPError: A login is needed, and the server is unreachable.
        """
        return await self._renewer.ensure_session(allow_expired=True)

    def ensure_login_sync(self) -> OAuthSession | None:
        """Call `ensure_login` and block until it returns. This works with or without a running event loop."""
        return run_blocking(self.ensure_login())

    async def get_access_token(self) -> str:
        """Return an unexpired bearer token for the server, after any refresh or login that it needs.

        Raises:
            OAuthError: No token could be obtained, or the token is bound to a DPoP key.
            httpx2.HTTPError: A login is needed, and the server is unreachable.
        """
        session = await self._renewer.ensure_session(allow_expired=False)
        if session is None:
            raise OAuthError("no_resource_metadata", f"The server {self.config.server!r} has no authorization.")
        if session.scheme == "DPoP":
            command = copy.replace(self.config, dpop=False).format_login_command(session.issuer, session.params.scopes)
            message = "The token is bound to a DPoP key, so it is not a bearer token. Unless the server requires DPoP"
            raise OAuthError("dpop_bound", f"{message}, log in again with dpop=False, or run: {command}")
        return session.access_token

    def get_access_token_sync(self) -> str:
        """Call `get_access_token` and block until it returns. This works with or without a running event loop."""
        return run_blocking(self.get_access_token())

    async def logout(self) -> bool:
        """Delete the stored tokens, revoke them if the issuer supports that, and erase the server's cached results.

        The results are erased from the default cache, and from the stores that `create_http_client` used with this
        instance.

        Returns:
            True if tokens were stored.

        Raises:
            OAuthError: The token storage is unavailable, the tokens were deleted but not revoked, or the results
                could not be erased.
        """
        try:
            return await self.session_manager.end_session()
        finally:
            await erase_cached_results(self.config.server, self.cache_store_urls)

    async def async_auth_flow(
        self, request: httpx2.Request, *, is_sync: bool = False
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        session = await self.session()
        if not self._targets_resource(request, session):
            self._authenticator.remove_credentials(request)
            yield request
            return
        retry_state = RetryState(is_login_allowed(request))
        if session is not None:
            with pause_request_timeout():
                session = await self._renewer.get_initial_session(session, retry_state)
        await request.aread()  # Buffer the body, because a retry sends it again.

        has_retried_with_nonce = False
        while True:
            self._authenticator.apply_credentials(request, session, is_sync=is_sync)
            response = yield request
            if not self._targets_resource(response.request, session):
                return
            self._authenticator.record_nonce(response, session)
            if response.status_code not in (401, 403):
                return
            errors = AuthChallenge.from_headers(response.headers).errors
            if "use_dpop_nonce" in errors and not has_retried_with_nonce:
                has_retried_with_nonce = True
                continue
            if response.status_code == 403 and "insufficient_scope" not in errors:
                return
            if retry_state.renewal_count == MAX_RENEWALS:
                return
            with pause_request_timeout():
                session = await self._renewer.get_retry_session(response, session, retry_state)
            if session is None:
                return
            retry_state.renewal_count += 1
            has_retried_with_nonce = False

    def sync_auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response]:
        request.read()
        flow = self.async_auth_flow(request, is_sync=True)
        with suppress(StopAsyncIteration):
            response = yield run_blocking(anext(flow))
            while True:
                response = yield run_blocking(flow.asend(response))

    def _targets_resource(self, request: httpx2.Request, session: OAuthSession | None) -> bool:
        resource = session.resource if session else self.config.server
        return is_within_resource(resource, format_request_url(request.url))


def _parse_server_url(server: str) -> str:
    try:
        validate_secure_url(server)
        return format_request_url(httpx2.URL(server))
    except (ValueError, httpx2.InvalidURL) as error:
        # The message omits the URL, which may contain a credential.
        raise ValueError(f"server is not a valid URL: {error}.") from None


def _create_storage(tokens: str | os.PathLike[str] | TokenStorage | None, config: OAuthConfig) -> TokenStorage:
    # The subject of an assertion is unknown, so its token is shared only if `account` identifies that subject.
    has_unknown_subject = config.grant_type == JWT_BEARER_GRANT and not config.account
    if tokens == IN_MEMORY or has_unknown_subject:
        return SealedTokenStorage(MemoryStore(), Secret.generate())
    return tokens if isinstance(tokens, TokenStorage) else FileTokenStorage(tokens)
