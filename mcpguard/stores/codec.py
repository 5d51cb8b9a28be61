"""Encoding of keys and values for a database that other parties can read and that can be corrupted."""

import hashlib
import hmac
import zlib

import msgspec

from ..crypto import Sealer, Secret, UnsealError
from .base import CacheEntry, StoreError

_UNSEALED_PREFIX = b"\x00"  # A sealed value starts with its format version, which is at least 1.
_CHECKSUM_SIZE = len(_UNSEALED_PREFIX) + 4

_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_cache_entry = msgspec.msgpack.Decoder(CacheEntry).decode


class StorageCodec:
    """Derive storage keys, and bind each value to its storage key so that it cannot be decoded under another.

    A value is sealed if there is a `secret`. Otherwise it is prefixed with a checksum.
    """

    def __init__(self, namespace: str, secret: Secret | None) -> None:
        self.namespace_id = hashlib.sha256(namespace.encode()).hexdigest()[:32]
        self._sealer = None if secret is None else Sealer(secret, "store 1")
        self._hmac_key = b"" if secret is None else secret.derive_keys("store names")[0]

    @property
    def has_secret(self) -> bool:
        return self._sealer is not None

    def derive_storage_key(self, key: bytes) -> str:
        """Return the stored form of a cache key or an owner. Testing a guess at `key` requires the secret."""
        return hmac.digest(self._hmac_key, self.namespace_id.encode() + key, "sha256")[:20].hex()

    def derive_record_key(self, table: str, key: str) -> str:
        """Return the stored form of a record key.

        It does not depend on the secret, because a secret rotation must not make a used nonce appear unused.
        """
        return hashlib.sha256(_encode_msgpack((self.namespace_id, table, key))).hexdigest()

    def encode_value(self, storage_key: str, value: bytes) -> bytes:
        """Seal `value`, or add a checksum to it. The result is deterministic for one secret."""
        if self._sealer is None:
            return _compute_checksum(storage_key, value) + value
        return self._sealer.seal(value, [storage_key])

    def encode_entry(self, storage_key: str, entry: CacheEntry) -> bytes:
        return self.encode_value(storage_key, _encode_msgpack(entry))

    def decode_entry(self, storage_key: str, encoded: object) -> CacheEntry | None:
        """Return the cache entry in `encoded`, or None if it is absent or invalid."""
        try:
            return _decode_cache_entry(self._decode_value(storage_key, encoded))
        except UnsealError, ValueError:
            return None

    def decode_record(self, storage_key: str, encoded: object) -> bytes | None:
        """Return the record value in `encoded`, or None if `encoded` is None.

        Raises:
            StoreError: `encoded` is invalid. Treating it as absent would let a corrupted nonce be used again.
        """
        if encoded is None:
            return None
        try:
            return self._decode_value(storage_key, encoded)
        except UnsealError:
            raise StoreError("a record was altered, or was written with another secret") from None

    def _decode_value(self, storage_key: str, encoded: object) -> bytes:
        if not isinstance(encoded, bytes):
            raise UnsealError
        if self._sealer is not None:
            return self._sealer.unseal(encoded, [storage_key])
        checksum, value = encoded[:_CHECKSUM_SIZE], encoded[_CHECKSUM_SIZE:]
        if checksum != _compute_checksum(storage_key, value):
            raise UnsealError
        return value


def _compute_checksum(storage_key: str, value: bytes) -> bytes:
    return _UNSEALED_PREFIX + zlib.crc32(value, zlib.crc32(storage_key.encode())).to_bytes(4)
