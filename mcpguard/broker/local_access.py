"""Restrict the development issuer, which accepts any username, to requests that originate on this machine."""

import ipaddress
import re

from authlib.oauth2.rfc6749 import AccessDeniedError
from starlette.requests import Request

from ..oauth.urls import is_loopback
from .errors import add_log_detail

_HOST_HEADERS = (
    "host",
    "x-forwarded-host",
    "x-original-host",
    "x-forwarded-for",
    "x-real-ip",
    "x-client-ip",
    "true-client-ip",
    "cf-connecting-ip",
    "x-envoy-external-address",
)
"""The headers in which a proxy or tunnel reports the host that was requested or the address of the client."""
_FORWARDED_HOST_PATTERN = re.compile(r'\b(?:for|host)="?([^",;]*)', re.IGNORECASE)


def require_local_request(request: Request) -> None:
    """Raise `AccessDeniedError` unless the peer, the requested host and every forwarded address are loopback.

    The peer alone is insufficient: a reverse proxy or tunnel on this machine connects from loopback.
    """
    hosts = [
        (name, host.strip())
        for name in _HOST_HEADERS
        for value in request.headers.getlist(name)
        for host in value.split(",")
    ]
    for value in request.headers.getlist("forwarded"):
        hosts += [("forwarded", host) for host in _FORWARDED_HOST_PATTERN.findall(value)]
    # The peer of a Unix socket or a test client has no IP address.
    if request.client and _parse_address(request.client.host):
        hosts.append(("the peer address", request.client.host))
    for source, host in hosts:
        if not _is_loopback_host(host):
            message = "The development issuer accepts only requests from this machine to a loopback host."
            raise add_log_detail(AccessDeniedError(message, status_code=403), f"{source} is {host}")


def _is_loopback_host(host: str) -> bool:
    """Return True if `host`, an IP address or a host with an optional port, is loopback."""
    if address := _parse_address(host):
        return address.is_loopback
    try:
        return is_loopback(f"http://{host}")
    except ValueError:
        return False


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
