"""Validation, matching and display of redirect URIs."""

from collections.abc import Collection, Iterable

from ..oauth.urls import is_loopback, split_url, validate_secure_url


def filter_allowed_uris(uris: Iterable[str], app_redirect_uris: Collection[str]) -> tuple[str, ...]:
    """Return those of `uris` that use https, are on loopback or are in `app_redirect_uris`.

    MCP allows only the first two. The others are dropped instead of rejected, because many clients also list a URI
    with a custom scheme.
    """
    return tuple(uri for uri in uris if is_secure_url(uri) or uri in app_redirect_uris)


def is_registered_uri(uri: str, registered_uris: Iterable[str]) -> bool:
    """Return True if `uri` equals one of `registered_uris`, ignoring the port of a loopback URI (RFC 8252 §7.3)."""
    return _remove_loopback_port(uri) in map(_remove_loopback_port, registered_uris)


def is_local_uri(uri: str) -> bool:
    """Return True if `uri`, which must be an allowed URI, is handled by a program on the user's computer."""
    return not is_secure_url(uri) or is_loopback(uri)


def describe_destination(uri: str) -> str:
    """Return the host of `uri` for display, or its scheme if that is a custom one, whose host identifies nothing."""
    if is_secure_url(uri):
        return split_url(uri).netloc
    return f"the app that opens {uri.partition(':')[0]}: links"


def is_secure_url(url: str) -> bool:
    """Return True if `validate_secure_url` accepts `url`."""
    try:
        validate_secure_url(url)
    except ValueError:
        return False
    return True


def _remove_loopback_port(uri: str) -> str:
    if not is_secure_url(uri) or not is_loopback(uri):
        return uri
    parts = split_url(uri)
    if parts.port is None:
        return uri
    return uri.replace(parts.netloc, parts.netloc.rpartition(":")[0], 1)
