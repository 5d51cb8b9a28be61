"""DPoP (RFC 9449) computations that proof creation and proof validation share."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

lazy from joserfc.jwk import thumbprint

from .urls import get_origin, split_url

PROOF_TYPE = "dpop+jwt"

# joserfc hashes every member that it receives, so the required ones (RFC 7638 §3.2) are selected here.
_THUMBPRINT_MEMBERS = frozendict({"EC": ("crv", "kty", "x", "y"), "OKP": ("crv", "kty", "x"), "RSA": ("e", "kty", "n")})


def compute_thumbprint(jwk: Mapping[str, Any]) -> str:
    """Return the RFC 7638 thumbprint (`jkt`) of `jwk`. Raise `ValueError` unless it is an asymmetric key."""
    members = {name: jwk.get(name) for name in _THUMBPRINT_MEMBERS.get(str(jwk.get("kty")), ())}
    if not members or not all(isinstance(value, str) for value in members.values()):
        raise ValueError("jwk is not an EC, OKP or RSA key with all of its required members")
    return thumbprint(members)


def normalize_target_uri(url: str) -> str:
    """Return `url` as an `htu` claim, without query and fragment. Raise `ValueError` if it is not an HTTP URL."""
    url = url.partition("#")[0].partition("?")[0]
    return get_origin(url) + (split_url(url).path or "/")


def compute_token_hash(access_token: str) -> str:
    """Return the `ath` claim for `access_token`."""
    return base64.urlsafe_b64encode(hashlib.sha256(access_token.encode()).digest(), padded=False).decode()
