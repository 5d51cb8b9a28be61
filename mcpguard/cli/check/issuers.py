"""Network checks of an issuer: whether the guard can verify its tokens, and whether clients can log in."""

import secrets
from collections.abc import Callable, Sequence

import httpx2

from ...oauth.discovery import (
    DiscoveryError,
    IssuerMetadata,
    IssuerMismatch,
    discover_issuer,
    get_issuer_metadata_urls,
    get_openid_configuration_url,
)
from ...oauth.http import FetchError
from ...policy import Issuer, PolicyError
from ...policy.issuers import Introspection
from ...policy.presets import TENANT_PLACEHOLDER
from ...tokens.introspection_client import IntrospectionClient
from ...tokens.jwks import fetch_jwks, load_key
from ..report import DiagnosticReport, FindingLevel, append_url_hint

_BROKER_HINT = "put mcpguard's broker in front of this issuer"


async def check_issuer(http_client: httpx2.AsyncClient, issuer: Issuer) -> DiagnosticReport:
    """Check what the guard needs from `issuer`, and also what clients need unless `advertise` is set."""
    report = DiagnosticReport(issuer.url)
    metadata = None
    if issuer.advertise is None or issuer.jwks_url is None:
        metadata = await _check_discovery(http_client, issuer.url, report, "warning" if issuer.jwks_url else "error")
    if metadata or issuer.jwks_url:
        jwks_url = issuer.jwks_url or (metadata.jwks_uri if metadata else None)
        # An issuer that supports introspection may issue only opaque tokens, which need no keys.
        await _check_jwks(http_client, jwks_url, report, "note" if issuer.introspection else "error")
    if issuer.introspection:
        await _check_introspection(http_client, issuer.url, issuer.introspection, report)
    if metadata and issuer.dpop != "accepted" and not metadata.dpop_signing_alg_values_supported:
        level: FindingLevel = "error" if issuer.dpop == "required" else "warning"
        message = f"DPoP is {issuer.dpop}, but the issuer's metadata has no dpop_signing_alg_values_supported."
        report.add_finding(level, "no_dpop", message, "Enable DPoP at the issuer, or remove `dpop` from the policy.")
    if metadata and issuer.advertise is None:
        await _check_metadata_location(http_client, issuer.url, report)
        _check_login_support(metadata, report, "warning")
    return report


async def check_broker_upstream(http_client: httpx2.AsyncClient, url: str) -> DiagnosticReport:
    """Check the broker's identity provider. The broker reads only the OpenID configuration, and verifies ID tokens."""
    report = DiagnosticReport(url)
    if metadata := await _check_discovery(
        http_client, url, report, "error", lambda url: [get_openid_configuration_url(url)]
    ):
        await _check_jwks(http_client, metadata.jwks_uri, report, "error")
        _check_code_flow(metadata, report, "error")
    return report


async def check_authorization_server(
    http_client: httpx2.AsyncClient, url: str, blocking_level: FindingLevel
) -> DiagnosticReport:
    """Check what clients need from the issuer at `url`. Findings that stop a conforming client get `blocking_level`."""
    report = DiagnosticReport(url)
    if metadata := await _check_discovery(http_client, url, report, blocking_level, get_issuer_metadata_urls):
        _check_login_support(metadata, report, blocking_level)
    return report


async def _check_discovery(
    http_client: httpx2.AsyncClient,
    url: str,
    report: DiagnosticReport,
    level: FindingLevel,
    get_metadata_urls: Callable[[str], Sequence[str]] | None = None,
) -> IssuerMetadata | None:
    try:
        metadata = await discover_issuer(http_client, url, get_metadata_urls(url) if get_metadata_urls else ())
    except IssuerMismatch as error:
        message = f"The metadata's `issuer` is {error.received!r}, so clients must reject it."
        if TENANT_PLACEHOLDER in error.received:
            fix = "This is Entra's multi-tenant metadata. Give clients the issuer of their own tenant instead."
        else:
            fix = f"Issuers are compared exactly. If this is the right issuer, replace {url!r} with {error.received!r}."
        report.add_finding(level, "issuer_mismatch", append_url_hint(message, [url], error.received), fix)
    except (DiscoveryError, ValueError) as error:
        fix = "Use the `iss` value of the issuer's tokens as its URL, and check that it is reachable from this host."
        report.add_finding(level, "no_discovery", f"Discovery failed: {error}", fix)
    else:
        report.add_ok("discovery", "Discovery succeeded, and the metadata's `issuer` matches.")
        return metadata
    return None


async def _check_metadata_location(http_client: httpx2.AsyncClient, url: str, report: DiagnosticReport) -> None:
    """Warn if the metadata of the issuer at `url` is only at a URL that the MCP specification does not list."""
    metadata_urls = get_issuer_metadata_urls(url)
    try:
        await discover_issuer(http_client, url, metadata_urls)
    except DiscoveryError:
        message = "The metadata is not at a URL that the MCP specification lists, so most clients cannot log in."
        report.add_warning("nonstandard_metadata_url", message, f"Serve it at {metadata_urls[0]} too.")


def _check_code_flow(metadata: IssuerMetadata, report: DiagnosticReport, level: FindingLevel) -> None:
    if not metadata.authorization_endpoint or not metadata.token_endpoint:
        message = "The metadata lacks authorization_endpoint or token_endpoint, so users cannot log in."
        report.add_finding(level, "no_code_flow", message, "Enable the authorization code grant at the issuer.")


def _check_login_support(metadata: IssuerMetadata, report: DiagnosticReport, blocking_level: FindingLevel) -> None:
    _check_code_flow(metadata, report, blocking_level)
    if "S256" in metadata.code_challenge_methods_supported:
        report.add_ok("pkce", "PKCE with S256 is supported.")
    else:
        message = "The metadata does not list S256 in code_challenge_methods_supported, so clients must reject it."
        report.add_finding(blocking_level, "no_pkce", message, f"Configure the issuer to list it, or {_BROKER_HINT}.")
    if metadata.authorization_response_iss_parameter_supported:
        report.add_ok("rfc9207", "Authorization responses include `iss` (RFC 9207).")
    else:
        message = "The metadata does not advertise the `iss` parameter (RFC 9207), which prevents mix-up attacks."
        report.add_warning("no_rfc9207", message, "Enable it at the issuer, if there is such a setting.")
    methods = {
        "client ID metadata documents": metadata.client_id_metadata_document_supported,
        "dynamic registration": metadata.registration_endpoint,
    }
    if supported_methods := [method for method, is_supported in methods.items() if is_supported]:
        report.add_ok("registration", f"Clients can register through {' or '.join(supported_methods)}.")
    else:
        message = f"The issuer supports neither {' nor '.join(methods)}, so only pre-registered clients can log in."
        report.add_warning("no_registration", message, f"Enable one, pre-register each client, or {_BROKER_HINT}.")


async def _check_jwks(
    http_client: httpx2.AsyncClient, url: str | None, report: DiagnosticReport, level: FindingLevel
) -> None:
    try:
        jwks = await fetch_jwks(http_client, url)
    except (DiscoveryError, FetchError) as error:
        fix = "Check that the JWKS is reachable from this host. To use another URL, set jwks_url under [[issuers]]."
        report.add_finding(level, "no_keys", f"The JWKS could not be fetched: {error}", fix)
        return
    if usable_keys := list(filter(None, map(load_key, jwks))):
        report.add_ok("keys", f"{len(usable_keys)} of the issuer's {len(jwks)} keys can verify signatures.")
    else:
        message = f"None of the {len(jwks)} keys at {url!r} can verify a signature."
        fix = "Configure the issuer to sign with RSA of at least 2048 bits or an elliptic curve, not a shared secret."
        report.add_finding(level, "no_usable_key", message, fix)


async def _check_introspection(
    http_client: httpx2.AsyncClient, issuer_url: str, settings: Introspection, report: DiagnosticReport
) -> None:
    random_token = (settings.token_prefix or "") + secrets.token_urlsafe()
    try:
        response = await IntrospectionClient(issuer_url, settings).introspect_token(http_client, random_token)
    except (DiscoveryError, FetchError, PolicyError) as error:
        fix = "Register a client that may introspect tokens at the issuer, and configure it under `introspection`."
        report.add_error("no_introspection", f"Introspection failed: {error}", fix)
        return
    if response["active"]:
        message = "The issuer reports that a random token is active."
        report.add_error("no_introspection", message, "Do not use this endpoint.")
    else:
        report.add_ok("introspection", "Introspection works with these credentials.")
