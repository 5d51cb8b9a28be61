"""Discovery and validation of issuer metadata (RFC 8414, OpenID Connect Discovery)."""

from collections.abc import Sequence

import msgspec
lazy import httpx2

from .http import FetchError, fetch_json
from .metadata_values import convert_metadata
from .urls import build_well_known_url, canonicalize_resource

DEFAULT_GRANT_TYPES = ("authorization_code", "implicit")
"""The grant types of an issuer that lists none (RFC 8414 §2)."""


class DiscoveryError(Exception):
    """The issuer's metadata is unavailable, or lacks a required member."""


class IssuerMismatch(DiscoveryError):
    """The `issuer` member of the metadata is not the requested issuer (RFC 8414 §3.3)."""

    def __init__(self, expected: str, received: str, metadata: IssuerMetadata | None = None) -> None:
        super().__init__(f"the metadata of issuer {expected!r} names the issuer {received!r:.300}")
        self.expected = expected
        self.received = received
        self.metadata = metadata


class IssuerMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """Authorization server metadata (RFC 8414 §2). `discover_issuer` validates `issuer`."""

    issuer: str
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    registration_endpoint: str | None = None
    revocation_endpoint: str | None = None
    device_authorization_endpoint: str | None = None
    introspection_endpoint: str | None = None
    userinfo_endpoint: str | None = None
    jwks_uri: str | None = None
    scopes_supported: tuple[str, ...] = ()
    grant_types_supported: tuple[str, ...] = DEFAULT_GRANT_TYPES
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)
    code_challenge_methods_supported: tuple[str, ...] = ()
    dpop_signing_alg_values_supported: tuple[str, ...] = ()
    authorization_response_iss_parameter_supported: bool = False
    client_id_metadata_document_supported: bool = False


def get_openid_configuration_url(issuer: str) -> str:
    """Return the metadata URL that OpenID Connect Discovery defines for `issuer`."""
    return issuer.removesuffix("/") + "/.well-known/openid-configuration"


def get_issuer_metadata_urls(issuer: str) -> list[str]:
    """Return the well-known metadata URLs of `issuer`, in the order of the MCP specification."""
    urls = [
        build_well_known_url(issuer, "oauth-authorization-server"),
        build_well_known_url(issuer, "openid-configuration"),
        get_openid_configuration_url(issuer),
    ]
    return list(dict.fromkeys(urls))


def _get_default_metadata_urls(issuer: str) -> list[str]:
    # Some issuers with a path append the RFC 8414 suffix to it, as OpenID Connect Discovery does with its own.
    appended_url = issuer.removesuffix("/") + "/.well-known/oauth-authorization-server"
    return list(dict.fromkeys([*get_issuer_metadata_urls(issuer), appended_url]))


async def fetch_document[Document: msgspec.Struct](
    http: httpx2.AsyncClient, url: str, document_type: type[Document]
) -> Document:
    """Return the JSON object at `url` as a `document_type`, or raise `FetchError`. Null members count as absent."""
    members = {name: value for name, value in (await fetch_json(http, url)).items() if value is not None}
    try:
        return msgspec.convert(members, document_type)
    except msgspec.ValidationError as error:
        raise FetchError(url, str(error), 200) from None


async def discover_issuer(
    http: httpx2.AsyncClient, issuer: str, urls: Sequence[str] = (), *, follow_redirects: bool = False
) -> IssuerMetadata:
    """Return the first metadata for `issuer` at `urls`.

    `urls` defaults to the well-known URLs, followed by the issuer's URL with the RFC 8414 suffix appended.
    See `fetch_json` for `follow_redirects`.

    Raises:
        IssuerMismatch: Only metadata of another issuer was found.
        DiscoveryError: No metadata was found.
    """
    errors = []
    mismatch: IssuerMismatch | None = None
    for url in urls or _get_default_metadata_urls(issuer):
        try:
            document = await fetch_json(http, url, follow_redirects=follow_redirects)
            metadata = convert_metadata(document, IssuerMetadata, url)
        except FetchError as error:
            errors.append(str(error))
            if error.status is None:
                break  # The other URLs are on the same host.
        else:
            if metadata.issuer == issuer:
                return metadata
            # A host with several issuers may serve its default issuer's metadata at one of the URLs.
            if mismatch is None or canonicalize_resource(metadata.issuer) == canonicalize_resource(issuer):
                mismatch = IssuerMismatch(issuer, metadata.issuer, metadata)
    raise mismatch or DiscoveryError(f"no metadata for issuer {issuer!r}: {'; '.join(errors)}")
