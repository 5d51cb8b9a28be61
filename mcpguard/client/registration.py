"""The client's identity at an issuer: preregistered, a client ID metadata document, or registered (RFC 7591)."""

import time
from collections.abc import Sequence
from typing import Any

import httpx2
import msgspec

from ..oauth.client_auth import OAuthClient
from ..oauth.discovery import DEFAULT_GRANT_TYPES, IssuerMetadata
from ..oauth.errors import IssuerRejected, IssuerUnavailable, OAuthError
from ..oauth.http import FetchError, request_json
from ..oauth.token_endpoint import check_oauth_response
from ..oauth.urls import is_loopback
from .authorization_params import AuthorizationParams, merge_scopes
from .config import OAuthConfig
from .storage import StorageKey, TokenStorage

DEVICE_CODE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
REGISTRATION_TTL = 30 * 24 * 3600
"""Time, in seconds, for which new logins reuse a registration.

Issuers delete idle registrations, and report that only to the browser.
"""


class DynamicRegistration(msgspec.Struct, frozen=True):
    """The stored result of a dynamic client registration."""

    client: OAuthClient
    redirect_uri: str
    scopes: tuple[str, ...]
    """The registered scopes. Empty if the issuer does not restrict the client's scopes."""
    expires_at: float = msgspec.field(name="expires")

    def is_valid_for(self, redirect_uri: str, scopes: Sequence[str]) -> bool:
        has_scopes = not self.scopes or set(scopes) <= set(self.scopes)
        return has_scopes and self.redirect_uri == redirect_uri and time.time() < self.expires_at


class _RegistrationResponse(msgspec.Struct):
    client_id: str
    client_secret: str | None = None
    client_secret_expires_at: float | None = None
    token_endpoint_auth_method: str | None = None


class ClientRegistrar:
    """Select the client for a login, and manage the stored dynamic registrations."""

    def __init__(self, config: OAuthConfig, storage: TokenStorage) -> None:
        self._config = config
        self._storage = storage

    def get_client_with_credentials(self, client: OAuthClient) -> OAuthClient:
        """Return the configured client, which has the secrets, if the stored `client` is that one; else `client`."""
        configured = self._config.get_client(client.issuer)
        return configured if configured and configured.id == client.id else client

    async def load_registration(self, issuer: str) -> DynamicRegistration | None:
        return await self._storage.load_record(self._build_key(issuer), DynamicRegistration)

    async def resolve_client(
        self, http: httpx2.AsyncClient, params: AuthorizationParams, redirect_uri: str
    ) -> OAuthClient:
        """Return the client for a login, in the MCP specification's order of preference.

        `redirect_uri` is empty for the device grant. The result may be stored: it omits the secrets of a configured
        client.
        """
        issuer = params.metadata.issuer
        if configured := self._config.get_client(issuer):
            return OAuthClient(issuer=issuer, id=configured.id)
        if self._config.client_metadata_url and params.metadata.client_id_metadata_document_supported:
            return OAuthClient(issuer=issuer, id=self._config.client_metadata_url)
        key = self._build_key(issuer)
        async with self._storage.acquire_lock(key):
            registration = await self.load_registration(issuer)
            if registration is None or not registration.is_valid_for(redirect_uri, params.scopes):
                registration = await self._register_client(http, params, redirect_uri)
                await self._storage.save_record(key, registration)
        return registration.client

    async def delete_registration(self, client: OAuthClient) -> None:
        """Delete the stored registration if it belongs to `client`, so that the next login registers again."""
        key = self._build_key(client.issuer)
        async with self._storage.acquire_lock(key):
            registration = await self.load_registration(client.issuer)
            if registration and registration.client.id == client.id:
                await self._storage.delete_record(key)

    def _build_key(self, issuer: str) -> StorageKey:
        # The name and the redirect URI separate the registrations of programs that share a storage.
        return "client", issuer, self._config.client_name, self._config.redirect_uri

    async def _register_client(
        self, http: httpx2.AsyncClient, params: AuthorizationParams, redirect_uri: str
    ) -> DynamicRegistration:
        metadata = params.metadata
        request = _build_client_metadata(self._config.client_name, metadata, redirect_uri)
        # The registered scopes only limit later requests. Registering all of them lets a step-up keep its client id.
        scopes = merge_scopes(metadata.scopes_supported, params.scopes)
        scope_member = {"scope": " ".join(scopes)} if scopes else {}
        try:
            document = await _post_registration(http, metadata, request | scope_member)
        except IssuerRejected:
            # Some issuers reject a registration that has a scope, or a grant type that they do not list.
            supported = metadata.grant_types_supported
            rejects_refresh = supported != DEFAULT_GRANT_TYPES and "refresh_token" not in supported
            if not scopes and not rejects_refresh:
                raise
            scopes = ()
            if rejects_refresh:
                request["grant_types"].remove("refresh_token")
            document = await _post_registration(http, metadata, request)
        try:
            response = msgspec.convert(
                {name: value for name, value in document.items() if value != ""}, _RegistrationResponse, strict=False
            )
            auth_method = response.token_endpoint_auth_method or request["token_endpoint_auth_method"]
            client = OAuthClient(
                issuer=metadata.issuer,
                id=response.client_id,
                secret=response.client_secret,
                auth_method=auth_method if response.client_secret else "none",
            )
        except ValueError as error:
            raise IssuerUnavailable(f"the registration response is invalid: {error}") from None
        # The response has all registered metadata (RFC 7591 §3.2.1), so without `scope` a step-up can keep this client.
        if not document.get("scope"):
            scopes = ()
        expires_at = time.time() + REGISTRATION_TTL
        if response.client_secret_expires_at:
            expires_at = min(expires_at, response.client_secret_expires_at)
        return DynamicRegistration(client, redirect_uri, scopes, expires_at)


def _build_client_metadata(client_name: str, metadata: IssuerMetadata, redirect_uri: str) -> dict[str, Any]:
    is_native = not redirect_uri or is_loopback(redirect_uri)
    secret_methods = ("client_secret_basic", "client_secret_post")
    preferred_methods = ("none", *secret_methods) if is_native else (*secret_methods, "none")
    supported = metadata.token_endpoint_auth_methods_supported
    return {
        "client_name": client_name,
        "application_type": "native" if is_native else "web",
        "redirect_uris": [redirect_uri] if redirect_uri else [],
        "grant_types": ["authorization_code" if redirect_uri else DEVICE_CODE_GRANT, "refresh_token"],
        "response_types": ["code"] if redirect_uri else [],
        "token_endpoint_auth_method": next((method for method in preferred_methods if method in supported), "none"),
    }


async def _post_registration(
    http: httpx2.AsyncClient, metadata: IssuerMetadata, request: dict[str, Any]
) -> dict[str, Any]:
    if metadata.registration_endpoint is None:
        message = (
            f"The issuer {metadata.issuer!r} has no registration_endpoint. "
            "Register a client there, and pass it as client= or --client-id."
        )
        raise OAuthError("no_client", message)
    try:
        return check_oauth_response(
            metadata.issuer, *await request_json(http, "POST", metadata.registration_endpoint, json=request)
        )
    except FetchError as error:
        raise IssuerUnavailable(error) from error
