"""HTTP requests to an issuer's introspection endpoint (RFC 7662)."""

import asyncio
import importlib
from urllib.parse import urlencode

lazy import httpx2

from ..oauth.client_auth import OAuthClient
from ..oauth.discovery import DiscoveryError, discover_issuer
from ..oauth.http import FetchError, HTTPClientFactory, request_json
from ..policy.issuers import Introspection
from .claims import Claims

IDLE_TIMEOUT = 60
"""Seconds without a request after which the HTTP client is closed. It exceeds the duration of any request."""


class IntrospectionClient:
    """A client of the introspection endpoint of `issuer`, which is discovered unless `settings.url` is set."""

    def __init__(self, issuer: str, settings: Introspection) -> None:
        importlib.import_module("authlib.oauth2")  # Otherwise the first request would block the event loop with this.
        self._issuer = issuer
        self._configured_url = self._url = settings.url
        self._oauth_client = OAuthClient(
            issuer=issuer, id=settings.client_id, secret=settings.read_secret(), auth_method=settings.auth_method
        )

    async def introspect_token(self, http: httpx2.AsyncClient, token: str) -> Claims:
        """Return the introspection response for `token`. Its `active` member is a boolean.

        Raises:
            DiscoveryError: The endpoint cannot be discovered.
            FetchError: The request failed, or the response is invalid.
        """
        url = self._url = self._url or (await discover_issuer(http, self._issuer)).introspection_endpoint
        if url is None:
            raise DiscoveryError("the issuer's metadata has no introspection_endpoint; set introspection.url")
        status, document = await self._post_token(http, url, token)
        if status == 200 and document and isinstance(document.get("active"), bool):
            return document
        if status == 400 and document and document.get("error") == "unsupported_token_type":
            return {"active": False}
        if status == 404:
            self._url = self._configured_url  # Discover the endpoint again for the next request.
        hint = "; check client_id and the secret" if status in (400, 401, 403) else ""
        raise FetchError(url, f"expected HTTP 200 with a boolean `active` member, got HTTP {status}{hint}", status)

    async def _post_token(self, http: httpx2.AsyncClient, url: str, token: str) -> tuple[int, Claims | None]:
        form = urlencode({"token": token, "token_type_hint": "access_token"})
        headers, form = self._oauth_client.authenticate_request(url, form, ())
        try:
            return await request_json(http, "POST", url, headers=headers, content=form)
        except FetchError as error:
            # The server may close an idle connection just as it is reused. That is not an outage, so retry once.
            if not isinstance(error.__cause__, httpx2.RemoteProtocolError | httpx2.ReadError | httpx2.WriteError):
                raise
        return await request_json(http, "POST", url, headers=headers, content=form)


class IdleClosingClient:
    """Hold an HTTP client that is created on demand, and closed when it is idle or its event loop ends."""

    def __init__(self, http_client_factory: HTTPClientFactory) -> None:
        self._http_client_factory = http_client_factory
        self._http: httpx2.AsyncClient | None = None
        self._close_task: asyncio.Task[None] | None = None
        self._creation_lock = asyncio.Lock()
        self._was_used = False

    async def get_client(self) -> httpx2.AsyncClient:
        """Return the open client, or create one."""
        async with self._creation_lock:
            if self._http is None or self._http.is_closed:
                self._http = await self._http_client_factory()
                self._close_task = asyncio.create_task(self._close_when_idle(self._http))
        self._was_used = True
        return self._http

    async def _close_when_idle(self, http: httpx2.AsyncClient) -> None:
        try:
            while self._was_used:
                self._was_used = False
                await asyncio.sleep(IDLE_TIMEOUT)
        finally:
            await http.aclose()
