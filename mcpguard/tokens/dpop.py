"""Validation of DPoP proofs (RFC 9449 §4.3), except for replay detection."""

import functools
import time
from urllib.parse import unquote

import msgspec

from ..oauth.dpop import PROOF_TYPE, compute_thumbprint, compute_token_hash, normalize_target_uri
from ..wire.errors import InvalidToken, Reason
from .claims import LEEWAY
from .jwks import SigningKey, load_key
from .jws import UnverifiedJWT

MAX_PROOF_AGE = 60
"""Seconds after its `iat` for which a proof is valid."""
MAX_PROOF_SIZE = 8 * 1024


class InvalidProof(InvalidToken):
    """The DPoP proof is invalid, although the token may be valid."""


class ValidatedProof(msgspec.Struct, frozen=True):
    """A proof that has passed every check except replay detection."""

    key_thumbprint: str
    id: str
    issued_at: float


class _ProofClaims(msgspec.Struct):
    jti: str
    htm: str
    htu: str
    iat: float
    ath: str


def validate_proof(header: bytes | None, *, token: bytes, bound_key: str, method: str, url: str) -> ValidatedProof:
    """Validate that the holder of the token's key recently created the proof for this request.

    Args:
        header: The value of the `DPoP` header, or None if it is absent.
        token: The access token.
        bound_key: The thumbprint of the key that `token` is bound to.
        method: The request's HTTP method.
        url: The request's public URL, with its path percent-decoded as in ASGI.

    Raises:
        InvalidProof: The proof is missing or invalid.
        InvalidToken: The proof's key is not `bound_key`.
    """
    if header is None:
        raise InvalidProof(Reason.MISSING_PROOF, "The token is bound to a key, so each request needs a DPoP header.")
    claims = _verify_proof_signature(header, bound_key)
    if claims.htm != method:
        message = "The proof's htm claim does not match the request method."
        raise InvalidProof(Reason.PROOF_WRONG_METHOD, message, log_fields={"expected": method, "received": claims.htm})
    if not _matches_url(claims.htu, url):
        message = "The proof's htu claim does not match the request URL."
        received = claims.htu.partition("?")[0]  # The query may contain secrets.
        raise InvalidProof(Reason.PROOF_WRONG_URL, message, log_fields={"expected": url, "received": received})
    if claims.ath != compute_token_hash(token.decode("latin-1")):
        raise InvalidProof(Reason.PROOF_WRONG_TOKEN, "The proof's ath claim does not match the access token.")
    now = time.time()
    if not now - MAX_PROOF_AGE < claims.iat <= now + LEEWAY:
        message = "The proof's iat claim is too old or in the future; check the client's clock."
        raise InvalidProof(Reason.PROOF_EXPIRED, message, log_fields={"iat": claims.iat, "now": int(now)})
    return ValidatedProof(bound_key, claims.jti, claims.iat)


@functools.lru_cache(maxsize=64)
def _matches_url(htu: str, url: str) -> bool:
    try:
        return unquote(normalize_target_uri(htu)).removesuffix("/") == url.removesuffix("/")
    except ValueError:
        return False


@functools.lru_cache(maxsize=1024)
def _compute_key_thumbprint(encoded_jwk: bytes) -> str:
    return compute_thumbprint(msgspec.json.decode(encoded_jwk))


@functools.lru_cache(maxsize=1024)
def _load_proof_key(encoded_jwk: bytes) -> SigningKey | None:
    # The cache key is the complete JWK, because members that the thumbprint omits can make a key unusable.
    return load_key(msgspec.json.decode(encoded_jwk))


def _verify_proof_signature(header: bytes, bound_key: str) -> _ProofClaims:
    try:
        if len(header) > MAX_PROOF_SIZE:
            raise ValueError(f"the proof must be at most {MAX_PROOF_SIZE} bytes, got {len(header)}")
        proof = UnverifiedJWT.parse(header.decode("latin-1"))
        jwk = proof.header.get("jwk")
        if proof.header.get("typ") != PROOF_TYPE or not isinstance(jwk, dict):
            raise ValueError(f"the proof's header must have typ {PROOF_TYPE} and a jwk object")
        claims = msgspec.convert(proof.claims, _ProofClaims)
        encoded_jwk = msgspec.json.encode(jwk)
        is_bound_key = _compute_key_thumbprint(encoded_jwk) == bound_key
        key = _load_proof_key(encoded_jwk) if is_bound_key else None
        is_signed = key is not None and proof.is_signed_by(key)
    except (ValueError, InvalidToken) as error:
        message = "The DPoP header must occur once and contain a well-formed proof (RFC 9449 section 4.2)."
        raise InvalidProof(Reason.MALFORMED_PROOF, message, log_fields={"error": str(error)}) from None
    if not is_bound_key:
        raise InvalidToken(Reason.PROOF_WRONG_KEY, "The proof's jwk is not the key that the token is bound to.")
    if not is_signed:
        raise InvalidProof(Reason.PROOF_BAD_SIGNATURE, "The proof's jwk is unusable or does not verify its signature.")
    return claims
