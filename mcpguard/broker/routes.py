"""The ASGI middleware that routes requests to the authorization server's endpoints."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749 import InvalidRequestError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi.body import ClientDisconnected, read_body
from ..asgi.context import get_context
from ..wire.errors import ContentTooLarge, RequestTimeout
from ..wire.headers import index_headers
from .errors import add_log_detail, log_oauth_error, translate_outage_errors
from .local_access import require_local_request
from .pages import render_development_login_page, render_error_page
from .request_validation import OAuthRequest
from .server import WELL_KNOWN_PREFIX, BrokerServer

MAX_BODY_SIZE = 32 * 1024
BODY_TIMEOUT = 10
"""Maximum time, in seconds, to receive a request body, including the wait for its first chunk."""

_FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"
_CACHEABLE_HEADERS = frozendict({"cache-control": "max-age=300", "vary": "origin"})
_NO_STORE_HEADERS = frozendict({"cache-control": "no-store", "pragma": "no-cache"})


@dataclass(frozen=True)
class _Route:
    method: str
    handler: Callable[[Request], Awaitable[Response]]
    is_page: bool = False
    """The route is for browsers, so its errors are rendered as HTML instead of JSON."""

    @property
    def allowed_methods(self) -> tuple[str, ...]:
        # A page does not allow HEAD, because a request for one can start or complete a login.
        return ("GET", "HEAD") if self.method == "GET" and not self.is_page else (self.method,)


class Broker:
    """Serve the endpoints of `server`, and forward all other requests to `app`."""

    def __init__(self, app: ASGIApp, server: BrokerServer) -> None:
        self.app = app
        self._issuer = server.issuer
        self._callback_url = f"{server.base_url}/callback"
        self._is_development = server.settings.is_development
        self._metadata = server.metadata
        self._public_keys = server.signer.public_keys
        self._clients = server.clients
        self._authorization_endpoint = server.authorization_endpoint
        self._token_service = server.token_service
        self._revise_error = server.step_ups.revise_error

        routes = {
            "/.well-known/openid-configuration": _Route("GET", self._handle_openid_metadata),
            WELL_KNOWN_PREFIX: _Route("GET", self._handle_metadata),
            "/oauth/jwks": _Route("GET", self._handle_jwks),
            "/oauth/authorize": _Route("GET", self._authorization_endpoint.handle_authorization, is_page=True),
            "/oauth/consent": _Route("POST", self._handle_consent, is_page=True),
            "/oauth/callback": _Route("GET", self._authorization_endpoint.handle_callback, is_page=True),
            "/oauth/token": _Route("POST", self._handle_token),
            "/oauth/revoke": _Route("POST", self._handle_revocation),
        }
        if server.settings.unlisted_clients:
            routes["/oauth/register"] = _Route("POST", self._handle_registration)
        if self._is_development:
            routes["/oauth/sign-in"] = _Route("GET", self._handle_development_login, is_page=True)
        self._routes = {base + path: route for base in server.base_paths for path, route in routes.items()}
        # Clients of revision 2025-03-26 look only at the root of the host.
        for path in server.well_known_path, WELL_KNOWN_PREFIX:
            self._routes[path] = routes[WELL_KNOWN_PREFIX]
        self.cross_origin_paths = frozenset(path for path, route in self._routes.items() if not route.is_page)
        """The paths that use no cookies, and that scripts of any origin may therefore request."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] not in self._routes:
            if context := get_context(scope):
                context.revise_error = self._revise_error
            await self.app(scope, receive, send)
            return
        route = self._routes[scope["path"]]
        try:
            if scope["method"] not in route.allowed_methods:
                raise InvalidRequestError(f"The HTTP method must be {route.method}.", status_code=405)
            request = Request(scope, receive)
            if self._is_development:
                require_local_request(request)
            with translate_outage_errors():
                response = await route.handler(request)
        except OAuth2Error as error:
            log_oauth_error(scope, error)
            response = _build_error_response(error, route)
        except ClientDisconnected:
            return
        await response(scope, receive, send)

    async def _handle_metadata(self, request: Request) -> Response:
        return JSONResponse(self._metadata, headers=_CACHEABLE_HEADERS)

    async def _handle_openid_metadata(self, request: Request) -> Response:
        """Serve the last discovery URL that clients try, which is the only one below the resource's own path."""
        required_fields = {"subject_types_supported": ["public"], "id_token_signing_alg_values_supported": []}
        return JSONResponse(self._metadata | required_fields, headers=_CACHEABLE_HEADERS)

    async def _handle_jwks(self, request: Request) -> Response:
        return JSONResponse({"keys": self._public_keys}, headers=_CACHEABLE_HEADERS)

    async def _handle_registration(self, request: Request) -> Response:
        if context := get_context(request.scope):
            context.outcome.is_client_registration = True
        registration = self._clients.register_client(await _read_request_body(request))
        return JSONResponse(registration, 201, _NO_STORE_HEADERS)

    async def _handle_consent(self, request: Request) -> Response:
        return await self._authorization_endpoint.handle_consent(request, await self._read_form(request))

    async def _handle_development_login(self, request: Request) -> Response:
        params = request.query_params
        return render_development_login_page(self._callback_url, params.get("state", ""), params.get("login_hint"))

    async def _handle_token(self, request: Request) -> Response:
        tokens = await self._token_service.issue_tokens(await self._read_form(request))
        return JSONResponse(tokens, headers=_NO_STORE_HEADERS)

    async def _handle_revocation(self, request: Request) -> Response:
        await self._token_service.revoke_token(await self._read_form(request))
        return JSONResponse({}, headers=_NO_STORE_HEADERS)

    async def _read_form(self, request: Request) -> OAuthRequest:
        content_type = request.headers.get("content-type", "")
        if not content_type.lower().startswith(_FORM_MEDIA_TYPE):
            error = InvalidRequestError(f"Content-Type must be {_FORM_MEDIA_TYPE}.")
            raise add_log_detail(error, f"received {content_type}")
        body = await _read_request_body(request)
        return OAuthRequest(self._issuer, body.decode("latin-1"), request.headers.get("authorization", ""))


async def _read_request_body(request: Request) -> bytes:
    try:
        # The timeout of `read_body` starts only at the first chunk, and these requests are unauthenticated.
        async with asyncio.timeout(BODY_TIMEOUT):
            return await read_body(request.receive, index_headers(request.scope["headers"]), MAX_BODY_SIZE)
    except ContentTooLarge:
        raise InvalidRequestError(f"The body is over {MAX_BODY_SIZE} bytes.", status_code=413) from None
    except TimeoutError, RequestTimeout:
        raise InvalidRequestError(f"The body did not arrive within {BODY_TIMEOUT} seconds.", status_code=408) from None


def _build_error_response(error: OAuth2Error, route: _Route) -> Response:
    response: Response
    if route.is_page:
        response = render_error_page(error, error.status_code)
    else:
        response = JSONResponse(dict(error.get_body()), error.status_code, dict(error.get_headers()))
    if error.status_code == 405:
        response.headers["allow"] = ", ".join(route.allowed_methods)
    return response
