"""Fetching and caching of client ID metadata documents.

An unauthenticated client chooses the URL, so every fetch is bounded and connects only to a public address.
"""

import asyncio
import functools
import re
import time
from typing import NamedTuple

import msgspec
from authlib.oauth2.rfc6749 import InvalidClientError
from cachetools import TLRUCache

from .._utils.single_flight import SingleFlight
from ..oauth.http import FetchError, HTTPClientFactory, send_request
from .clients import ClientMetadata
from .errors import TemporarilyUnavailable, add_log_detail

MAX_DOCUMENT_SIZE = 16 * 1024
MAX_CACHED_DOCUMENTS = 256
MAX_FETCHES = 128
"""Maximum number of concurrent fetches in this process."""
MAX_FETCHES_PER_ADDRESS = 20
DEFAULT_DOCUMENT_TTL = 300
MAX_DOCUMENT_TTL = 3600


class _CachedDocument(NamedTuple):
    metadata: ClientMetadata
    ttl: int


class ClientMetadataCache:
    """Fetch metadata documents with clients from `http_client_factory`, which must reject non-public addresses."""

    def __init__(self, http_client_factory: HTTPClientFactory) -> None:
        self._http_client_factory = http_client_factory
        self._documents = TLRUCache[str, _CachedDocument](
            MAX_CACHED_DOCUMENTS, lambda _, document, now: now + document.ttl, time.time
        )
        self._fetches = SingleFlight[str, ClientMetadata]()
        self._fetching_addresses: list[str | None] = []
        """For each fetch in progress, the address key of the request that started it."""

    async def get_metadata(self, url: str, address_key: str | None) -> ClientMetadata:
        """Return the document at `url`. Concurrent calls share one fetch, which continues if a caller is cancelled.

        Args:
            url: The client ID.
            address_key: The requester, for `MAX_FETCHES_PER_ADDRESS`. None is exempt from that limit.

        Raises:
            InvalidClientError: The document cannot be fetched or is invalid.
            TemporarilyUnavailable: Too many fetches are in progress.
        """
        if document := self._documents.get(url):
            return document.metadata
        is_new_fetch = url not in self._fetches
        if is_new_fetch:
            self._check_fetch_limits(address_key)
        task = self._fetches.start_task(url, functools.partial(self._fetch_document, url))
        if is_new_fetch:
            self._fetching_addresses.append(address_key)
            task.add_done_callback(lambda _: self._fetching_addresses.remove(address_key))
        return await asyncio.shield(task)

    def _check_fetch_limits(self, address_key: str | None) -> None:
        if len(self._fetches) >= MAX_FETCHES:
            detail = f"{MAX_FETCHES} fetches are in progress"
        elif address_key is not None and self._fetching_addresses.count(address_key) >= MAX_FETCHES_PER_ADDRESS:
            detail = f"{MAX_FETCHES_PER_ADDRESS} fetches are in progress for {address_key}"
        else:
            return
        raise add_log_detail(TemporarilyUnavailable("client's metadata document"), detail)

    async def _fetch_document(self, url: str) -> ClientMetadata:
        try:
            async with await self._http_client_factory() as http:
                response, body = await send_request(http, "GET", url, max_size=MAX_DOCUMENT_SIZE)
            if response.status_code != 200:
                raise FetchError(url, f"it returned HTTP {response.status_code}")
        except FetchError as error:
            # The cause is only logged. On the error page it would let anyone probe the server's network.
            message = "The client's metadata document cannot be fetched."
            raise add_log_detail(InvalidClientError(message), error) from None
        metadata = _parse_document(url, body)
        self._documents[url] = _CachedDocument(metadata, _parse_ttl(response.headers.get("cache-control", "")))
        return metadata


def _parse_document(url: str, body: bytes) -> ClientMetadata:
    try:
        metadata = msgspec.json.decode(body, type=ClientMetadata)
    except ValueError, RecursionError:
        metadata = None
    if metadata is None or not metadata.display_name:
        requirement = "must be a JSON object with client_name and redirect_uris"
    elif metadata.client_id != url:
        requirement = "must have its own URL as client_id"
    elif not _supports_public_client(metadata):
        requirement = "must allow the token_endpoint_auth_method none"
    else:
        return metadata
    raise add_log_detail(InvalidClientError(f"The client's metadata document {requirement}."), url)


def _supports_public_client(metadata: ClientMetadata) -> bool:
    preferred_method = metadata.token_endpoint_auth_method or "none"
    return "none" in (preferred_method, *(metadata.token_endpoint_auth_methods_supported or ()))


def _parse_ttl(cache_control: str) -> int:
    cache_control = cache_control.lower()
    if "no-store" in cache_control or "no-cache" in cache_control:
        return 0
    max_age = re.search(r"\bmax-age=([0-9]{1,12})", cache_control)
    return min(int(max_age[1]), MAX_DOCUMENT_TTL) if max_age else DEFAULT_DOCUMENT_TTL
