"""Key derivation and digests for the broker. The purpose strings and the digest encoding are stored formats."""

import base64
import hashlib

import msgspec

from ..crypto import Secret, StructSealer


class BrokerKeys:
    """Derive one broker's keys from `secret`.

    The keys depend on `issuer` and `upstream`, because a change to either changes which user a `sub` identifies.
    """

    def __init__(self, secret: Secret, issuer: str, upstream: str) -> None:
        self._secret = secret
        self._purpose_prefix = f"broker 1 {issuer} {upstream}"

    def create_sealer[T](self, value_type: type[T], purpose: str) -> StructSealer[T]:
        """Return a sealer whose values no other broker, and no sealer for another `purpose`, can unseal."""
        return StructSealer(value_type, self._secret, f"{self._purpose_prefix} {purpose}")

    def derive_keys(self, purpose: str, size: int) -> list[bytes]:
        """Return a key of `size` bytes for each configured secret, the current one first."""
        return self._secret.derive_keys(f"{self._purpose_prefix} {purpose}", size)


def compute_digest(*parts: str) -> str:
    """Return a 24-character digest of `parts` that is valid in a cookie name and in a store key."""
    return base64.urlsafe_b64encode(hashlib.sha256(msgspec.json.encode(parts)).digest()[:18]).decode()
