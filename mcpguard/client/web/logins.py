"""Logins for a web app with many users and any number of replicas."""

import copy
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import httpx2
import msgspec
from starlette.responses import RedirectResponse, Response

from ...oauth.authorization_code import AuthorizationResponse
from ...oauth.client_auth import OAuthClient
from ...oauth.errors import InvalidResponse, IssuerRejected, OAuthError
from ...stores import Store, open_store
from ..auth import OAuth
from ..authorization_params import AuthorizationParams
from ..identity import AccountChanged
from ..logins import LoginMethod
from ..session import OAuthSession, PendingLogin
from ..session_manager import SessionManager
from ..storage import SealedTokenStorage, StorageKey
from .cookies import LOGIN_TTL, LoginCookieData, LoginCookies, load_shared_secret
from .navigation import is_return_path

LOGIN_REUSE_PERIOD = 5 * 60
"""Time, in seconds, for which a pending login is reused, so that a user's requests share one record and one URL."""


class LoginRequired(OAuthError):
    """The user must open `url`, in a browser that has received a response from `redirect` or `bind`.

    Attributes:
        server: The URL of the MCP server that requires the login.
        url: The authorization URL.
        is_explicit: Whether `OAuth.login` raised it, as it would again after the login.
    """

    def __init__(
        self, server: str, url: str, set_cookie: Callable[[Response, str | None], None], is_explicit: bool = False
    ) -> None:
        super().__init__("login_required", f"The user must log in to {server!r}.")
        self.server = server
        self.url = url
        self.is_explicit = is_explicit
        self._set_cookie = set_cookie

    def bind[R: Response](self, response: R, return_to: str | None = None) -> R:
        """Allow the browser that receives `response` to complete the login.

        Args:
            response: A response that is sent only to this user's browser.
            return_to: The path and query of the page to return to. A value that is not a path is ignored, so it may
                come from the request.

        Returns:
            `response`, with the login cookie and `Cache-Control: no-store`.
        """
        self._set_cookie(response, return_to if return_to and is_return_path(return_to) else None)
        response.headers["cache-control"] = "no-store"
        return response

    def redirect(self, return_to: str | None = None) -> RedirectResponse:
        """Send the user's browser to the issuer.

        Args:
            return_to: See `bind`.

        Returns:
            A 303 redirect to `url` that sets the login cookie.
        """
        return self.bind(RedirectResponse(self.url, 303), return_to)


@dataclass(frozen=True)
class LoggedIn:
    """A completed login, which the callback handler receives as `request.state.login`.

    Attributes:
        user: The `user` that was passed to `WebLogin.auth`.
        server: The URL of the MCP server.
        issuer: The issuer of the tokens.
        scopes: The granted scopes.
        return_to: The path and query of the page that needed the login, or else the app's root.
    """

    user: str
    server: str
    issuer: str
    scopes: tuple[str, ...]
    return_to: str = "/"


class _PendingLoginRecord(msgspec.Struct, frozen=True):
    login: PendingLogin = msgspec.field(name="started")
    created_at: float = msgspec.field(name="since")
    options: tuple[str | None, str | None] = (None, None)
    """The configured `prompt` and `login_hint`."""
    is_rejected: bool = False
    """Whether the issuer has returned an error. It may treat the same URL as a finished request, as the broker does."""

    def is_reusable_for(self, params: AuthorizationParams) -> bool:
        pending = self.login.session.params
        is_recent = time.time() < self.created_at + LOGIN_REUSE_PERIOD
        is_same_request = pending.includes(params) and pending.expected_user == params.expected_user
        return is_recent and is_same_request and not self.is_rejected


class WebLogin:
    """Provide an `OAuth` for each user of a web app, with tokens sealed in a store. `Callback` completes the logins.

    Args:
        redirect_uri: The URL of the app's callback route. It must use HTTPS, unless it is on loopback.
        store: A `redis://` or `sqlite:///` URL. None selects process memory, which supports only one worker and is
            lost on restart.
        secret: The secret that all replicas share. Defaults to `MCPGUARD_SECRET`.
        clients: Preregistered clients, each of which is used at its own issuer.
        client_metadata_url: See `OAuth`.
        client_name: See `OAuth`.
        dpop: See `OAuth`.
        allow_private: See `OAuth`.
        transport: See `OAuth`.

    Raises:
        ValueError: `redirect_uri` is invalid, or the secret is missing or too short.
    """

    def __init__(
        self,
        redirect_uri: str,
        *,
        store: str | Store | None,
        secret: str | None = None,
        clients: Sequence[OAuthClient] = (),
        client_metadata_url: str | None = None,
        client_name: str = "mcpguard",
        dpop: bool = True,
        allow_private: bool = False,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        shared_secret = load_shared_secret(secret)
        self.cookies = LoginCookies(redirect_uri, shared_secret)
        self._store = open_store(store, secret=shared_secret) if store is None or isinstance(store, str) else store
        self._storage = SealedTokenStorage(self._store, shared_secret)
        self._create_auth = functools.partial(
            OAuth,
            client=clients,
            client_metadata_url=client_metadata_url,
            client_name=client_name,
            tokens=self._storage,
            dpop=dpop,
            allow_private=allow_private,
            transport=transport,
        )

    def auth(
        self,
        server: str,
        user: str,
        *,
        scopes: Iterable[str] = (),
        issuer: str | None = None,
        require_pkce_metadata: bool = True,
        prompt: str | None = None,
        login_hint: str | None = None,
    ) -> OAuth:
        """Create the auth of one user for one server. This does no I/O, so call it for each request.

        Args:
            server: The URL of the MCP server.
            user: The app's identifier of its logged-in user.
            scopes: Scopes to request in addition to those in the server's challenge.
            issuer: The only issuer to accept.
            require_pkce_metadata: See `OAuth`.
            prompt: See `OAuth`.
            login_hint: See `OAuth`.

        Returns:
            An `OAuth` whose requests raise `LoginRequired` if the user must log in.

        Raises:
            ValueError: `user` is not a non-empty string, or `server` is invalid.
        """
        if not isinstance(user, str) or not user:
            actual = repr(user) if isinstance(user, str) else type(user).__name__
            raise ValueError(f"user must be a non-empty string that identifies a logged-in user, got {actual}")
        return self._create_auth(
            server,
            login=_RedirectLogin(self._storage, self.cookies, user),
            issuer=issuer,
            scopes=scopes,
            require_pkce_metadata=require_pkce_metadata,
            prompt=prompt,
            login_hint=login_hint,
            # Include the redirect URI, because apps that share a store and a secret may have the same user ids.
            account=f"{self.cookies.redirect_uri} {user}",
        )

    async def complete_login(self, user: str, server: str, query: str, return_to: str = "/") -> LoggedIn | None:
        """Validate the callback's `query` against the pending login, consume that login, and redeem the code.

        Return None if that login is no longer pending and the user has a session, as after a double click.
        """
        key = _build_pending_login_key(self.cookies.redirect_uri, user, server)
        manager = self.auth(server, user).session_manager
        # The lock is held until the session is stored, so that a concurrent repetition of the callback finds it.
        async with self._storage.acquire_lock(key):
            record = await self._storage.load_record(key, _PendingLoginRecord)
            try:
                if record is None:
                    raise InvalidResponse("unknown_login", "This login has already ended.")
                response = AuthorizationResponse(record.login.request, query)
            except IssuerRejected:
                # The login stays pending, because the user may go back and allow access.
                if record and not record.is_rejected:
                    await self._storage.save_record(key, copy.replace(record, is_rejected=True), LOGIN_TTL)
                raise
            except InvalidResponse as error:
                if error.reason not in ("unknown_login", "state_mismatch"):
                    await self._storage.delete_record(key)
                elif await manager.load_session():
                    return None
                raise
            await self._storage.delete_record(key)
            try:
                session = await manager.complete_login(record.login, response)
            except AccountChanged:
                # The new login has `prompt=login`, so that the user can return to the original account.
                login = await manager.start_login(record.login.session.params, self.cookies.redirect_uri)
                await self._storage.save_record(
                    key, copy.replace(record, login=login, created_at=time.time()), LOGIN_TTL
                )
                raise
        return LoggedIn(user, server, session.issuer, session.scopes, return_to)

    async def aclose(self) -> None:
        """Close the store."""
        await self._store.aclose()


class _RedirectLogin(LoginMethod):
    """Store a pending login and raise `LoginRequired`, so that the app can redirect the user's browser."""

    def __init__(self, storage: SealedTokenStorage, cookies: LoginCookies, user: str) -> None:
        self.redirect_uri = cookies.redirect_uri
        self._storage = storage
        self._cookies = cookies
        self._user = user

    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        server = manager.config.server
        key = _build_pending_login_key(self.redirect_uri, self._user, server)
        async with self._storage.acquire_lock(key):
            record = await self._storage.load_record(key, _PendingLoginRecord)
            options = manager.config.prompt, manager.config.login_hint
            if record is None or not record.is_reusable_for(params) or record.options != options:
                record = _PendingLoginRecord(await manager.start_login(params, self.redirect_uri), time.time(), options)
                await self._storage.save_record(key, record, LOGIN_TTL)
        state = record.login.request.state

        def set_cookie(response: Response, return_to: str | None) -> None:
            data = LoginCookieData(params.metadata.issuer, self._user, server, return_to)
            self._cookies.set_cookie(response, state, data)

        raise LoginRequired(server, record.login.url, set_cookie, params.is_explicit)


def _build_pending_login_key(redirect_uri: str, user: str, server: str) -> StorageKey:
    return "waiting", redirect_uri, user, server
