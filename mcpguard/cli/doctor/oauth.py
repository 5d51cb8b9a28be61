"""Checks of the 401 challenge and the resource metadata (RFC 9728), and diagnosis of a rejected token."""

import time
from dataclasses import dataclass

import httpx2

from ...oauth.discovery import fetch_document
from ...oauth.http import FetchError
from ...oauth.resource_metadata import ResourceMetadata, get_resource_metadata_urls, is_within_resource
from ...oauth.urls import canonicalize_resource
from ...oauth.www_authenticate import parse_challenges
from ...tokens.jws import UnverifiedJWT
from ...wire.errors import InvalidToken
from ..mcp_client import MCPResponse
from ..report import DiagnosticReport, append_url_hint


class _LenientMetadata(ResourceMetadata, frozen=True, kw_only=True):
    """Accepts a missing or empty `authorization_servers`, so that it is reported as a finding of its own."""

    authorization_servers: tuple[str, ...] = ()


@dataclass(frozen=True)
class MetadataDocument:
    """Resource metadata, and the URL that served it."""

    url: str
    metadata: ResourceMetadata


@dataclass(frozen=True)
class MetadataNotFound:
    """No URL served resource metadata. `reason` has the error for each URL."""

    reason: str


def get_oauth_challenge(response: MCPResponse) -> dict[str, str] | None:
    """Return the parameters of the Bearer challenge, or else of the DPoP challenge, or None if there is neither."""
    challenges = parse_challenges(response.get_header("www-authenticate"))
    return challenges.get("bearer", challenges.get("dpop"))


def check_challenge(response: MCPResponse, url: str, report: DiagnosticReport) -> str | None:
    """Check the challenge of a 401 `response`, and return its `resource_metadata` URL if it has one."""
    challenge = get_oauth_challenge(response)
    fix = f'Send the 401 with WWW-Authenticate: Bearer resource_metadata="{get_resource_metadata_urls(url)[0]}"'
    if challenge is None:
        if renamed_headers := [name for name in response.http_response.headers if name.endswith("-www-authenticate")]:
            fix = f"A gateway renamed the header to {renamed_headers[0]}. Configure it to forward the header unchanged."
        report.add_error("no_challenge", "The 401 has no Bearer challenge, so clients cannot detect OAuth.", fix)
        return None
    if "resource_metadata" not in challenge:
        report.add_warning("no_resource_metadata", "The challenge has no resource_metadata parameter.", fix)
        return None
    scopes = challenge.get("scope", "")
    scope_description = f"the scopes {scopes!r}" if scopes else "no scopes"
    report.add_ok("challenge", f"Without a token the server returns 401, with a challenge for {scope_description}.")
    if "offline_access" in scopes.split():
        message = "The challenge requires offline_access, which concerns only the client and its issuer."
        report.add_warning("offline_access", message, "Remove it from the required scopes.")
    return challenge["resource_metadata"]


async def fetch_resource_metadata(
    http_client: httpx2.AsyncClient, urls: list[str]
) -> MetadataDocument | MetadataNotFound:
    """Return the first document at `urls`, even if a client would reject its content."""
    errors = []
    for url in urls:
        try:
            return MetadataDocument(url, await fetch_document(http_client, url, _LenientMetadata))
        except FetchError as error:
            errors.append(str(error))
    return MetadataNotFound("; ".join(errors))


async def check_metadata_location(
    http_client: httpx2.AsyncClient, url: str, challenge_url: str | None, report: DiagnosticReport
) -> MetadataDocument | None:
    """Check that the metadata is at `challenge_url` and at a well-known URL for `url`. Return it if it is at either."""
    well_known_urls = get_resource_metadata_urls(url)
    document = well_known = await fetch_resource_metadata(http_client, well_known_urls)
    is_already_fetched = isinstance(well_known, MetadataDocument) and well_known.url == challenge_url
    if challenge_url is not None and not is_already_fetched:
        document = await fetch_resource_metadata(http_client, [challenge_url])
    routing_fix = f"Route {well_known_urls[0]} to the server, without requiring a token."
    if isinstance(document, MetadataNotFound):
        message = f"The resource metadata could not be fetched: {document.reason}."
        message = append_url_hint(message, well_known_urls, challenge_url)
        if isinstance(well_known, MetadataDocument):
            report.add_error("wrong_metadata_url", message, f"Set resource_metadata to {well_known.url}, which works.")
            return well_known
        report.add_error("no_metadata", message, routing_fix)
        return None
    report.add_ok("metadata", f"The resource metadata is at {document.url}.")
    if isinstance(well_known, MetadataNotFound):
        message = "The metadata is not at a well-known URL, which a client uses if it has received no challenge."
        report.add_warning("metadata_not_well_known", message, routing_fix)
    return document


def check_metadata_content(metadata: ResourceMetadata, url: str, report: DiagnosticReport) -> None:
    """Check that the metadata's `resource` matches `url`, and that it lists an authorization server."""
    resource = metadata.resource
    message = append_url_hint(f"The metadata's resource is {resource!r}, not {url!r}.", [url], resource)
    if resource == url:
        report.add_ok("resource", "The metadata's resource is this URL.")
    elif canonicalize_resource(resource) == canonicalize_resource(url):
        fix = "Use the identical string for both: some clients and issuers compare them exactly."
        report.add_warning("resource_spelling", message, fix)
    elif is_within_resource(resource, url):
        message += " It includes this URL, but its tokens may also be valid for other servers under it."
        fix = f"To restrict tokens to this server, set the resource to {url!r}."
        report.add_note("resource_is_broader", message, fix)
    else:
        if is_within_resource(url, resource):
            fix = f"Pass the endpoint's complete URL, {resource!r}."
        else:
            fix = f"Set the resource to the public URL, {url!r}; or connect to {resource!r}, if that is the public one."
        report.add_error("resource_mismatch", f"{message} Clients must reject it.", fix)
    if not metadata.authorization_servers:
        message = "The metadata lists no authorization server, so clients cannot log in."
        report.add_error("no_authorization_server", message, "List the issuer in authorization_servers.")


def report_rejected_token(
    response: MCPResponse, token: str, metadata: ResourceMetadata | None, report: DiagnosticReport
) -> None:
    """Add an error with the likely reason why the server rejected `token` with `response`."""
    challenge = get_oauth_challenge(response) or {}
    if challenge.get("error") == "insufficient_scope":
        fix = f"Get a token with the scopes {challenge.get('scope', 'that the server requires')!r}."
        report.add_error("insufficient_scope", f"The token lacks a required scope: {response}.", fix)
        return
    cause, fix = _infer_rejection_cause(token, metadata)
    report.add_error("token_refused", f"The token was rejected: {response}. {cause}", fix)


def _infer_rejection_cause(token: str, metadata: ResourceMetadata | None) -> tuple[str, str]:
    """Return the likely cause and its fix, based on the token's unverified claims."""
    if metadata and metadata.dpop_bound_access_tokens_required:
        return "The server requires DPoP, and this command sends bearer tokens.", "Use a client that supports DPoP."
    try:
        claims = UnverifiedJWT.parse(token).claims
    except InvalidToken:
        cause = "It is not a JWT. Some issuers return opaque tokens unless the request names a registered API."
        return cause, "Request a token for this resource, or configure introspection on the server."
    if isinstance(expiry := claims.get("exp"), int | float) and expiry < time.time():
        return "It has expired.", "Get a new token."
    if claims.get("cnf"):
        return "It is bound to a key, and this command sends bearer tokens.", "Get a token without DPoP."
    if metadata:
        issuer, servers = claims.get("iss"), metadata.authorization_servers
        if issuer not in servers:
            cause = f"Its issuer is {issuer!r}, and the metadata lists {list(servers)}."
            fix = "Configure the server to trust the token's exact `iss` value, or log in at a listed issuer."
            return append_url_hint(cause, servers, issuer), fix
        audience, resource = claims.get("aud"), metadata.resource
        audiences = audience if isinstance(audience, list) else [audience]
        if resource not in audiences:
            cause = f"Its audience is {audience!r}, and the resource is {resource!r}."
            fix = "Configure the issuer to put the resource in `aud`, or accept that audience if no other server does."
            return append_url_hint(cause, [resource], audience), fix
    return "Its claims do not show why.", "Check the server's log."
