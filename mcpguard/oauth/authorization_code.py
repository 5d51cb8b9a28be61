"""Requests and responses of the authorization code flow: PKCE, `state` and `iss` (RFC 9207). No I/O is done here.

`create_authorization_request` returns the authorization URL and a `PendingRequest` to store. An
`AuthorizationResponse` can be constructed only from a callback that matches that request, and
`TokenEndpoint.redeem_code` accepts no other input.
"""

import secrets
from collections.abc import Iterable
from typing import Literal
from urllib.parse import parse_qsl

import msgspec
lazy from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
lazy from authlib.oauth2.rfc7636 import create_s256_code_challenge

from .discovery import IssuerMetadata
from .errors import InvalidResponse, IssuerRejected, OAuthError
from .urls import validate_secure_url

MAX_QUERY_SIZE = 16 * 1024


class PendingRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The state of an authorization request until its callback arrives.

    It contains the PKCE verifier, so it must be sealed if it leaves the process.
    """

    version: Literal[1] = 1
    issuer: str
    iss_parameter_supported: bool = msgspec.field(name="iss_promised")
    client_id: str
    redirect_uri: str
    resource: str | None
    scopes: tuple[str, ...]
    state: str
    verifier: str
    nonce: str | None = None

    def __repr__(self) -> str:
        return f"PendingRequest(issuer={self.issuer!r}, client_id={self.client_id!r})"


def create_authorization_request(
    metadata: IssuerMetadata,
    *,
    client_id: str,
    redirect_uri: str,
    resource: str | None,
    scopes: Iterable[str] = (),
    nonce: bool = False,
    **extra_parameters: str | None,
) -> tuple[str, PendingRequest]:
    """Return the authorization URL, and the pending request against which the response is validated.

    If `nonce` is true, the request has an OpenID Connect nonce. `extra_parameters` are added to the URL's query.

    Raises:
        OAuthError: The issuer does not advertise PKCE with S256, or its authorization endpoint is not secure.
    """
    if "S256" not in map(str.upper, metadata.code_challenge_methods_supported):
        raise OAuthError("pkce_unsupported", f"The issuer {metadata.issuer!r} does not advertise PKCE with S256.")
    endpoint = metadata.authorization_endpoint or ""
    try:
        validate_secure_url(endpoint)
    except ValueError as error:
        message = f"The authorization endpoint {endpoint!r:.300} of {metadata.issuer!r} is unusable: {error}."
        raise OAuthError("unsafe_url", message) from None
    pending = PendingRequest(
        issuer=metadata.issuer,
        iss_parameter_supported=metadata.authorization_response_iss_parameter_supported,
        client_id=client_id,
        redirect_uri=redirect_uri,
        resource=resource,
        scopes=tuple(scopes),
        state=secrets.token_urlsafe(32),
        verifier=secrets.token_urlsafe(48),
        nonce=secrets.token_urlsafe(32) if nonce else None,
    )
    url = prepare_grant_uri(
        endpoint,
        client_id,
        "code",
        redirect_uri,
        " ".join(pending.scopes),
        pending.state,
        code_challenge=create_s256_code_challenge(pending.verifier),
        code_challenge_method="S256",
        resource=resource,
        nonce=pending.nonce,
        **extra_parameters,
    )
    return _remove_overridden_parameters(url), pending


def _remove_overridden_parameters(url: str) -> str:
    """Return `url` with only the last value of each parameter, because an endpoint's own query may repeat ours."""
    base, _, query = url.partition("?")
    return f"{base}?{'&'.join({pair.partition('=')[0]: pair for pair in query.split('&')}.values())}"


class AuthorizationResponse:
    """An authorization code that matches `request` and comes from its issuer.

    The constructor validates the callback's `query`, so every instance is valid.

    Raises:
        InvalidResponse: `query` is malformed or does not match `request`.
        IssuerRejected: `query` is an error response from the expected issuer.
    """

    __slots__ = ("code", "request")

    def __init__(self, request: PendingRequest, query: str) -> None:
        parameters = parse_callback_query(query)
        validate_state(request.state, parameters)
        validate_issuer(request.issuer, request.iss_parameter_supported, parameters)
        if "error" in parameters:
            raise IssuerRejected(request.issuer, parameters["error"], parameters.get("error_description"))
        if not parameters.get("code"):
            raise InvalidResponse("malformed_response", "The authorization response has no code parameter.")
        self.request = request
        self.code = parameters["code"]


def parse_callback_query(query: str) -> dict[str, str]:
    """Return the parameters in `query`. Raise `InvalidResponse` if it is too long or has an ambiguous duplicate."""
    if len(query) > MAX_QUERY_SIZE:
        message = f"The authorization response must be at most {MAX_QUERY_SIZE} bytes, got {len(query)}."
        raise InvalidResponse("malformed_response", message)
    pairs = parse_qsl(query, keep_blank_values=True)
    parameters = dict(pairs)
    if len(parameters) != len(pairs):
        raise InvalidResponse("malformed_response", "The authorization response repeats a parameter.")
    return parameters


def validate_state(state: str, parameters: dict[str, str]) -> None:
    """Raise `InvalidResponse` unless the `state` parameter equals `state`."""
    if not secrets.compare_digest(parameters.get("state", "").encode(), state.encode()):
        raise InvalidResponse("state_mismatch", "The state parameter does not match the authorization request.")


def validate_issuer(issuer: str, iss_parameter_supported: bool, parameters: dict[str, str]) -> None:
    """Validate the `iss` parameter as RFC 9207 §2.4 and the MCP specification require, or raise `InvalidResponse`.

    The comparison uses no normalization, and the error does not include the received value.
    """
    if "iss" not in parameters:
        if iss_parameter_supported:
            message = f"The authorization response has no iss parameter, although {issuer!r} advertises it."
            raise InvalidResponse("iss_missing", message)
    elif parameters["iss"] != issuer:
        raise InvalidResponse("iss_mismatch", f"The iss parameter of the authorization response is not {issuer!r}.")
