"""JWT access tokens (RFC 9068). The signing keys are derived from the secret and rotate with it."""

import secrets
import time
from typing import Any

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from .keys import BrokerKeys, compute_digest

MAX_INLINE_CLAIMS_SIZE = 4096
"""Maximum size, in bytes, of the provider's claims in one token. Many proxies reject a header over 8 KB."""
STORED_CLAIMS = "stored_claims"
"""The claim that names the claims which did not fit in the token. Their values are read from the grant."""

_CURVE = ec.SECP256R1()
_SEED_SIZE = 48
"""More bytes than the group order has, so that the bias of the remainder is negligible (FIPS 186-5, A.2.1)."""


class AccessTokenSigner:
    """Sign ES256 access tokens for `issuer` that expire after `lifetime` seconds."""

    def __init__(self, keys: BrokerKeys, issuer: str, lifetime: float) -> None:
        self.lifetime = int(lifetime)
        self._issuer = issuer
        private_keys = [_derive_private_key(seed) for seed in keys.derive_keys("signing", _SEED_SIZE)]
        self.public_keys = [_build_public_jwk(key) for key in private_keys]
        self._signing_key = jwt.PyJWK(ECAlgorithm.to_jwk(private_keys[0], as_dict=True))
        self._verification_keys = [jwt.PyJWK(jwk) for jwk in self.public_keys]

    def sign_token(self, claims: dict[str, Any], issued_at: float | None = None) -> str:
        """Return an access token with `claims`, plus `iss`, `exp`, `jti`, and `iat`, which defaults to now."""
        now = int(time.time())
        claims = claims | {
            "iss": self._issuer,
            "iat": now if issued_at is None else int(issued_at),
            "exp": now + self.lifetime,
            "jti": secrets.token_urlsafe(12),
        }
        return jwt.encode(claims, self._signing_key, "ES256", {"typ": "at+jwt", "kid": self.public_keys[0]["kid"]})

    def decode_signed_claims(self, token: str) -> dict[str, Any] | None:
        """Return the claims of `token` if this broker signed it, or else None.

        `iat` and `exp` are not validated, so the result does not depend on this replica's clock.
        """
        for key in self._verification_keys:
            try:
                return msgspec.json.decode(jwt.api_jws.decode(token, key, ["ES256"]), type=dict[str, Any])
            except jwt.PyJWTError:
                continue
        return None


def get_grant_id(claims: dict[str, Any]) -> str | None:
    """Return the grant ID in the `claims` of a broker's token, or None for a `client_credentials` token."""
    return claims.get("sid")


def limit_claims_size(claims: dict[str, Any]) -> dict[str, Any]:
    """Return `claims`, with the largest ones only named in `STORED_CLAIMS` if they exceed `MAX_INLINE_CLAIMS_SIZE`."""
    inline_claims, stored_names = dict(claims), []
    while len(msgspec.json.encode(inline_claims)) > MAX_INLINE_CLAIMS_SIZE:
        name = max(inline_claims, key=lambda name: len(msgspec.json.encode(inline_claims[name])))
        del inline_claims[name]
        stored_names.append(name)
    return inline_claims | {STORED_CLAIMS: stored_names} if stored_names else inline_claims


def _derive_private_key(seed: bytes) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(seed) % (_CURVE.group_order - 1) + 1, _CURVE)


def _build_public_jwk(key: ec.EllipticCurvePrivateKey) -> dict[str, Any]:
    jwk = ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    return jwk | {"kid": compute_digest(jwk["x"], jwk["y"])[:12], "use": "sig", "alg": "ES256"}
