"""The issuer requests that create, refresh and end the session of one account at one server."""

import asyncio
import copy
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import httpx2

from ..oauth.authorization_code import AuthorizationResponse, create_authorization_request
from ..oauth.client_auth import OAuthClient
from ..oauth.dpop_signer import DPoPSigner, generate_key
from ..oauth.errors import IssuerRejected, IssuerUnavailable, OAuthError
from ..oauth.token_endpoint import DeviceAuthorization, TokenEndpoint
from ..oauth.urls import canonicalize_resource
from .authorization_params import AuthorizationParams
from .config import OAuthConfig
from .identity import AccountChanged
from .issuer_parameters import get_authorization_parameters, get_login_scopes, get_refresh_scope
from .network import NetworkPolicy, validate_authorization_url
from .registration import DEVICE_CODE_GRANT, ClientRegistrar
from .revocation import MAX_REPLACED_SESSIONS, ReplacedSessions, has_separate_grant, needs_revocation
from .session import OAuthSession, PendingLogin
from .storage import LOCK_TIMEOUT, FileTokenStorage, StorageKey, TokenStorage

AUTHORIZATION_CODE_GRANT = "authorization_code"
CLIENT_CREDENTIALS_GRANT = "client_credentials"

_TRANSIENT_ERRORS = ("server_error", "temporarily_unavailable", "slow_down", "use_dpop_nonce", "invalid_dpop_proof")
"""Token endpoint errors that do not mean that the refresh token is invalid."""

logger = logging.getLogger("mcpguard")


class SessionManager:
    """Create, store, refresh and end the session that `config` identifies."""

    def __init__(self, config: OAuthConfig, storage: TokenStorage, network: NetworkPolicy) -> None:
        self.config = config
        self._storage = storage
        self._network = network
        self._registrar = ClientRegistrar(config, storage)
        self._key = _build_session_key(config)
        self._replaced_key = ("replaced", *self._key)

    async def load_session(self) -> OAuthSession | None:
        """Return the stored session, or None if there is none for the configured issuer and client."""
        session = await self._storage.load_record(self._key, OAuthSession)
        if session is None or not self.config.accepts_issuer(session.issuer):
            return None
        client = self.config.get_client(session.issuer) or session.client
        return session if client.id == session.client.id else None

    def get_session_path(self) -> Path | None:
        """Return the path of the session's file, which may not exist, or None if tokens are not stored in files."""
        return self._storage.get_record_path(self._key) if isinstance(self._storage, FileTokenStorage) else None

    def acquire_login_lock(self, login_timeout: float) -> AbstractAsyncContextManager[None]:
        """Return the lock to hold during a login, so that concurrent requests open only one browser.

        The lock does not block refreshes. `login_timeout` is how long its holder may wait for the user, in seconds.
        """
        return self._storage.acquire_lock(("turn", *self._key), login_timeout + LOCK_TIMEOUT)

    def open_http_client(self, allow_private: bool) -> AbstractAsyncContextManager[httpx2.AsyncClient]:
        """Return an HTTP client for requests to an issuer. See `NetworkPolicy.open_http_client`."""
        return self._network.open_http_client(allow_private)

    async def get_registered_redirect_uri(self, issuer: str) -> str | None:
        """Return the redirect URI of the stored dynamic registration at `issuer`, if there is one."""
        registration = await self._registrar.load_registration(issuer)
        return registration.redirect_uri if registration else None

    async def start_login(self, params: AuthorizationParams, redirect_uri: str) -> PendingLogin:
        """Create an authorization request, and register a client if necessary."""
        stored = await self.load_session() if params.expected_user else None
        prompt = "login" if stored and stored.has_account_conflict else self.config.prompt
        session = await self._start_user_session(params, redirect_uri)
        url, request = create_authorization_request(
            params.metadata,
            client_id=session.client.id,
            redirect_uri=redirect_uri,
            resource=params.resource,
            scopes=get_login_scopes(params),
            nonce=False,
            dpop_jkt=DPoPSigner(session.dpop_key).thumbprint if session.dpop_key else None,
            **get_authorization_parameters(params, prompt, self.config.login_hint),
        )
        if not params.allow_private:
            await validate_authorization_url(url)
        return PendingLogin(url, request, session)

    async def complete_login(self, login: PendingLogin, response: AuthorizationResponse) -> OAuthSession:
        """Redeem the authorization code in `response`, and store the new session."""
        async with self._open_token_endpoint(login.session) as endpoint:
            session = login.session.with_tokens(await endpoint.redeem_code(response))
        await self._save_user_session(session)
        return session

    async def start_device_login(self, params: AuthorizationParams) -> tuple[OAuthSession, DeviceAuthorization]:
        """Return the pending session and the codes of a device grant, after registering a client if necessary."""
        session = await self._start_user_session(params, redirect_uri="")
        async with self._open_token_endpoint(session) as endpoint:
            scope = " ".join(get_login_scopes(params))
            return session, await endpoint.authorize_device(resource=params.resource, scope=scope)

    async def complete_device_login(self, pending: OAuthSession, device_code: str) -> OAuthSession:
        """Redeem `device_code` and store the new session. Raise `IssuerRejected` until the user has approved."""
        async with self._open_token_endpoint(pending) as endpoint:
            tokens = await endpoint.request_grant(DEVICE_CODE_GRANT, resource=pending.resource, device_code=device_code)
        session = pending.with_tokens(tokens)
        await self._save_user_session(session)
        return session

    async def abandon_login(self, login: PendingLogin) -> None:
        """Delete the dynamic registration of a login that received no authorization response.

        An issuer that has deleted the registration never redirects the browser, so this is the only sign of it.
        """
        await self._registrar.delete_registration(login.session.client)

    async def request_grant(self, params: AuthorizationParams, grant_type: str, **parameters: str) -> OAuthSession:
        """Obtain and store a session as the configured client, without user interaction."""
        issuer = params.metadata.issuer
        [client] = self.config.clients.values()
        session = _create_pending_session(self.config, params, OAuthClient(issuer=issuer, id=client.id))
        async with self._open_token_endpoint(session) as endpoint:
            tokens = await endpoint.request_grant(
                grant_type, resource=params.resource, scope=" ".join(params.scopes), **parameters
            )
        # Repeating this grant is the equivalent of a refresh, because its subject is always the client.
        if grant_type == CLIENT_CREDENTIALS_GRANT and (previous := await self.load_session()):
            session = copy.replace(session, login_id=previous.get_login_id())
        session = session.with_tokens(tokens)
        await self._save_session(session)
        return session

    async def refresh_session(self, stale: OAuthSession) -> OAuthSession | None:
        """Return the successor of `stale`, or None if a new login is required.

        If another task or process refreshes first, return its result without contacting the issuer.
        """
        before_lock = await self.load_session()
        async with self._storage.acquire_lock(self._key):
            stored = await self.load_session()
            if stored is None or (stored.access_token, stored.renew_at) != (stale.access_token, stale.renew_at):
                return stored
            if stored.refresh_token is None:
                return None
            # Share the failure of the previous lock holder. Otherwise each waiter would wait for the issuer in turn.
            if before_lock and before_lock.refresh_failed_at != stored.refresh_failed_at:
                raise IssuerUnavailable("the concurrent refresh that this request waited for failed")
            # The issuer consumes the refresh token even if this task is cancelled, so the response must be stored.
            session = copy.replace(stored, params=stale.params, server=self.config.server, account=self.config.account)
            return await _await_shielded(self._redeem_refresh_token(session, stored.refresh_token))

    async def end_session(self) -> bool:
        """Delete the stored session, and revoke its tokens and those that it replaced. Return whether it existed."""
        async with self._storage.acquire_lock(self._key):
            session = await self._storage.load_record(self._key, OAuthSession)
            sessions = await self._load_replaced_sessions()
            await self._storage.delete_record(self._key)
            await self._storage.delete_record(self._replaced_key)
        if session:
            sessions.append(session)
        if errors := [error for error in await asyncio.gather(*map(self._revoke_tokens, sessions)) if error]:
            raise OAuthError("not_revoked", f"The tokens were deleted, but not revoked. {errors[-1]}") from errors[-1]
        return session is not None

    async def _revoke_tokens(self, session: OAuthSession) -> OAuthError | None:
        """Revoke the tokens of `session` if its issuer supports that. Return the error if it fails."""
        if not needs_revocation(session):
            return None
        try:
            async with self._open_token_endpoint(session) as endpoint:
                if session.refresh_token:
                    await endpoint.revoke_token(session.refresh_token, "refresh_token")
                with suppress(IssuerRejected):  # Many issuers cannot revoke a JWT.
                    await endpoint.revoke_token(session.access_token, "access_token")
        except OAuthError as error:
            # Some issuers report a token that is already invalid as an error, contrary to RFC 7009 §2.2.
            is_invalid = isinstance(error, IssuerRejected) and error.error in ("invalid_token", "invalid_grant")
            return None if is_invalid else error
        return None

    async def _redeem_refresh_token(self, session: OAuthSession, refresh_token: str) -> OAuthSession | None:
        """Send the refresh request and store its outcome. The caller must hold the session's lock."""
        stored_data = await self._storage.reserve_space(self._key)  # If this fails, the refresh token stays unused.
        try:
            async with self._open_token_endpoint(session) as endpoint:
                tokens = await endpoint.refresh_tokens(
                    refresh_token, resource=session.resource, scope=get_refresh_scope(session.params)
                )
                refreshed = session.with_tokens(tokens)
        except IssuerUnavailable as error:
            if error.status in (400, 401):  # Some issuers reject an invalid token without an OAuth error code.
                await self._storage.save_record(self._key, copy.replace(session, refresh_token=None))
                return None
            await self._storage.save_record(self._key, copy.replace(session, refresh_failed_at=time.time()))
            raise
        except IssuerRejected as rejection:
            is_misconfigured = rejection.error == "invalid_client" and not session.has_dynamic_client
            if is_misconfigured or rejection.error in _TRANSIENT_ERRORS:
                raise
            await self._storage.save_record(self._key, copy.replace(session, refresh_token=None))
            return None
        await self._storage.save_irreplaceable_record(self._key, refreshed, stored_data)
        return refreshed

    async def _start_user_session(self, params: AuthorizationParams, redirect_uri: str) -> OAuthSession:
        async with self.open_http_client(params.allow_private) as http:
            return _create_pending_session(
                self.config, params, await self._registrar.resolve_client(http, params, redirect_uri)
            )

    async def _save_user_session(self, session: OAuthSession) -> None:
        """Store `session`, unless its login was to continue the session of another user."""
        expected = session.params.expected_user
        if expected and expected.differs_from(session.identity):
            # The tokens are discarded and not revoked, which could end that user's other sessions with this client.
            await self._record_account_conflict()
            command = self.config.format_login_command(session.issuer, session.params.scopes)
            raise AccountChanged(expected, session.identity, command)
        await self._save_session(session)

    async def _record_account_conflict(self) -> None:
        async with self._storage.acquire_lock(self._key):
            if stored := await self.load_session():
                await self._storage.save_record(self._key, copy.replace(stored, has_account_conflict=True))

    async def _save_session(self, session: OAuthSession) -> None:
        """Store the session of a new login. Revoke the tokens that it replaces, or store them for the logout."""
        async with self._storage.acquire_lock(self._key):
            previous = await self._storage.load_record(self._key, OAuthSession)
            if previous and needs_revocation(previous):
                await self._save_replaced_sessions([*await self._load_replaced_sessions(), previous])
            await self._storage.save_record(self._key, session)
        if not previous or not needs_revocation(previous) or not has_separate_grant(previous, session):
            return
        if await self._revoke_tokens(previous) is None:
            with suppress(OAuthError):  # The login has succeeded, and revoking a token twice is harmless.
                async with self._storage.acquire_lock(self._key):
                    replaced = await self._load_replaced_sessions()
                    await self._save_replaced_sessions([other for other in replaced if other != previous])

    async def _load_replaced_sessions(self) -> list[OAuthSession]:
        record = await self._storage.load_record(self._replaced_key, ReplacedSessions)
        return list(filter(needs_revocation, record.sessions)) if record else []

    async def _save_replaced_sessions(self, sessions: list[OAuthSession]) -> None:
        if len(sessions) > MAX_REPLACED_SESSIONS:
            logger.warning("A logout from %s will not revoke the tokens of its oldest login.", sessions[0].resource)
        if sessions:
            record = ReplacedSessions(tuple(sessions[-MAX_REPLACED_SESSIONS:]))
            await self._storage.save_record(self._replaced_key, record)
        else:
            await self._storage.delete_record(self._replaced_key)

    @asynccontextmanager
    async def _open_token_endpoint(self, session: OAuthSession) -> AsyncIterator[TokenEndpoint]:
        dpop_signer = DPoPSigner(session.dpop_key) if session.dpop_key else None
        client = self._registrar.get_client_with_credentials(session.client)
        try:
            async with self.open_http_client(session.params.allow_private) as http:
                yield TokenEndpoint(http, session.params.metadata, client, dpop_signer)
        except IssuerRejected as rejection:
            if rejection.error == "invalid_client":
                await self._registrar.delete_registration(session.client)
            raise


def _build_session_key(config: OAuthConfig) -> StorageKey:
    key = "session", canonicalize_resource(config.server), config.account, config.grant_type
    if config.grant_type == AUTHORIZATION_CODE_GRANT:
        return key
    # Every other grant has exactly one client, and different clients must not share tokens.
    [client] = config.clients.values()
    return *key, client.issuer, client.id


def _create_pending_session(config: OAuthConfig, params: AuthorizationParams, client: OAuthClient) -> OAuthSession:
    dpop_key = generate_key() if params.dpop else None
    return OAuthSession(params=params, client=client, dpop_key=dpop_key, server=config.server, account=config.account)


async def _await_shielded[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine`. If the current task is cancelled, let `coroutine` finish before propagating that."""
    task = asyncio.create_task(coroutine)
    try:
        return await asyncio.shield(task)
    finally:
        with anyio.CancelScope(shield=True):
            await asyncio.gather(asyncio.shield(task), return_exceptions=True)
