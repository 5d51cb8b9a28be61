"""Discovery and validation of protected resource metadata (RFC 9728)."""

import functools
from typing import Any
from urllib.parse import unquote

import httpx2
import msgspec

from .errors import OAuthError
from .http import FetchError, fetch_json
from .metadata_values import convert_metadata, normalize_url
from .urls import build_resource_metadata_url, get_origin, split_url


class ResourceMetadataNotFound(OAuthError):
    """Every metadata URL of the server responded, and none with resource metadata."""


class ResourceMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """Protected resource metadata (RFC 9728 §2)."""

    resource: str
    authorization_servers: tuple[str, ...]
    scopes_supported: tuple[str, ...] = ()
    dpop_signing_alg_values_supported: tuple[str, ...] = ()
    dpop_bound_access_tokens_required: bool = False


@functools.lru_cache(maxsize=256)  # A client calls this at least twice per request.
def is_within_resource(resource: str, url: str) -> bool:
    """Return True if `url` is `resource` or is below it.

    The origins must be equal, and the paths are compared by segment. If `resource` has a query, it must be equal too.
    """
    try:
        resource_parts, url_parts = split_url(resource), split_url(url)
        if get_origin(resource) != get_origin(url) or resource_parts.query not in ("", url_parts.query):
            return False
    except ValueError:
        return False
    has_traversal = ".." in unquote(url_parts.path).replace("\\", "/").split("/")
    return not has_traversal and f"{url_parts.path}/".startswith(f"{resource_parts.path.removesuffix('/')}/")


def get_resource_metadata_urls(server: str) -> list[str]:
    """Return the well-known metadata URLs of `server`, in the order of the MCP specification."""
    return list(dict.fromkeys(map(build_resource_metadata_url, (server, server.partition("?")[0], get_origin(server)))))


async def discover_resource(http: httpx2.AsyncClient, server: str, url: str | None = None) -> ResourceMetadata:
    """Return the metadata of `server`, from the `url` in its challenge or else from the well-known URLs.

    Raises:
        ResourceMetadataNotFound: The server has no metadata.
        OAuthError: The metadata is unavailable or malformed, or it describes another resource.
    """
    errors = []
    error_type: type[OAuthError] = ResourceMetadataNotFound
    challenge_urls = [normalize_url(url, server)] if url else []
    for candidate in dict.fromkeys([*challenge_urls, *get_resource_metadata_urls(server)]):
        document = {}
        try:
            document = await fetch_json(http, candidate, follow_redirects=True)
            metadata = _convert_resource_metadata(document, server, candidate)
        except FetchError as error:
            errors.append(str(error))
            if error.status is None or error.status >= 500 or error.status == 429 or "resource" in document:
                error_type = OAuthError
            if error.status is None and (candidate not in challenge_urls or _has_same_origin(candidate, server)):
                break  # The other URLs are on the same host.
        else:
            if not is_within_resource(metadata.resource, server):
                message = f"The metadata of {server!r} is for another resource, {metadata.resource!r:.300}."
                raise OAuthError("resource_mismatch", message)
            return metadata
    raise error_type("no_resource_metadata", f"No resource metadata for {server!r}: {'; '.join(errors)}.")


def _convert_resource_metadata(document: dict[str, Any], server: str, url: str) -> ResourceMetadata:
    resource = document.get("resource")
    if isinstance(resource, list) and resource:  # GitLab lists each of its MCP endpoints.
        matches = (item for item in resource if isinstance(item, str) and is_within_resource(item, server))
        resource = next(matches, resource[0])
    issuers = document.get("authorization_servers") or []  # RFC 9728 makes this member optional.
    return convert_metadata(document | {"resource": resource, "authorization_servers": issuers}, ResourceMetadata, url)


def _has_same_origin(url: str, server: str) -> bool:
    return is_within_resource(get_origin(server), url)
