"""Key derivation, and sealing: authenticated encryption of a value for one purpose and context.

A sealed value is a version byte followed by the AES-SIV (RFC 5297) encryption of a five-byte expiry and the data.
SIV uses no nonce, so equal inputs give equal outputs. Add random bytes to the data if that would leak information.
"""

import base64
import functools
import os
import secrets
import time
from collections.abc import Sequence

import msgspec
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESSIV
lazy from cryptography.hazmat.primitives.hashes import SHA256
lazy from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SECRET_ENV_VAR = "MCPGUARD_SECRET"
RUN_SECRET_ENV_VAR = "MCPGUARD_RUN_SECRET"
"""The variable in which `mcpguard serve` passes an ephemeral secret to its workers."""
MIN_SECRET_LENGTH = 32
SECRET_GENERATION_HINT = "Generate one with: python -c 'import secrets; print(secrets.token_urlsafe(32))'"

_VERSION = b"\x01"
_EXPIRY_SIZE = 5
_MAX_EXPIRY = 2 ** (8 * _EXPIRY_SIZE) - 1

type SealContext = Sequence[str | None]


class SecretError(ValueError):
    """A secret is missing or shorter than `MIN_SECRET_LENGTH`."""


class UnsealError(Exception):
    """The value is altered, expired, or sealed with another key or context. The cause is deliberately omitted."""


class Secret:
    """The comma-separated secrets in `text`. For rotation, the first one seals and all of them unseal.

    Raises:
        SecretError: `text` has no secret, or one that is too short.
    """

    def __init__(self, text: str) -> None:
        self._values = [value.strip().encode() for value in text.split(",") if value.strip()]
        if not self._values or min(map(len, self._values)) < MIN_SECRET_LENGTH:
            raise SecretError(
                f"Each secret in {SECRET_ENV_VAR} must have at least {MIN_SECRET_LENGTH} characters. "
                f"{SECRET_GENERATION_HINT}"
            )

    @classmethod
    def from_environment(cls) -> Secret | None:
        """Return the secret in `MCPGUARD_SECRET`, or None if that variable is not set."""
        text = os.environ.get(SECRET_ENV_VAR)
        return None if text is None else cls(text)

    @classmethod
    def generate(cls) -> Secret:
        """Return a new random secret."""
        return cls(secrets.token_urlsafe(32))

    @classmethod
    @functools.cache
    def get_ephemeral_secret(cls) -> Secret:
        """Return the fallback secret for values that need not survive a restart."""
        return cls(os.environ[RUN_SECRET_ENV_VAR]) if RUN_SECRET_ENV_VAR in os.environ else cls.generate()

    def derive_keys(self, purpose: str, size: int = 32) -> list[bytes]:
        """Return one key of `size` bytes per secret, the current one first. Each `purpose` has independent keys."""
        info = f"mcpguard {purpose}".encode()
        return [HKDF(SHA256(), size, salt=None, info=info).derive(value) for value in self._values]


class Sealer:
    """Seal and unseal values with keys that are derived from `secret` for `purpose`."""

    def __init__(self, secret: Secret, purpose: str) -> None:
        self._ciphers = [AESSIV(key) for key in secret.derive_keys(purpose, 64)]

    def seal(self, data: bytes, context: SealContext = (), ttl: float | None = None) -> bytes:
        """Return `data` sealed for `context`. It expires after `ttl` seconds, or never if `ttl` is None."""
        expiry = _MAX_EXPIRY if ttl is None else int(min(time.time() + ttl, _MAX_EXPIRY))
        return _VERSION + self._ciphers[0].encrypt(
            expiry.to_bytes(_EXPIRY_SIZE) + data, _build_associated_data(context)
        )

    def unseal(self, sealed: bytes, context: SealContext = ()) -> bytes:
        """Return the data in `sealed`. Raise `UnsealError` unless it is valid for `context` and has not expired."""
        if sealed[:1] == _VERSION:
            for cipher in self._ciphers:
                try:
                    plaintext = cipher.decrypt(sealed[1:], _build_associated_data(context))
                except InvalidTag:
                    continue
                if int(time.time()) <= int.from_bytes(plaintext[:_EXPIRY_SIZE]):
                    return plaintext[_EXPIRY_SIZE:]
        raise UnsealError

    def seal_text(self, text: str, context: SealContext = (), ttl: float | None = None) -> str:
        """Seal `text` like `seal`, and return the result as unpadded URL-safe base64."""
        return base64.urlsafe_b64encode(self.seal(text.encode(), context, ttl), padded=False).decode()

    def unseal_text(self, text: str, context: SealContext = ()) -> str:
        """Return the text that `seal_text` sealed, or raise `UnsealError`."""
        try:
            # Only the canonical encoding is accepted. Otherwise a single-use value could be replayed in another one.
            sealed = base64.b64decode(text, altchars=b"-_", padded=False, canonical=True, ignorechars=b"")
        except ValueError:
            raise UnsealError from None
        return self.unseal(sealed, context).decode()


def _build_associated_data(context: SealContext) -> list[bytes]:
    return [_VERSION + msgspec.json.encode(context)]


class StructSealer[T]:
    """Seal values of `value_type` as JSON, with a key that is derived from `secret` for `purpose`."""

    def __init__(self, value_type: type[T], secret: Secret, purpose: str) -> None:
        self._sealer = Sealer(secret, purpose)
        self._decode = msgspec.json.Decoder(value_type).decode

    def seal(self, value: T, context: SealContext = (), ttl: float | None = None) -> str:
        """Return `value` as URL-safe text that unseals only with `context`, for `ttl` seconds."""
        return self._sealer.seal_text(msgspec.json.encode(value).decode(), context, ttl)

    def unseal(self, text: str, context: SealContext = ()) -> T | None:
        """Return the value in `text`, or None if it is altered, expired or sealed with another key or context."""
        try:
            return self._decode(self._sealer.unseal_text(text, context))
        except UnsealError:
            return None
