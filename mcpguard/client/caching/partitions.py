"""Which cached results a request may use, according to its credentials."""

import functools

from ...cache import Partition
from ...cache.keys import compute_digest
from ...cache.tags import get_user_tag
from .outgoing_request import Endpoint
from .settings import TransportSettings

_MAX_MEMOIZED_PARTITIONS = 256


class PartitionSelector:
    """Derive the partitions of a request from its headers and its login."""

    def __init__(self, settings: TransportSettings) -> None:
        self._extra_credential = settings.partition
        self._shared_partition = compute_digest("public") if settings.share_public else None
        # The arguments change only when a token does.
        self.get_partition = functools.lru_cache(_MAX_MEMOIZED_PARTITIONS)(self._compute_partition)

    def _compute_partition(self, endpoint: Endpoint, login_id: str | None, *headers: tuple[bytes, bytes]) -> Partition:
        private = compute_digest(headers, (self._extra_credential,))
        if self._shared_partition or login_id is None:
            return Partition(private, self._shared_partition, endpoint.host)
        # Public results survive a token refresh. Private ones must not ("Caching", "Cache Scope Field").
        other_headers = [header for header in headers if header[0] != b"authorization"]
        public = compute_digest("login", login_id, other_headers, self._extra_credential)
        return Partition(private, public, endpoint.host, entry_tag=get_user_tag(endpoint.server, login_id))
