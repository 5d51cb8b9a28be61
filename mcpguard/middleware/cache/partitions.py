"""Choosing the cache partitions for the principal of a request."""

from starlette.types import Scope

from ..._utils.memoize import memoize_bounded
from ...asgi.context import RequestContext
from ...cache import HeaderSelector, Partition
from ...cache.claims import compute_public_partition
from ...cache.keys import compute_digest
from ...cache.tags import get_user_tag
from ...oauth.principal import Principal
from ...policy import CacheSettings
from ...wire.headers import Headers

_ANONYMOUS_ID = compute_digest("anonymous")
_ANONYMOUS_TAG = get_user_tag("", "")


class Partitioner:
    """Compute the `Partition` of a request. See `Cache` for `share_public` and `no_authentication`."""

    def __init__(self, settings: CacheSettings, *, share_public: bool, no_authentication: bool) -> None:
        self.header_selector = HeaderSelector(settings, credential_names=["authorization"])
        self._share_public = share_public
        self._no_authentication = no_authentication
        self._get_principal_keys = memoize_bounded(_compute_principal_keys)

    def get_partition(self, scope: Scope, context: RequestContext, headers: Headers) -> Partition | None:
        """Return the partitions that the request may use, or None if its sender cannot be identified."""
        relevant_headers = self.header_selector.select_headers(headers)
        header_digest = compute_digest(relevant_headers) if relevant_headers else b""
        if context.authentication is None:
            return self._get_standalone_partition(scope, header_digest, headers.get(b"authorization"))
        token = context.authentication.token
        if token is None:
            return Partition(None, _ANONYMOUS_ID + header_digest, "", _ANONYMOUS_TAG)
        public_id, owner, user_tag = self._get_principal_keys(token.principal)
        # The private partition includes the claims, because those of an introspected token can change.
        return Partition(token.digest + public_id + header_digest, public_id + header_digest, owner, user_tag)

    def get_user_tag(self, scope: Scope, context: RequestContext) -> int | None:
        """Return the `user_tag` of the request's partition. This is cheaper than `get_partition`."""
        if principal := context.principal:
            return self._get_principal_keys(principal)[2]
        partition = self.get_partition(scope, context, context.get_headers(scope))
        return partition.user_tag if partition else None

    def _get_standalone_partition(
        self, scope: Scope, header_digest: bytes, authorization: bytes | None
    ) -> Partition | None:
        """Return the partition of the user whom the server's own authentication put in `scope`."""
        user = scope.get("user")
        if user is None:
            is_shared = self._no_authentication
            return Partition(None, _ANONYMOUS_ID + header_digest, "", _ANONYMOUS_TAG) if is_shared else None
        if not getattr(user, "is_authenticated", False):
            return None
        scopes = sorted(getattr(scope.get("auth"), "scopes", ()))
        try:
            name = str(user.display_name)
        except AttributeError, NotImplementedError:
            return None  # Without a name, this user cannot be distinguished from others.
        private = compute_digest(authorization, header_digest, name, scopes)
        # The SDK names a user after the client, and keeps the subject and the claims in the access token.
        token = getattr(user, "access_token", None)
        public = None
        if self._share_public:
            principal = Principal(issuer="", subject=name, scopes=scopes, claims=getattr(token, "claims", None))
            public = compute_public_partition(principal) + header_digest
        return Partition(private, public, private.hex(), get_user_tag("", getattr(token, "subject", None) or name))


def _compute_principal_keys(principal: Principal) -> tuple[bytes, str, int]:
    """Return the public partition id, the quota owner and the user tag."""
    owner = f"{principal.issuer} {principal.subject}"
    return compute_public_partition(principal), owner, get_user_tag("", owner)
