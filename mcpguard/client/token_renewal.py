"""Select the next token to send: one that another task or process stored, a refreshed one, or one from a new login."""

import asyncio
import copy
import logging
import time
from dataclasses import dataclass, field

import httpx2

from ..oauth.errors import OAuthError
from ..oauth.resource_metadata import ResourceMetadataNotFound
from .authorization_params import (
    AuthChallenge,
    AuthorizationParams,
    merge_scopes,
    select_scopes,
    should_use_dpop,
)
from .config import OAuthConfig
from .discovery import discover_server
from .logins import LoginMethod
from .network import NetworkPolicy
from .sdk_compat import has_undetectable_connect_timeout
from .session import OAuthSession
from .session_manager import SessionManager

REJECTED_TOKEN_COOLDOWN = 60
"""Time, in seconds, for which a token is not replaced if the server rejected it immediately after it was issued."""

_ALLOW_PRIVATE_EXTENSION = "mcpguard.allow_private"

logger = logging.getLogger("mcpguard")


@dataclass
class RetryState:
    """The state of one application request across its retries."""

    is_login_allowed: bool
    is_request: bool = True
    """False for `ensure_login`, which no request timeout cancels."""
    renewal_count: int = 0
    started_at: float = field(default_factory=time.monotonic)


class TokenRenewer:
    """Decide when to refresh a session and when to log in again."""

    def __init__(
        self, config: OAuthConfig, session_manager: SessionManager, network: NetworkPolicy, login_method: LoginMethod
    ) -> None:
        self._config = config
        self._session_manager = session_manager
        self._network = network
        self._login_method = login_method
        self._login_error: OAuthError | None = None
        self._login_failed_at = 0.0
        self._rejected_token = ""
        self._cooldown_ends_at = 0.0

    async def get_initial_session(self, stored: OAuthSession, retry_state: RetryState) -> OAuthSession:
        """Return the session for the first attempt of a request: `stored`, after any step-up or refresh it needs."""
        # Request the configured scopes without waiting for a challenge: a server may send none, and instead omit
        # the items that require these scopes from its lists.
        required = copy.replace(stored.params, scopes=merge_scopes(stored.params.scopes, self._config.scopes))
        if not stored.params.includes(required) and (session := await self._log_in_once(required, stored, retry_state)):
            return session
        if not stored.is_refresh_due:
            return stored
        try:
            return await self._session_manager.refresh_session(stored) or stored
        except OAuthError as error:
            # The token may still be valid. If it is not, the 401 response triggers another refresh, which raises.
            logger.warning("Failed to refresh the token for %s. %s", stored.resource, error)
            return stored

    async def get_retry_session(
        self, response: httpx2.Response, rejected: OAuthSession | None, retry_state: RetryState
    ) -> OAuthSession | None:
        """Return the session to retry with after `response` rejected a request, or None if a retry would not help."""
        if newer := await self._load_newer_session(rejected):
            return newer
        params = await self.discover_params(response, rejected)
        if rejected and rejected.params.includes(params):
            if response.status_code == 403:
                return None  # All these scopes were requested before, and the issuer granted what it allows.
            if retry_state.renewal_count:
                self._start_cooldown(rejected)
            if self._is_in_cooldown(rejected):
                return None
            # Refresh with the metadata that was just discovered, in case the issuer's endpoints have changed.
            updated = copy.replace(rejected.params, metadata=params.metadata, allow_private=params.allow_private)
            if refreshed := await self._session_manager.refresh_session(copy.replace(rejected, params=updated)):
                return refreshed
        return await self._log_in_once(params, rejected, retry_state)

    async def ensure_session(self, *, allow_expired: bool) -> OAuthSession | None:
        """Return a session after any refresh or login that it needs, or None if the server has no authorization.

        With `allow_expired`, an expired session is returned if the issuer is unavailable to refresh it.
        """
        retry_state = RetryState(is_login_allowed=True, is_request=False)
        session = await self._session_manager.load_session()
        if session is not None:
            await self.get_initial_session(session, retry_state)
            session = await self._session_manager.load_session()  # A rejected refresh token has been removed.
        if session and session.is_expired and session.refresh_token:
            if allow_expired:
                return session
            if refreshed := await self._session_manager.refresh_session(session):
                return refreshed
        if session and not session.is_expired:
            return session
        response = await self.request_challenge()
        try:
            params = await self.discover_params(response, session)
        except ResourceMetadataNotFound:
            if response.status_code in (401, 403, 404) or response.status_code >= 500:
                raise
            return None
        return await self._log_in_once(params, session, retry_state)

    async def request_challenge(self) -> httpx2.Response:
        """Send the server a request without a token, and return the response without its body."""
        ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
        headers = {"accept": "application/json, text/event-stream"}
        async with (
            self._network.open_http_client(allow_private=True) as http,
            http.stream("POST", self._config.server, json=ping, headers=headers) as response,
        ):
            # The peer address is available only while the connection is open.
            response.extensions[_ALLOW_PRIVATE_EXTENSION] = await self._network.is_private_access_allowed(response)
        return response

    async def log_in(self, params: AuthorizationParams) -> OAuthSession:
        """Log in, even if a session is stored."""
        async with self._session_manager.acquire_login_lock(self._login_method.timeout):
            return await self._login_method.log_in(self._session_manager, copy.replace(params, is_explicit=True))

    async def discover_params(self, response: httpx2.Response, previous: OAuthSession | None) -> AuthorizationParams:
        """Fetch the resource metadata for the challenge in `response`, and then the metadata of its issuer."""
        challenge = AuthChallenge.from_headers(response.headers)
        preferred_issuers = list(self._config.clients)
        if previous:
            preferred_issuers.append(previous.issuer)
        allow_private = response.extensions.get(_ALLOW_PRIVATE_EXTENSION)
        if allow_private is None:
            allow_private = await self._network.is_private_access_allowed(response)
        async with self._network.open_http_client(allow_private) as http:
            resource, metadata = await discover_server(http, self._config, challenge.metadata_url, preferred_issuers)
        previous_scopes = previous.params.scopes if previous and previous.issuer == metadata.issuer else ()
        return AuthorizationParams(
            metadata=metadata,
            resource=resource.resource,
            scopes=select_scopes(resource, challenge, self._config.scopes, previous_scopes),
            dpop=self._config.dpop and should_use_dpop(resource, challenge, metadata),
            allow_private=allow_private,
        )

    async def _log_in_once(
        self, params: AuthorizationParams, previous: OAuthSession | None, retry_state: RetryState
    ) -> OAuthSession | None:
        """Share one login and its error between concurrent requests, so that the user is prompted only once."""
        if not retry_state.is_login_allowed:
            return None
        async with self._session_manager.acquire_login_lock(self._login_method.timeout):
            if newer := await self._load_newer_session(previous):
                return newer
            if self._login_error and self._login_failed_at > retry_state.started_at:
                raise self._login_error
            is_user_blocking_request = retry_state.is_request and self._login_method.timeout > 0
            if is_user_blocking_request and has_undetectable_connect_timeout():
                self._log_timeout_hint(params, "A request is waiting for the user to log in.")
            try:
                return await self._continue_session(params, previous)
            except asyncio.CancelledError as cancellation:
                if is_user_blocking_request:
                    event = "A request was cancelled while it waited for the user to log in."
                    cancellation.add_note(self._log_timeout_hint(params, event))
                raise
            except OAuthError as error:
                self._login_error = error
                self._login_failed_at = time.monotonic()
                raise

    async def _continue_session(self, params: AuthorizationParams, previous: OAuthSession | None) -> OAuthSession:
        """Log in. A step-up must return the user of `previous`; after its end, another user causes a warning."""
        previous_user = previous.identity if previous and previous.issuer == params.metadata.issuer else None
        is_step_up = previous is not None and not previous.params.includes(params)
        params = copy.replace(params, expected_user=previous_user if is_step_up else None, is_explicit=False)
        session = await self._login_method.log_in(self._session_manager, params)
        if previous_user and previous_user.differs_from(session.identity):
            logger.warning("The session at %s has ended, and the new login is for another account.", session.resource)
        return session

    def _log_timeout_hint(self, params: AuthorizationParams, event: str) -> str:
        """Log and return how to log in beforehand, because a framework's timeout error does not mention the login."""
        command = self._config.format_login_command(params.metadata.issuer, params.scopes)
        message = (
            f"{event} To avoid a framework's timeout, log in before connecting: call OAuth.ensure_login() or "
            f"OAuth.ensure_login_sync(), or run: {command}"
        )
        logger.warning("%s", message)
        return message

    def _start_cooldown(self, session: OAuthSession) -> None:
        self._rejected_token = session.access_token
        self._cooldown_ends_at = time.time() + REJECTED_TOKEN_COOLDOWN

    def _is_in_cooldown(self, session: OAuthSession) -> bool:
        return session.access_token == self._rejected_token and time.time() < self._cooldown_ends_at

    async def _load_newer_session(self, previous: OAuthSession | None) -> OAuthSession | None:
        stored = await self._session_manager.load_session()
        if stored and previous and stored.access_token == previous.access_token:
            return None
        return stored
