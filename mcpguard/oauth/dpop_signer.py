"""Creation of DPoP proofs (RFC 9449)."""

import secrets
import time
from collections.abc import Mapping

import msgspec
lazy import jwt
lazy from cryptography.hazmat.primitives.asymmetric import ec
lazy from jwt.algorithms import ECAlgorithm

from .dpop import PROOF_TYPE, compute_thumbprint, compute_token_hash, normalize_target_uri
from .urls import get_origin

ALGORITHM = "ES256"


def generate_key() -> str:
    """Return a new P-256 private key as a serialized JWK."""
    return ECAlgorithm.to_jwk(ec.generate_private_key(ec.SECP256R1()))


class DPoPSigner:
    """Create proofs with `key`, a serialized private JWK. Each proof has the latest nonce from its recipient."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._public_jwk = {name: value for name, value in msgspec.json.decode(key).items() if name != "d"}
        self._signing_key = jwt.PyJWK.from_json(key, ALGORITHM)
        self._nonces: dict[str, str] = {}
        self.thumbprint = compute_thumbprint(self._public_jwk)

    def create_proof(self, method: str, url: str, access_token: str | None = None) -> str:
        """Return a proof for one request. `access_token` is None for a request to the token endpoint."""
        claims = {
            "jti": secrets.token_urlsafe(16),
            "htm": method,
            "htu": normalize_target_uri(url),
            "iat": int(time.time()),
        }
        if access_token:
            claims["ath"] = compute_token_hash(access_token)
        if nonce := self._nonces.get(_get_nonce_key(url, access_token)):
            claims["nonce"] = nonce
        return jwt.encode(claims, self._signing_key, ALGORITHM, {"typ": PROOF_TYPE, "jwk": self._public_jwk})

    def record_nonce(self, url: str, headers: Mapping[str, str], access_token: str | None = None) -> None:
        """Store the `DPoP-Nonce`, if any, in the response `headers` of a request to `url` with `access_token`."""
        if nonce := headers.get("dpop-nonce"):
            self._nonces[_get_nonce_key(url, access_token)] = nonce


def _get_nonce_key(url: str, access_token: str | None) -> str:
    # An issuer and a resource server have separate nonces, even on one origin (RFC 9449 §9).
    return f"{'resource' if access_token else 'issuer'} {get_origin(normalize_target_uri(url))}"
