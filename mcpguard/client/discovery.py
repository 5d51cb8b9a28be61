"""Discover the resource and the issuer of an MCP server, for every revision of the specification."""

import copy
from collections.abc import Iterable

import httpx2

from ..oauth.discovery import DiscoveryError, IssuerMetadata, IssuerMismatch, discover_issuer
from ..oauth.errors import IssuerUnavailable, OAuthError
from ..oauth.resource_metadata import ResourceMetadata, ResourceMetadataNotFound, discover_resource
from ..oauth.urls import get_origin
from .authorization_params import is_same_issuer, select_issuer
from .config import OAuthConfig

_TENANT_PLACEHOLDER = "{tenantid}"


async def discover_server(
    http: httpx2.AsyncClient, config: OAuthConfig, metadata_url: str | None, preferred_issuers: Iterable[str]
) -> tuple[ResourceMetadata, IssuerMetadata]:
    """Return the metadata of `config.server` and of its issuer, or raise `OAuthError`.

    `metadata_url` is the `resource_metadata` parameter of the server's challenge.
    """
    try:
        resource = await discover_resource(http, config.server, metadata_url)
    except ResourceMetadataNotFound as error:
        try:
            metadata = await _discover_unlisted_issuer(http, config)
        except OAuthError as cause:
            raise error from cause
        resource = ResourceMetadata(resource=config.server, authorization_servers=(metadata.issuer,))
    else:
        if resource.authorization_servers:
            metadata = await fetch_issuer_metadata(http, select_issuer(resource, config.issuer, preferred_issuers))
        else:
            metadata = await _discover_unlisted_issuer(http, config)
    if not config.require_pkce_metadata and not metadata.code_challenge_methods_supported:
        metadata = copy.replace(metadata, code_challenge_methods_supported=("S256",))
    return resource, metadata


async def fetch_issuer_metadata(http: httpx2.AsyncClient, issuer: str) -> IssuerMetadata:
    """Return the metadata of `issuer`, or raise `OAuthError`.

    Its `issuer` member may be another form of the same URL. That form is the one to expect as `iss` (RFC 9207).
    """
    try:
        return await discover_issuer(http, issuer, follow_redirects=True)
    except IssuerMismatch as error:
        if error.metadata and is_same_issuer(error.received, issuer):
            return error.metadata
        if error.metadata and _matches_tenant_template(error.received, issuer):
            return copy.replace(error.metadata, issuer=issuer)
        raise OAuthError("issuer_mismatch", f"The issuer cannot be trusted: {error}.") from error
    except (DiscoveryError, ValueError) as error:
        raise IssuerUnavailable(error) from error


async def _discover_unlisted_issuer(http: httpx2.AsyncClient, config: OAuthConfig) -> IssuerMetadata:
    """Return the metadata of the configured issuer, or else of the server's origin, as in revision 2025-03-26."""
    if config.issuer:
        return await fetch_issuer_metadata(http, config.issuer)
    try:
        return await fetch_issuer_metadata(http, get_origin(config.server))
    except OAuthError as error:
        if not isinstance(error.__cause__, IssuerMismatch):
            raise
        # The server has a copy of another issuer's metadata. That only names the issuer, as `authorization_servers`
        # would: the endpoints must come from the issuer itself.
        return await fetch_issuer_metadata(http, error.__cause__.received)


def _matches_tenant_template(template: str, issuer: str) -> bool:
    """Return whether `template` is the issuer that Entra's metadata has for the multi-tenant `issuer`."""
    return any(
        template.replace(f"/{_TENANT_PLACEHOLDER}/", f"/{tenant}/") == issuer for tenant in ("common", "organizations")
    )
