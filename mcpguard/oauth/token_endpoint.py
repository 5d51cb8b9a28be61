"""Requests to an issuer's token endpoint (RFC 6749 §3.2) and revocation endpoint (RFC 7009)."""

from collections.abc import Generator
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import httpx2
import msgspec
lazy from authlib.oauth2.rfc6749.parameters import prepare_token_request
lazy from authlib.oauth2.rfc7009 import prepare_revoke_token_request

from .authorization_code import AuthorizationResponse
from .client_auth import OAuthClient
from .discovery import IssuerMetadata
from .dpop_signer import DPoPSigner
from .errors import IssuerRejected, IssuerUnavailable, OAuthError
from .http import FetchError, decode_json_object, send_request

JWT_BEARER_GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"
TOKEN_EXCHANGE_GRANT = "urn:ietf:params:oauth:grant-type:token-exchange"

_Lifetime = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class TokenResponse(msgspec.Struct, frozen=True, kw_only=True):
    """A token response (RFC 6749 §5.1)."""

    access_token: Annotated[str, msgspec.Meta(pattern=r"\A[\x21-\x7e]+\Z")]
    token_type: str = "Bearer"
    expires_in: _Lifetime | None = None
    refresh_token: str | None = None
    scope: str | list[str] | None = None
    id_token: str | None = None

    def __repr__(self) -> str:
        return f"TokenResponse(token_type={self.token_type!r}, scope={self.scope!r})"


class DeviceAuthorization(msgspec.Struct, frozen=True, kw_only=True):
    """A device authorization response (RFC 8628 §3.2).

    Attributes:
        user_code: The code that the user enters, or compares with the one that the issuer shows.
        verification_uri: The URL at which the user enters `user_code`.
        verification_uri_complete: A URL that includes `user_code`, or None.
        expires_in: The lifetime of the codes, in seconds.
    """

    device_code: str
    user_code: str
    verification_uri: str
    verification_uri_complete: str | None = None
    expires_in: _Lifetime = 600
    interval: _Lifetime = 5

    def __repr__(self) -> str:
        return f"DeviceAuthorization(verification_uri={self.verification_uri!r})"


class TokenEndpoint:
    """Send the requests of `client` to its issuer. With `dpop_signer`, token requests carry DPoP proofs.

    Every request raises `IssuerRejected` for an error response, and `IssuerUnavailable` for any other failure.

    Raises:
        OAuthError: `client` belongs to another issuer than `metadata`.
    """

    def __init__(
        self,
        http: httpx2.AsyncClient,
        metadata: IssuerMetadata,
        client: OAuthClient,
        dpop_signer: DPoPSigner | None = None,
    ) -> None:
        if client.issuer != metadata.issuer:
            message = f"The client {client.id!r} belongs to {client.issuer!r}, not to {metadata.issuer!r}."
            raise OAuthError("wrong_issuer", message)
        self._http = http
        self._metadata = metadata
        self._client = client
        self._dpop_signer = dpop_signer

    async def redeem_code(self, response: AuthorizationResponse) -> TokenResponse:
        """Exchange the code in `response` for tokens. Raise `OAuthError` if it is for another client or issuer."""
        request = response.request
        if (request.issuer, request.client_id) != (self._client.issuer, self._client.id):
            raise OAuthError("wrong_issuer", f"The code is for the client {request.client_id!r} of {request.issuer!r}.")
        return await self._request_tokens(
            "authorization_code",
            code=response.code,
            code_verifier=request.verifier,
            redirect_uri=request.redirect_uri,
            resource=request.resource,
        )

    async def refresh_tokens(
        self, refresh_token: str, *, resource: str | None, scope: str | None = None
    ) -> TokenResponse:
        """Exchange `refresh_token` for new tokens (RFC 6749 §6)."""
        return await self._request_tokens("refresh_token", refresh_token=refresh_token, scope=scope, resource=resource)

    async def request_grant(self, grant_type: str, *, resource: str | None, **parameters: str | None) -> TokenResponse:
        """Request tokens with a grant that needs no browser, such as `client_credentials`."""
        if grant_type == "authorization_code":
            raise ValueError("grant_type must not be 'authorization_code'; use redeem_code(), which validates the code")
        return await self._request_tokens(grant_type, resource=resource, **parameters)

    async def authorize_device(self, *, resource: str, scope: str) -> DeviceAuthorization:
        """Request a device code and a user code (RFC 8628 §3.1)."""
        body = urlencode({"resource": resource} | ({"scope": scope} if scope else {}))
        document = await self._post_form(self._metadata.device_authorization_endpoint, body)
        return _convert_response(document, DeviceAuthorization, "device authorization")

    async def revoke_token(self, token: str, hint: str) -> None:
        """Revoke `token` (RFC 7009). `hint` is `access_token` or `refresh_token`."""
        body, _ = prepare_revoke_token_request(token, hint)
        await self._post_form(self._metadata.revocation_endpoint, body)

    async def _request_tokens(self, grant_type: str, **parameters: Any) -> TokenResponse:
        body = prepare_token_request(grant_type, **parameters)
        try:
            document = await self._post_form(self._metadata.token_endpoint, body, self._dpop_signer)
        except IssuerRejected as rejection:
            if rejection.error != "use_dpop_nonce":
                raise
            document = await self._post_form(self._metadata.token_endpoint, body, self._dpop_signer)
        return _convert_response(document, TokenResponse, "token")

    async def _post_form(self, url: str | None, body: str, dpop_signer: DPoPSigner | None = None) -> dict[str, Any]:
        if url is None:
            raise IssuerUnavailable(f"the metadata of {self._metadata.issuer!r} names no endpoint for this request")
        headers, body = self._client.authenticate_request(
            url, body, self._metadata.token_endpoint_auth_methods_supported
        )
        auth = _DPoPAuth(dpop_signer) if dpop_signer else None
        try:
            response, content = await send_request(self._http, "POST", url, headers=headers, content=body, auth=auth)
        except FetchError as error:
            raise IssuerUnavailable(error) from error
        return check_oauth_response(self._metadata.issuer, response.status_code, _decode_body(response, content))


class _DPoPAuth(httpx2.Auth):
    def __init__(self, dpop_signer: DPoPSigner) -> None:
        self._dpop_signer = dpop_signer

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response]:
        request.headers["dpop"] = self._dpop_signer.create_proof(request.method, str(request.url))
        response = yield request
        self._dpop_signer.record_nonce(str(request.url), response.headers)


def _decode_body(response: httpx2.Response, body: bytes) -> dict[str, Any] | None:
    """Return the members of a JSON object or of a form, which GitHub sends if a proxy drops the `Accept` header."""
    document = decode_json_object(body)
    is_form = response.headers.get("content-type", "").lower().startswith("application/x-www-form-urlencoded")
    if document is None and is_form:
        return dict(parse_qsl(body.decode(errors="replace").strip()))
    return document


def _convert_response[T](document: dict[str, Any], response_type: type[T], description: str) -> T:
    if not document:
        raise IssuerUnavailable(f"the {description} response is empty, or is neither a JSON object nor a form")
    # Google and Entra's v1 endpoint use `verification_url`, the member name of a draft of RFC 8628.
    members = {"verification_uri": document.get("verification_url")} | _normalize_token_response(document)
    try:
        return msgspec.convert(members, response_type, strict=False)
    except msgspec.ValidationError as error:
        raise IssuerUnavailable(f"the {description} response is malformed: {error}") from None


def _normalize_token_response(document: dict[str, Any]) -> dict[str, Any]:
    """Return the members of `document` that have a value, so that a blank optional member does not lose a token."""
    if not document.get("access_token") and isinstance(document.get("authed_user"), dict):
        document = document["authed_user"]  # Slack nests a user's token.
    members = {name: value for name, value in document.items() if value not in (None, "")}
    try:
        msgspec.convert(members.get("expires_in"), _Lifetime, strict=False)  # It may be a string.
    except msgspec.ValidationError:
        members.pop("expires_in", None)  # For example -1, for a token that never expires.
    return members


def check_oauth_response(issuer: str, status: int, document: dict[str, Any] | None) -> dict[str, Any]:
    """Return `document`, the body of a response from `issuer`, if the response is successful.

    Raises:
        IssuerRejected: `document` has an `error` member. Some issuers, such as GitHub, send one with HTTP 200.
        IssuerUnavailable: `status` is 429 or 5xx, or is another failure without an `error` member.
    """
    if document and document.get("error") and status < 500 and status != 429:
        raise IssuerRejected(issuer, document["error"], document.get("error_description"))
    if status not in (200, 201, 204):
        raise IssuerUnavailable(f"{issuer!r} responded with HTTP {status}", status)
    return document or {}
