"""Parsing and signature verification of signed JWTs (JWS, RFC 7515)."""

import base64
from typing import Any

import jiter
import msgspec

from ..oauth.client_address import get_address_key
from ..wire.errors import InvalidToken, Reason
from .jwks import ALGORITHMS, KeySet, SigningKey


class UnverifiedJWT(msgspec.Struct, frozen=True):
    """A parsed JWT. Its `header` and `claims` are untrusted until the signature is verified.

    The claims must be parsed to select the key set. PyJWT verifies only the signature, to avoid a second parse.
    """

    header: dict[str, Any]
    claims: dict[str, Any]
    signing_input: bytes
    signature: bytes

    @classmethod
    def parse(cls, token: str) -> UnverifiedJWT:
        """Parse `token`. Raise `InvalidToken` if it is malformed or uses a JWS extension."""
        try:
            signing_input, _, signature = token.encode("ascii").rpartition(b".")
            header, claims = map(_decode_object, signing_input.split(b".", 1))
            parsed = cls(header, claims, signing_input, _decode_segment(signature))
        except ValueError:
            raise InvalidToken(Reason.MALFORMED_TOKEN, "The token is not a signed JWT.") from None
        if "crit" in header or "b64" in header:
            raise InvalidToken(Reason.MALFORMED_TOKEN, "The token's header must not have a crit or b64 parameter.")
        if not isinstance(header.get("kid", ""), str):
            raise InvalidToken(Reason.MALFORMED_TOKEN, "The token's kid header parameter must be a string.")
        return parsed

    async def verify_signature(self, key_set: KeySet, client_address: str | None = None) -> SigningKey:
        """Return the key in `key_set` that signed the token. The `jwk` and `jku` header parameters are ignored.

        Args:
            key_set: The issuer's keys. They are refetched if none verifies the signature.
            client_address: The sender's address. If it is None, the call does not wait for a rate-limited refetch.

        Raises:
            InvalidToken: The algorithm is unsupported, the key is unknown, or the signature is invalid.
            ServiceUnavailable: The issuer's keys are needed but cannot be fetched.
        """
        algorithm, key_id = self.header.get("alg"), self.header.get("kid")
        if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
            message = "The token's alg header parameter is not a supported asymmetric algorithm."
            log_fields = {"expected": sorted(ALGORITHMS), "received": algorithm}
            raise InvalidToken(Reason.UNSUPPORTED_ALGORITHM, message, log_fields=log_fields)

        cached_keys = await key_set.get_keys()
        if signing_key := self._find_signing_key(cached_keys):
            return signing_key

        may_be_new_key = key_id is None or all(key.id != key_id for key in cached_keys)
        address_key = get_address_key([client_address]) if may_be_new_key and client_address is not None else None
        keys = await key_set.refetch_keys(address_key)
        if signing_key := self._find_signing_key([key for key in keys if key not in cached_keys]):
            return signing_key

        if address_key is not None:
            key_set.throttle_address(address_key)
        if key_id is None or any(key.id == key_id for key in keys):
            message = "The token's signature is invalid."
            raise InvalidToken(Reason.BAD_SIGNATURE, message, log_fields={"kid": key_id, "alg": algorithm})
        if key_set.is_failing:
            raise key_set.build_unavailable_error()
        message = "The token's kid header parameter names a key that its issuer does not publish."
        log_fields = {"expected": [key.id for key in keys], "received": key_id}
        raise InvalidToken(Reason.UNKNOWN_KEY, message, log_fields=log_fields)

    def is_signed_by(self, key: SigningKey) -> bool:
        """Return True if `key` allows the token's algorithm and verifies its signature."""
        name = self.header.get("alg")
        algorithm = key.algorithms.get(name) if isinstance(name, str) else None
        return algorithm is not None and algorithm.verify(self.signing_input, key.public_key, self.signature)

    def _find_signing_key(self, keys: list[SigningKey]) -> SigningKey | None:
        key_id = self.header.get("kid")
        for key in keys:
            if key_id in (None, key.id) and self.is_signed_by(key):
                return key
        return None


def _decode_object(segment: bytes) -> dict[str, Any]:
    # jiter limits nesting to 200 levels, so that no value is too deep to log or to copy.
    value = jiter.from_json(_decode_segment(segment), allow_inf_nan=False, cache_mode="keys")
    if not isinstance(value, dict):
        raise ValueError(f"segment must be a JSON object, got {type(value).__name__}")
    return value


def _decode_segment(segment: bytes) -> bytes:
    # RFC 7515 allows no padding, no characters outside the URL-safe alphabet and no non-zero trailing bits.
    return base64.b64decode(segment, altchars=b"-_", padded=False, canonical=True, ignorechars=b"")
