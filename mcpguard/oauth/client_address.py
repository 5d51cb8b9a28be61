"""Grouping of unauthenticated clients by network address."""

import ipaddress
from collections.abc import Sequence
from typing import Any


def get_address_key(client: Sequence[Any] | None) -> str:
    """Return the throttling key for the `client` of an ASGI scope.

    An IPv6 address maps to its /64 network, because one subscriber can use any address in it.
    """
    host = str(client[0]) if client else ""
    try:
        address = ipaddress.IPv6Address(host)
    except ValueError:
        return host
    return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
