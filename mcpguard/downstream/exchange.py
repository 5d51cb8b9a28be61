"""Exchanging the user's token at its issuer: RFC 8693, and Microsoft Entra's on-behalf-of flow."""

import re
from collections.abc import Sequence

import authlib.oauth2  # noqa: F401  # Otherwise the first exchange would block the event loop with this import.

from .._utils.single_flight import SingleFlight
from ..oauth.client_auth import OAuthClient
from ..oauth.discovery import DiscoveryError, IssuerMetadata, discover_issuer
from ..oauth.errors import IssuerRejected, IssuerUnavailable
from ..oauth.http import HTTPClientFactory
from ..oauth.principal import Principal
from ..oauth.token_endpoint import JWT_BEARER_GRANT, TOKEN_EXCHANGE_GRANT, TokenEndpoint, TokenResponse
from ..policy import Issuer
from ..policy.downstream import Downstream
from ..policy.field_types import read_secret_from_env
from .errors import DownstreamConsentRequired, DownstreamDenied, DownstreamError, DownstreamUnavailable
from .tokens import IssuedToken

DEFAULT_LIFETIME = 120
"""The assumed lifetime, in seconds, of a token whose response has no `expires_in`."""

_ACCESS_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:access_token"
_ENTRA_V1_ISSUER = re.compile(r"https://sts\.windows\.net/([^/]+)/")
_INTERACTION_ERRORS = ("consent_required", "interaction_required", "login_required")
# Entra reports missing consent as invalid_grant, and Keycloak as invalid_scope. Only the description identifies it.
_INTERACTION_DESCRIPTION = re.compile(r"(?i)\bconsent|AADSTS(?:65001|50076|50079)\b")
_TEMPORARY_ERRORS = ("temporarily_unavailable", "server_error")
_CLIENT_ERRORS = ("invalid_client", "unauthorized_client", "unsupported_grant_type")
_TOKEN_LIKE_TEXT = re.compile(r"[\w.~+=-]{40,}")


class ExchangeGrant:
    """The grant for the API `name`. Raise `ValueError` if the client secret is not set."""

    def __init__(
        self, name: str, settings: Downstream, issuers: Sequence[Issuer], http_client_factory: HTTPClientFactory
    ) -> None:
        self._name = name
        self._settings = settings
        self._issuer_urls = frozenset(issuer.url for issuer in settings.select_issuer(issuers).expanded)
        self._secret = read_secret_from_env(settings.client_secret_env or "")
        self._http_client_factory = http_client_factory
        self._metadata: dict[str, IssuerMetadata] = {}
        self._discoveries = SingleFlight[str, IssuerMetadata]()

    async def __call__(self, principal: Principal, incoming_token: str) -> IssuedToken:
        # Neither the token nor the client secret may be sent to another issuer.
        if principal.issuer not in self._issuer_urls:
            detail = f"the token is from {principal.issuer!r}, which is not the issuer of this API"
            raise DownstreamDenied(f"This kind of login cannot be used to call {self._name!r}.", detail)
        try:
            response = await self._request_token(principal.issuer, incoming_token)
        except IssuerRejected as rejection:
            raise self._classify_rejection(rejection, principal.issuer, incoming_token) from None
        except (IssuerUnavailable, DiscoveryError) as error:
            self._metadata.pop(principal.issuer, None)  # The endpoint may have moved.
            raise self._build_unavailable_error(str(error)) from None
        if response.token_type.lower() != "bearer" or response.access_token == incoming_token:
            message = f"The issuer returned no usable token for {self._name!r}. Contact the server's operator."
            raise DownstreamDenied(message, f"expected a new Bearer token, got the type {response.token_type!r}")
        lifetime = DEFAULT_LIFETIME if response.expires_in is None else response.expires_in
        return IssuedToken.from_lifetime(response.access_token, lifetime)

    async def _request_token(self, issuer: str, incoming_token: str) -> TokenResponse:
        settings, scope = self._settings, " ".join(self._settings.scopes) or None
        metadata = self._metadata.get(issuer) or await self._discoveries.get_result(
            issuer, lambda: self._load_metadata(issuer)
        )
        is_entra = settings.grant == "on-behalf-of"
        client = OAuthClient(
            issuer=metadata.issuer,
            id=settings.client_id or "",
            secret=self._secret,
            auth_method=settings.auth_method or ("client_secret_post" if is_entra else None),
        )
        async with await self._http_client_factory() as http:
            endpoint = TokenEndpoint(http, metadata, client)
            if is_entra:
                return await endpoint.request_grant(
                    JWT_BEARER_GRANT,
                    resource=None,
                    scope=scope,
                    assertion=incoming_token,
                    requested_token_use="on_behalf_of",
                )
            return await endpoint.request_grant(
                TOKEN_EXCHANGE_GRANT,
                resource=settings.resource,
                audience=settings.audience,
                scope=scope,
                subject_token=incoming_token,
                subject_token_type=_ACCESS_TOKEN_TYPE,
                requested_token_type=_ACCESS_TOKEN_TYPE,
            )

    async def _load_metadata(self, issuer: str) -> IssuerMetadata:
        if self._settings.token_url is not None:
            metadata = IssuerMetadata(issuer=issuer, token_endpoint=self._settings.token_url)
        else:
            # The metadata of an Entra v1 issuer names the v1 endpoint, which does not take `scope`.
            v1_match = _ENTRA_V1_ISSUER.fullmatch(issuer)
            url = f"https://login.microsoftonline.com/{v1_match[1]}/v2.0" if v1_match else issuer
            async with await self._http_client_factory() as http:
                metadata = await discover_issuer(http, url)
        self._metadata[issuer] = metadata
        return metadata

    def _classify_rejection(self, rejection: IssuerRejected, issuer: str, incoming_token: str) -> DownstreamError:
        # The issuer's description may quote the request, possibly truncated.
        detail = str(rejection).replace(incoming_token, "***").replace(self._secret, "***")
        detail = _TOKEN_LIKE_TEXT.sub("***", detail.replace(f" {issuer!r}", ""))
        if rejection.error in _TEMPORARY_ERRORS:
            return self._build_unavailable_error(detail)
        if rejection.error in _CLIENT_ERRORS:
            message = f"The issuer does not let this server request tokens for {self._name!r}. Contact its operator."
            return DownstreamDenied(message, detail)
        if rejection.error in _INTERACTION_ERRORS or _INTERACTION_DESCRIPTION.search(detail):
            message = (
                f"Calling {self._name!r} needs consent or an additional login step at the identity provider. "
                "Log in again, or ask an administrator to grant consent."
            )
            return DownstreamConsentRequired(message, detail)
        return DownstreamDenied(
            f"The issuer denied this user a token for {self._name!r}. Ask for access to it.", detail
        )

    def _build_unavailable_error(self, detail: str) -> DownstreamUnavailable:
        return DownstreamUnavailable(
            f"The issuer of tokens for {self._name!r} is unavailable. Try again later.", detail
        )
