"""URL parsing, origins, resource identifiers (RFC 8707) and the HTTPS requirement."""

import functools
import ipaddress
import re
from urllib.parse import SplitResult, urlsplit

_DEFAULT_PORTS = frozendict(http=80, https=443)
# The characters of RFC 3986. urlsplit would silently drop some others, such as tabs.
_URI_PATTERN = re.compile(r"[A-Za-z0-9\-._~:/?#\[\]@!$&'()*+,;=%]+")
# This excludes IPv6 zone ids and IPvFuture literals, which urlsplit accepts but other parsers do not.
_HOST_AND_PORT_PATTERN = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[^\[\]:]+)(?::[0-9]*)?")


def split_url(url: str) -> SplitResult:
    """Split an absolute HTTP or HTTPS URL.

    Raises:
        ValueError: `url` is invalid. The message is a clause that the caller appends to the parameter's name. It
            omits `url`, which may contain a password.
    """
    if not _URI_PATTERN.fullmatch(url):
        raise ValueError("it is empty, or has spaces or other characters that a URL cannot hold")
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or parts.port == 0:
        raise ValueError("it must begin with https:// and a host")
    if "@" in parts.netloc or "#" in url:
        raise ValueError("it must not have a user name or a fragment")
    if not _HOST_AND_PORT_PATTERN.fullmatch(parts.netloc):
        raise ValueError("its host is neither a domain name nor an IP address")
    return parts


def is_loopback(url: str) -> bool:
    """Return True if the host of `url` is `localhost` or a loopback address."""
    host = split_url(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def validate_secure_url(url: str) -> None:
    """Raise `ValueError` unless `url` may receive credentials: it uses HTTPS or its host is loopback."""
    if split_url(url).scheme != "https" and not is_loopback(url):
        raise ValueError("it must use https, unless the host is loopback")


def get_origin(url: str) -> str:
    """Return the origin of `url` as a browser serializes it: in lower case and without a default port."""
    parts = split_url(url)
    host = f"[{parts.hostname}]" if parts.netloc.startswith("[") else parts.hostname
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


@functools.lru_cache(maxsize=256)
def canonicalize_resource(resource: str) -> str:
    """Return `resource` with a lower-case scheme and host, and without a default port and one trailing slash.

    An audience that is not an HTTP URL, such as `api://orders`, is returned unchanged.
    """
    try:
        parts, origin = split_url(resource), get_origin(resource)
    except ValueError:
        return resource
    return origin + parts.path.removesuffix("/") + (f"?{parts.query}" if parts.query else "")


def build_well_known_url(url: str, name: str) -> str:
    """Insert `/.well-known/<name>` between the host and the path of `url` (RFC 8414 §3.1, RFC 9728 §3.1)."""
    parts = split_url(url)
    return parts._replace(path=f"/.well-known/{name}{parts.path.removesuffix('/')}").geturl()


def build_resource_metadata_url(resource: str) -> str:
    """Return the URL of the protected resource metadata of `resource`."""
    return build_well_known_url(resource, "oauth-protected-resource")
