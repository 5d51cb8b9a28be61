"""The identity provider interface, and the base class of the providers that use OAuth."""

import abc
import copy
import time
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import msgspec

from ...oauth.authorization_code import AuthorizationResponse, PendingRequest, create_authorization_request
from ...oauth.client_auth import OAuthClient
from ...oauth.discovery import IssuerMetadata
from ...oauth.errors import IssuerRejected
from ...oauth.http import HTTPClientFactory
from ...oauth.token_endpoint import TokenEndpoint, TokenResponse
from ...oauth.urls import split_url
from ...policy.base import locate_errors
from ...policy.broker import BrokerSettings
from ...policy.field_types import read_secret_from_env

# Any other error, such as `invalid_client` for an expired client secret, concerns the broker and must revoke no grant.
USER_SPECIFIC_ERRORS = (
    "invalid_grant",
    "access_denied",
    "interaction_required",
    "login_required",
    "consent_required",
    "admin_policy_enforced",  # Google
    "org_internal",  # Google
    "bad_refresh_token",  # GitHub
    "bad_verification_code",  # GitHub
    "unverified_user_email",  # GitHub
)

type AccountPrompt = Literal["login", "select_account"]
ACCOUNT_PROMPTS: tuple[AccountPrompt, ...] = "login", "select_account"


class LoginOptions(NamedTuple):
    """The parameters of one login at the provider."""

    prompt: AccountPrompt | None = None
    login_hint: str | None = None
    requests_offline_access: bool = True


class OfflineAccessDenied(Exception):
    """The provider does not allow this user the `offline_access` scope. A login without it can succeed."""


class UpstreamSessionEnded(Exception):
    """The provider no longer confirms the user's identity."""


class UpstreamSession(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The provider's tokens and latest claims for one login. It is stored only sealed, with these field names."""

    access_token: str = ""
    expires_at: float | None = None
    """The Unix time at which `access_token` expires, if the provider has stated it."""
    refresh_token: str | None = None
    id_token: str | None = None
    """An ID token that has not been validated yet."""
    id_token_claims: dict[str, Any] = msgspec.field(name="signed", default_factory=dict)
    """The claims that only the last ID token provided. They apply until the provider sends another ID token."""
    claims: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"UpstreamSession(sub={self.claims.get('sub')!r})"


class IdentityProvider(Protocol):
    """A source of user identities. Methods raise `UpstreamSessionEnded`, `OAuthError` or `ServiceUnavailable`."""

    name: str
    scopes: tuple[str, ...]
    """The scopes that the broker may request from the provider, for display on the consent page."""

    async def start_login(self, options: LoginOptions) -> tuple[str, PendingRequest]:
        """Return the URL to redirect the browser to, and the request to validate the callback against."""

    def parse_callback(self, request: PendingRequest, query: str) -> AuthorizationResponse:
        """Return the validated response to `request` in the callback's `query`."""

    async def complete_login(self, response: AuthorizationResponse) -> UpstreamSession:
        """Redeem the code in `response` and return a session with the user's claims, or raise `OfflineAccessDenied`."""

    def get_login_name(self, claims: dict[str, Any]) -> str | None:
        """Return the name under which the user whom `claims` describes logs in, if it is known."""

    async def refresh_tokens(self, session: UpstreamSession) -> UpstreamSession:
        """Return `session` with new tokens. The caller must store them even if a later step fails."""

    async def fetch_claims(self, session: UpstreamSession) -> UpstreamSession:
        """Return `session` with the user's current claims."""


class OAuthProvider(abc.ABC):
    """An `IdentityProvider` at which the broker is a confidential OAuth client."""

    default_scopes: ClassVar[tuple[str, ...]]
    uses_nonce: ClassVar[bool] = True
    prompt_values: ClassVar[Mapping[AccountPrompt, str]] = {"login": "login", "select_account": "login"}
    """The provider's `prompt` for each of the client's. Many providers reject or ignore `select_account`."""
    login_hint_parameter: ClassVar[str] = "login_hint"
    login_name_claims: ClassVar[tuple[str, ...]] = "email", "preferred_username"

    def __init__(self, settings: BrokerSettings, callback_url: str, http_client_factory: HTTPClientFactory) -> None:
        self.name = split_url(settings.upstream).netloc
        self.scopes = self.default_scopes if settings.upstream_scopes is None else settings.upstream_scopes
        self._uses_default_scopes = settings.upstream_scopes is None
        self._issuer = settings.upstream
        with locate_errors("client_secret_env"):
            secret = read_secret_from_env(settings.client_secret_env or "")
        self._client = OAuthClient(
            issuer=self._issuer, id=settings.client_id or "", secret=secret, auth_method=settings.auth_method
        )
        self._trusts_email = settings.trust_email
        self._callback_url = callback_url
        self._http_client_factory = http_client_factory

    @abc.abstractmethod
    async def get_metadata(self) -> IssuerMetadata:
        """Return the provider's endpoints and capabilities."""

    @abc.abstractmethod
    async def fetch_claims(self, session: UpstreamSession, nonce: str | None = None) -> UpstreamSession:
        """Return `session` with the user's current claims. An ID token must contain `nonce`, if that is given."""

    def get_login_scopes(self, metadata: IssuerMetadata) -> list[str]:
        """Return the scopes for the authorization request."""
        return list(self.scopes)

    def get_extra_login_params(self, scopes: list[str]) -> dict[str, str]:
        """Return provider-specific parameters for an authorization request for `scopes`."""
        return {}

    def get_refresh_scope(self) -> str | None:
        """Return the `scope` parameter for a refresh. None requests the scopes granted before (RFC 6749 §6)."""
        return None

    def get_login_name(self, claims: dict[str, Any]) -> str | None:
        return next((value for name in self.login_name_claims if isinstance(value := claims.get(name), str)), None)

    def parse_callback(self, request: PendingRequest, query: str) -> AuthorizationResponse:
        return AuthorizationResponse(request, query)

    async def start_login(self, options: LoginOptions) -> tuple[str, PendingRequest]:
        metadata = await self.get_metadata()
        scopes = self.get_login_scopes(metadata)
        if not options.requests_offline_access:
            scopes = [scope for scope in scopes if scope != "offline_access"]
        params = self.get_extra_login_params(scopes)
        if options.prompt:
            params["prompt"] = f"{self.prompt_values[options.prompt]} {params.get('prompt', '')}".rstrip()
        if options.login_hint:
            params[self.login_hint_parameter] = options.login_hint
        return create_authorization_request(
            metadata,
            client_id=self._client.id,
            redirect_uri=self._callback_url,
            resource=None,
            scopes=scopes,
            nonce=self.uses_nonce,
            **params,
        )

    async def complete_login(self, response: AuthorizationResponse) -> UpstreamSession:
        try:
            async with await self._http_client_factory() as http:
                tokens = await TokenEndpoint(http, await self.get_metadata(), self._client).redeem_code(response)
        except IssuerRejected as rejection:
            # This is Keycloak's error for a user or client without the offline_access role.
            if rejection.error == "not_allowed" and "offline_access" in response.request.scopes:
                raise OfflineAccessDenied(rejection) from None
            raise
        return await self.fetch_claims(_replace_tokens(UpstreamSession(), tokens), response.request.nonce)

    async def refresh_tokens(self, session: UpstreamSession) -> UpstreamSession:
        if session.refresh_token is None:
            return session
        scope = self.get_refresh_scope()
        try:
            async with await self._http_client_factory() as http:
                endpoint = TokenEndpoint(http, await self.get_metadata(), self._client)
                tokens = await endpoint.refresh_tokens(session.refresh_token, resource=None, scope=scope)
        except IssuerRejected as rejection:
            if rejection.error in USER_SPECIFIC_ERRORS:
                raise UpstreamSessionEnded(rejection) from None
            raise
        return _replace_tokens(session, tokens)


def _replace_tokens(session: UpstreamSession, tokens: TokenResponse) -> UpstreamSession:
    return copy.replace(
        session,
        access_token=tokens.access_token,
        expires_at=time.time() + tokens.expires_in if tokens.expires_in else None,
        refresh_token=tokens.refresh_token or session.refresh_token,
        id_token=tokens.id_token,
    )
