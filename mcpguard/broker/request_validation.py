"""Validation of authorization and token requests, with Authlib.

Authlib's core is synchronous and the store is asynchronous. Authorization codes and refresh tokens are sealed values,
so validation needs no I/O; the caller redeems them in the store afterwards. The field order of the Structs is a
stored format.
"""

import copy
import operator
from collections.abc import Mapping
from typing import Any, ClassVar, Self
from urllib.parse import parse_qs

import msgspec
from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749 import (
    AuthorizationCodeGrant,
    AuthorizationServer,
    ClientCredentialsGrant,
    InvalidGrantError,
    InvalidRequestError,
    OAuth2Request,
    RefreshTokenGrant,
)
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from authlib.oauth2.rfc7636 import CodeChallenge

from ..crypto import StructSealer
from ..oauth.urls import canonicalize_resource
from .clients import AUTH_METHODS, BrokerClient, ClientRegistry
from .errors import InvalidTarget, add_log_detail
from .keys import compute_digest
from .providers import ACCOUNT_PROMPTS, AccountPrompt
from .unsaved_refresh import UnsavedRefresh

MAX_PARAMETERS = 50
MAX_LOGIN_HINT_LENGTH = 254


class Account(msgspec.Struct, frozen=True, array_like=True):
    """A user's account at the provider, as the pages show it."""

    subject_digest: str
    name: str
    is_login_name: bool
    """`name` is what the user types at the provider, so it can serve as `login_hint`."""

    @property
    def login_hint(self) -> str | None:
        return self.name if self.is_login_name else None


class AuthorizationRequest(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A validated authorization request. `client_digest` is the digest of the client ID."""

    client_digest: str
    redirect_uri: str
    has_explicit_redirect_uri: bool
    state: str | None
    code_challenge: str
    scopes: tuple[str, ...]
    client_name: str = ""
    prompt: AccountPrompt | None = None
    login_hint: str | None = None
    expected_account: Account | None = None
    """For a step-up, the account that the client has been using."""

    def is_same_request(self, other: AuthorizationRequest) -> bool:
        """Return True if `other` is the same request of the same client. The PKCE challenge is unique to each."""
        key = operator.attrgetter("client_digest", "redirect_uri", "state", "code_challenge", "scopes")
        return key(self) == key(other)


class AuthorizationCode(msgspec.Struct, frozen=True, array_like=True):
    """The content of an authorization code, with the attributes and methods that Authlib reads."""

    grant_id: str
    client_digest: str
    redirect_uri: str | None
    code_challenge: str
    last_data_loss_time: float
    """The store's value when the code was issued. If it has advanced, a snapshot may have restored a used code."""
    code_challenge_method: ClassVar[str] = "S256"

    def get_redirect_uri(self) -> str | None:
        return self.redirect_uri


class RefreshToken(msgspec.Struct, frozen=True, array_like=True):
    """The content of a refresh token, with the methods that Authlib calls."""

    grant_id: str
    client_digest: str
    generation: int
    scopes: tuple[str, ...]
    unsaved_refresh: UnsavedRefresh | None = None

    def check_client(self, client: BrokerClient) -> bool:
        return self.client_digest == compute_digest(client.id)

    def get_scope(self) -> str:
        return " ".join(self.scopes)


class OAuthRequest(OAuth2Request[BrokerClient, None]):
    """The parameters of a URL-encoded query or form.

    Raises:
        InvalidRequestError: There are too many parameters, or one is repeated and therefore ambiguous. Only
            `resource` may be repeated (RFC 8707).
    """

    def __init__(self, url: str, encoded_params: str, authorization_header: str = "") -> None:
        super().__init__("POST", url, headers={"Authorization": authorization_header})
        self.has_authorization_header = bool(authorization_header)
        try:
            values_by_name = parse_qs(encoded_params, max_num_fields=MAX_PARAMETERS)
        except ValueError:
            raise InvalidRequestError(f"The request has more than {MAX_PARAMETERS} parameters.") from None
        self._resources = values_by_name.pop("resource", [])
        for name, values in values_by_name.items():
            if len(values) > 1:
                error = InvalidRequestError("Only the resource parameter may be repeated.")
                raise add_log_detail(error, f"received {name:.100} {len(values)} times")
        self._set_params({name: values[0] for name, values in values_by_name.items()})

    @property
    def form(self) -> Mapping[str, str]:
        return self.params

    @property
    def prompts(self) -> list[str]:
        """The values of the `prompt` parameter (OpenID Connect Core §3.1.2.1)."""
        return self.params.get("prompt", "").split()

    def replace_params(self, **params: str) -> Self:
        """Return a copy of the request in which `params` are set."""
        request = copy.copy(self)
        request._set_params(self.params | params)
        return request

    def validate_resource(self, expected: str) -> None:
        """Raise `InvalidTarget` if a `resource` parameter differs from `expected`. The parameter is optional.

        Its query is ignored: clients send the URL that they connect to, and `expected` never has one.
        """
        for resource in self._resources:
            if canonicalize_resource(resource).partition("?")[0] != canonicalize_resource(expected):
                raise add_log_detail(InvalidTarget(f"resource must be {expected}."), f"received {resource:.300}")

    def _set_params(self, params: dict[str, str]) -> None:
        self.params = params
        self.payload = BasicOAuth2Payload(params)


class _RequestValidator(AuthorizationServer[BrokerClient, None, None]):
    """An Authlib server that only validates: it creates no responses and sends no signals."""

    defer_anonymous_errors = False

    def __init__(self, resource: str) -> None:
        super().__init__()
        self._resource = resource
        self.register_grant(_CodeGrant, [_RequiredS256Challenge()])
        self.register_grant(_RefreshGrant)
        self.register_grant(_MachineGrant)

    def create_oauth2_request(self, request: OAuthRequest) -> OAuthRequest:
        return request

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        pass


class AuthorizationRequestValidator(_RequestValidator):
    """Validate the authorization requests of one client.

    The caller resolves `client` first, because that may fetch a metadata document and `query_client` is synchronous.
    """

    def __init__(self, resource: str, client: BrokerClient) -> None:
        super().__init__(resource)
        self._client = client

    def query_client(self, client_id: str) -> BrokerClient | None:
        return self._client if client_id == self._client.id else None

    def validate_request(self, request: OAuthRequest, scopes: tuple[str, ...]) -> AuthorizationRequest:
        """Return the validated form of `request`, with `scopes` as its scopes.

        Raises:
            OAuth2Error: The request is invalid. `redirect_uri` is set only if it is registered for the client.
        """
        grant = self.get_consent_grant(request)
        assert grant.redirect_uri is not None
        try:
            request.validate_resource(self._resource)
        except OAuth2Error as error:
            error.redirect_uri = grant.redirect_uri
            raise
        login_hint = request.params.get("login_hint", "")
        return AuthorizationRequest(
            client_digest=compute_digest(self._client.id),
            redirect_uri=grant.redirect_uri,
            has_explicit_redirect_uri="redirect_uri" in request.params,
            state=request.payload.state,
            code_challenge=request.params["code_challenge"],
            scopes=scopes,
            client_name=self._client.name,
            prompt=next((prompt for prompt in ACCOUNT_PROMPTS if prompt in request.prompts), None),
            login_hint=login_hint if 0 < len(login_hint) <= MAX_LOGIN_HINT_LENGTH else None,
        )


class TokenRequestValidator(_RequestValidator):
    """Authenticate clients and validate their token requests."""

    def __init__(
        self,
        resource: str,
        clients: ClientRegistry,
        code_sealer: StructSealer[AuthorizationCode],
        refresh_token_sealer: StructSealer[RefreshToken],
    ) -> None:
        super().__init__(resource)
        self._clients = clients
        self._code_sealer = code_sealer
        self._refresh_token_sealer = refresh_token_sealer

    def query_client(self, client_id: str) -> BrokerClient | None:
        return self._clients.find_client(client_id)

    def validate_request(self, request: OAuthRequest) -> tuple[BrokerClient, AuthorizationCode | RefreshToken | None]:
        """Return the client, and the code or refresh token that `request` presents, or None for `client_credentials`.

        Raises:
            OAuth2Error: Client authentication failed, or the request is invalid.
        """
        code = self._code_sealer.unseal(request.params.get("code", ""))
        if code and "redirect_uri" not in request.params:
            # OAuth 2.1 removes the parameter from the token request, because PKCE binds the code to the client.
            code = copy.replace(code, redirect_uri=None)
        request.authorization_code = code
        request.refresh_token = self._refresh_token_sealer.unseal(request.params.get("refresh_token", ""))
        grant = self.get_token_grant(request)
        grant.validate_token_request()
        request.validate_resource(self._resource)
        if isinstance(grant, _MachineGrant):
            return request.client, None
        return request.client, code if isinstance(grant, _CodeGrant) else request.refresh_token


class _RequiredS256Challenge(CodeChallenge):
    SUPPORTED_CODE_CHALLENGE_METHOD = ["S256"]  # noqa: RUF012

    def is_code_challenge_required(self, request: OAuth2Request[Any, Any]) -> bool:
        return True


class _CodeGrant(AuthorizationCodeGrant[BrokerClient, None, Any]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def query_authorization_code(self, code: str, client: BrokerClient) -> AuthorizationCode:
        unsealed: AuthorizationCode | None = self.request.authorization_code
        if unsealed is None or unsealed.client_digest != compute_digest(client.id):
            raise InvalidGrantError("The code has expired, or this server did not issue it to this client.")
        return unsealed


class _MachineGrant(ClientCredentialsGrant[BrokerClient, None]):
    TOKEN_ENDPOINT_AUTH_METHODS = ["client_secret_basic", "client_secret_post"]  # noqa: RUF012


class _RefreshGrant(RefreshTokenGrant[BrokerClient, None, Any]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def authenticate_refresh_token(self, refresh_token: str) -> RefreshToken:
        unsealed: RefreshToken | None = self.request.refresh_token
        if unsealed is None or not unsealed.check_client(self.request.client):
            raise InvalidGrantError("This server did not issue the refresh token to this client.")
        return unsealed
