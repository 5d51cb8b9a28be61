"""The `Proxy` ASGI app."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import override
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from ..asgi.context import RequestContext
from ..asgi.scope import RESOURCE_KEY, get_route_path
from ..oauth.urls import get_origin, split_url
from ..wire.errors import BadGateway, Reason, RequestError
from . import filters
from .base import DEFAULT_READ_TIMEOUT, BaseProxy, logger, validate_seconds
from .credentials import discard_token, fetch_authorization
from .pool import ConnectionPool
from .request import ProxiedRequest

_PATH_CHARACTERS = "/:@!$&'()*+,="
_QUERY_CHARACTERS = "%/?:@!$&'()*+,;=[]"


class Proxy(BaseProxy):
    """Forward requests to a remote MCP server. It must be wrapped in a `Guard`, or it forwards no MCP request.

    Each request is sent once, without retries. Its response is streamed, and a client disconnect cancels it.

    Args:
        url: The upstream MCP endpoint. Every MCP request goes to this URL, whatever its path. A request for one of the
            policy's `public_paths` or `token_paths` goes to the same path on this host.
        headers: Headers to add to every request, such as the proxy's credentials. They replace the client's.
        downstream_token: The name of a `[downstream.NAME]` table in the policy. Each user's token for that API is sent
            as the bearer token. An `Authorization` in `headers` then applies only to requests without a user.
        claims: The names of the token claims to send in the `mcpguard-claims` header.
        timeout: Read timeout in seconds. It does not apply to the body of a subscription stream.

    Raises:
        TypeError: `claims` is a single `str`.
        ValueError: `url`, `timeout` or an item of `headers` is invalid.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        downstream_token: str | None = None,
        claims: Sequence[str] = (),
        timeout: float = DEFAULT_READ_TIMEOUT,
    ) -> None:
        if isinstance(claims, str):
            raise TypeError(f"claims must be a list of names, not a str: write [{claims!r}].")
        validate_seconds("timeout", timeout)
        parts = split_url(url)
        self._origin = get_origin(url)
        self._path, self._query = parts.path or "/", parts.query
        self._headers = {"host": split_url(self._origin).netloc} | filters.normalize_configured_headers(headers or {})
        # Some servers treat `_` and `-` in a header name as equal.
        self._configured_names = [name.replace("_", "-").encode() for name in self._headers]
        authorization = self._headers.pop("authorization", None)
        self._authorization = filters.encode_headers({} if authorization is None else {"authorization": authorization})
        self._token_name = downstream_token
        self._claims = frozenset(claims)
        self._timeout = timeout
        self._pool: ConnectionPool | None = None
        self._get_fixed_headers = functools.cache(functools.partial(_encode_fixed_headers, self._headers))

    @override
    async def is_reachable(self) -> bool:
        """Return True if the upstream accepts a connection."""
        try:
            (await self._get_pool().open_connection()).close()
        except BadGateway:
            return False
        return True

    @override
    async def aclose(self) -> None:
        """Close the idle connections to the upstream. ASGI lifespan shutdown does this too."""
        await self._get_pool().aclose()

    @override
    async def _forward_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        head = f"{scope['method']} {self._build_target(scope, context)} HTTP/1.1\r\n".encode()
        head += self._encode_headers(scope, context)
        token_name = self._token_name if context.principal is not None else None
        head += self._authorization if token_name is None else await fetch_authorization(token_name, context)
        request = ProxiedRequest(scope, receive, send, context, self._timeout)
        try:
            await request.forward(self._get_pool(), head, self._origin)
        except RequestError as error:
            if token_name is not None and error.reason is Reason.UPSTREAM_REJECTED:
                discard_token(token_name, context)
            if not request.is_response_started:
                raise
            # Leave the response incomplete, so that the server closes the connection and the client detects it.
            context.outcome.record_error(error)
            logger.warning("Aborted a response that had already started. %s", error)

    def _get_pool(self) -> ConnectionPool:
        """Return the pool of the running event loop. A serverless host may create a loop for each request."""
        pool = self._pool
        if pool is None or pool.loop is not asyncio.get_running_loop():
            pool = self._pool = ConnectionPool(self._origin)
        return pool

    def _build_target(self, scope: Scope, context: RequestContext) -> str:
        path = self._path if context.is_mcp_request else quote(get_route_path(scope), safe=_PATH_CHARACTERS) or "/"
        # A query in the configured URL identifies the upstream, so a client must not extend it.
        if self._query and context.is_mcp_request:
            return f"{path}?{self._query}"
        query = scope.get("query_string")
        return f"{path}?{quote(query, safe=_QUERY_CHARACTERS)}" if query else path

    def _encode_headers(self, scope: Scope, context: RequestContext) -> bytes:
        excluded_names, is_mcp = [*self._configured_names], context.is_mcp_request
        if not context.will_be_cached:  # A cached response must match the headers in its cache key.
            excluded_names += filters.get_connection_options(context.get_headers(scope))
        if context.is_origin_validated:  # The upstream does not know the public origins and would reject them.
            excluded_names.append(b"origin")
        if is_mcp:
            excluded_names.append(b"accept-encoding")
        lines = self._get_fixed_headers(scope.get(RESOURCE_KEY))
        lines += filters.encode_request_headers(scope["headers"], excluded_names=excluded_names, is_mcp=is_mcp)
        if (principal := context.principal) is not None:
            lines += filters.encode_identity_headers(principal, self._claims)
        # An ASGI server takes the address from a trusted proxy's header without validating it.
        if (client := scope.get("client")) and client[0].isprintable():
            lines += f"x-forwarded-for: {client[0]}\r\n".encode()
        return lines


def _encode_fixed_headers(configured_headers: dict[str, str], resource: str | None) -> bytes:
    """Return the headers that are equal in all requests. The public address never comes from the client."""
    headers = dict(configured_headers)
    if resource is not None:
        public_url = split_url(get_origin(resource))
        headers.setdefault("x-forwarded-host", public_url.netloc)
        headers.setdefault("x-forwarded-proto", public_url.scheme)
    return filters.encode_headers(headers)
