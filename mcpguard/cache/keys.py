"""Cache keys: which requests are equivalent, and which principals may share a response.

The inputs of every digest in this module are a stored format.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from ..wire.constants import CLIENT_INFO_KEY, STATELESS_VERSION, TRACKING_KEYS
from ..wire.headers import Headers, parse_header_list
from ..wire.redaction import redact_uri
from ..wire.requests import LARGE_REQUEST_SIZE, JSONRPCRequest
from .directives import NotCachedReason

# msgspec's JSON encoder is unsuitable, because it encodes the number 1e999 as null.
_encode_canonical = msgspec.msgpack.Encoder(order="sorted").encode

_PORT_SUFFIX = re.compile(rb":[0-9]+\Z")
_IGNORED_META_KEYS = frozenset({*TRACKING_KEYS, CLIENT_INFO_KEY})


def compute_digest(*parts: Any) -> bytes:
    """Return the SHA-256 digest of `parts`. It does not depend on the order of dictionary keys."""
    try:
        canonical = _encode_canonical(parts)
    except OverflowError:  # MessagePack integers are limited to 64 bits.
        canonical = json.dumps(parts, sort_keys=True, default=repr).encode()
    return hashlib.sha256(canonical).digest()


class Partition(msgspec.Struct, frozen=True, gc=False):
    """The ids of the cache partitions that a request can use. None means that it has no such partition."""

    private: bytes | None
    """Requests with an equal id share all results."""
    public: bytes | None
    """Requests with an equal id share public results."""
    owner: str
    """The owner whose quota the stored results count against."""
    user_tag: int | None = None
    """The invalidation tag that the user's writes increment. If set, results from before the last write are misses."""
    entry_tag: int | None = None
    """An invalidation tag for each stored result. The client cache uses it to invalidate the results of one login."""


class CacheLookup(msgspec.Struct, frozen=True):
    """A cacheable request and its cache keys."""

    request: JSONRPCRequest
    server: str
    headers: Headers
    partition: Partition
    base_key: bytes
    """A digest of everything that the response depends on, except the principal and the response's `Vary` headers."""
    keys: list[bytes]
    """The keys under which the response may be stored, in the private and in the public partition."""
    refresh: bool
    """True for `Cache-Control: no-cache`: the request needs a new response, which may then be stored."""

    @classmethod
    def from_request(
        cls,
        request: JSONRPCRequest,
        server: str,
        target: Any,
        headers: Headers,
        partition: Partition,
        vary: Iterable[bytes],
        session_fingerprint: bytes | None = None,
    ) -> Self | NotCachedReason:
        """Return the lookup for `request`, or why the request must bypass the cache.

        Args:
            request: The parsed request, whose method is cacheable.
            server: Distinguishes the servers that share one cache.
            target: The URL's path and query string, in built-in types.
            headers: The request headers.
            partition: The partitions that the principal can use.
            vary: The names of the headers that the policy adds to every key.
            session_fingerprint: For a request in a legacy session, what that session has in common with others.
        """
        directives = parse_header_list(headers[b"cache-control"]) if b"cache-control" in headers else ()
        if not _is_cacheable(request):
            return NotCachedReason.UNSUPPORTED_REQUEST
        if b"no-store" in directives:
            return NotCachedReason.NO_STORE
        # The key includes the host, because an app can select a tenant by it, reject it, or write it into links.
        # It omits the port, which is the only difference between replicas on one machine.
        host = _PORT_SUFFIX.sub(b"", headers.get(b"host", b""))
        meta = {key: request.meta[key] for key in request.meta.keys() - _IGNORED_META_KEYS}
        vary_values = [*map(headers.get, vary)]
        if not request.is_stateless:
            # A stateless request has its version and capabilities in `_meta`.
            target = target, headers.get(b"mcp-protocol-version"), session_fingerprint
        base_key = compute_digest(server, host, target, request.method, vary_values, request.params | {"_meta": meta})
        keys = [base_key + partition.private] if partition.private else []
        if partition.public:
            keys.append(base_key + partition.public)
        return cls(request, server, headers, partition, base_key, keys, b"no-cache" in directives)

    def describe_request(self) -> tuple[str, str, str]:
        """Return the server, the method and any URI. The URI is redacted and truncated."""
        return self.server, self.request.method or "", redact_uri(self.request.name or "")[:500]

    def build_key(self, partition_id: bytes, vary: tuple[bytes, ...] = ()) -> bytes:
        """Return the key in one partition for a response that varies by the headers in `vary`."""
        return self._build_variant_key(self.base_key + partition_id, vary)

    def build_variant_keys(self, vary: tuple[bytes, ...], keys: list[bytes] | None = None) -> list[bytes]:
        """Return the variant of each of `keys`, by default all, for a response that varies by the headers in `vary`."""
        return [self._build_variant_key(key, vary) for key in keys or self.keys]

    def _build_variant_key(self, key: bytes, vary: tuple[bytes, ...]) -> bytes:
        return compute_digest(key, [(name, self.headers.get(name)) for name in vary]) if vary else key


def _is_cacheable(request: JSONRPCRequest) -> bool:
    if request.id is None or len(request.body) > LARGE_REQUEST_SIZE:
        return False
    if request.is_stateless and request.version != STATELESS_VERSION:
        return False
    if not request.is_stateless and (request.method == "server/discover" or "task" in request.params):
        return False
    # The retry of a multi-round-trip request is never cached (MCP specification, Caching, "Cache Key").
    return "inputResponses" not in request.params and "requestState" not in request.params
