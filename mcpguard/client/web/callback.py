"""ASGI middleware that validates authorization responses before a web app's OAuth callback route runs."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import unquote

from cachetools import TTLCache
from starlette.datastructures import Headers, QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...oauth.authorization_code import parse_callback_query, validate_issuer
from ...oauth.discovery import DiscoveryError, discover_issuer
from ...oauth.errors import InvalidResponse, IssuerUnavailable, OAuthError
from ...oauth.http import create_http_client
from ...oauth.urls import split_url, validate_secure_url
from ...pages import PRIVATE_HEADERS, Link, get_page_headers
from ..outcomes import render_failure_page
from .cookies import LoginCookieData, LoginCookies, load_shared_secret
from .logins import LoginRequired, WebLogin
from .navigation import get_return_path, get_root_path, is_navigation

METADATA_TTL = 3600

_COOKIE_SCOPE_KEY = "mcpguard.login_cookie"

logger = logging.getLogger("mcpguard")


def build_error_response(request: Request, error: OAuthError) -> Response:
    """Return the default response to a rejected callback: a page with the reason and a link to start again."""
    cookie: LoginCookieData | None = request.scope.get(_COOKIE_SCOPE_KEY)
    link = Link("Start again", (cookie and cookie.return_to) or get_root_path(request))
    status, page = render_failure_page(error, cookie.server if cookie else None, [link])
    return Response(page.encode(errors="replace"), status, get_page_headers())


class Callback:
    """Run the app's callback handler only if `state`, the login cookie and `iss` match the authorization request.

    With `logins`, the middleware also redeems the code, sets `request.state.login`, and converts an uncaught
    `LoginRequired` to a redirect, or to a 401 response for a script's request. With `redirect_uri` and `clients`
    instead, it protects the callback of another OAuth library, and records a login whenever the app redirects a
    browser with one of the client ids.

    Args:
        app: The ASGI app. It must include both the routes that start logins and the callback route.
        logins: The `WebLogin` whose logins to complete.
        redirect_uri: The URL of the other library's callback route.
        clients: The issuer of each of the other library's client ids.
        secret: The secret that seals login cookies if there is no `logins`. Defaults to `MCPGUARD_SECRET`.
        current_user: A function that returns the app's logged-in user for a request, or None. It may be asynchronous.
            A callback is rejected unless this is the user who started the login. Requires `logins`.
        refused: A function that returns the response to a rejected callback, given the request and the error.

    Raises:
        ValueError: The arguments match neither form, a URL is invalid, or the secret is missing or too short.
    """

    def __init__(
        self,
        app: ASGIApp,
        logins: WebLogin | None = None,
        *,
        redirect_uri: str | None = None,
        clients: Mapping[str, str] | None = None,
        secret: str | None = None,
        current_user: Callable[[Request], str | Awaitable[str | None] | None] | None = None,
        refused: Callable[[Request, OAuthError], Response] = build_error_response,
    ) -> None:
        if logins and not (redirect_uri or secret):
            self._cookies = logins.cookies
        elif redirect_uri and clients and not logins:
            self._cookies = LoginCookies(redirect_uri, load_shared_secret(secret))
        else:
            arguments = {"logins": logins, "redirect_uri": redirect_uri, "clients": clients, "secret": secret}
            names = [name for name, value in arguments.items() if value]
            raise ValueError(f"Callback requires either logins, or redirect_uri and clients; got {names}")
        if current_user and not logins:
            raise ValueError("current_user requires logins, because only a WebLogin records the user of a login")
        self._get_current_user = current_user
        self._issuers_by_client_id = clients or {}
        for issuer in self._issuers_by_client_id.values():
            try:
                validate_secure_url(issuer)
            except ValueError as error:
                raise ValueError(f"clients must map client ids to issuer URLs, got {issuer!r}: {error}.") from None
        self.app = app
        self._logins = logins
        self._build_error_response = refused
        self._callback_path = unquote(split_url(self._cookies.redirect_uri).path).rstrip("/")
        self._iss_support_cache = TTLCache[str, bool](max(len(self._issuers_by_client_id), 1), METADATA_TTL)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope)
        cookie_collector = Response()  # Only its Set-Cookie headers are sent, as part of the actual response.
        is_response_started = False

        async def send_with_cookies(message: Message) -> None:
            nonlocal is_response_started
            if message["type"] == "http.response.start":
                is_response_started = True
                headers = list(message.get("headers", ()))
                self._record_redirect(Headers(raw=headers).get("location", ""), cookie_collector)
                headers += [header for header in cookie_collector.raw_headers if header[0] == b"set-cookie"]
                message = {**message, "headers": headers}
            await send(message)

        app = self.app
        if self._is_callback(request):
            try:
                app = await self._process_callback(request, cookie_collector)
            except OAuthError as error:
                logger.warning("Rejected a login callback. %s: %s", error.reason, error)
                app = self._build_error_response(request, error)
        try:
            await app(scope, receive, send_with_cookies)
        except Exception as error:
            if is_response_started or (login_required := _find_login_required(error)) is None:
                raise
            await self._build_login_response(request, login_required)(scope, receive, send)

    def _build_login_response(self, request: Request, login_required: LoginRequired) -> Response:
        is_repeatable = not login_required.is_explicit and not self._is_callback(request)
        return_to = get_return_path(request, self._cookies.redirect_uri, is_repeatable=is_repeatable)
        if is_navigation(request):
            return login_required.redirect(return_to)
        body = {"error": login_required.reason, "login_url": login_required.url, "server": login_required.server}
        return login_required.bind(JSONResponse(body, 401), return_to)

    def _is_callback(self, request: Request) -> bool:
        path = request.scope["path"].rstrip("/")
        if self._callback_path in (path, request.scope.get("root_path", "") + path):
            return True
        # A proxy may rewrite the path, so also match the response to a recorded login at any other path.
        query = request.query_params
        if "code" not in query and "error" not in query:
            return False
        return any(self._cookies.get_cookie_name(state) in request.cookies for state in query.getlist("state"))

    async def _process_callback(self, request: Request, cookie_collector: Response) -> ASGIApp:
        """Validate the authorization response, complete the login if it is a `WebLogin`, and return what responds."""
        if request.method != "GET":  # The handler might read a form body, which is not validated here.
            message = f"The method of the authorization response must be GET, got {request.method!r:.20}."
            raise InvalidResponse("malformed_response", message)
        query = request.scope["query_string"].decode("latin-1")
        parameters = parse_callback_query(query)
        state = parameters.get("state", "")
        cookie = request.scope[_COOKIE_SCOPE_KEY] = self._cookies.read_cookie(request, state)
        if self._logins and cookie.user and cookie.server:
            await self._validate_current_user(request, cookie.user)
            # The cookie is kept until it expires, so that a repeated callback can return to the app.
            return_to = cookie.return_to or get_root_path(request)
            login = await self._logins.complete_login(cookie.user, cookie.server, query, return_to)
            if login is None:
                return RedirectResponse(return_to, 303, PRIVATE_HEADERS)
            request.scope["state"] = {**request.scope.get("state", {}), "login": login}
            return self.app
        is_iss_expected = "iss" in parameters or await self._supports_iss_parameter(cookie.issuer)
        validate_issuer(cookie.issuer, is_iss_expected, parameters)
        # Delete the cookie only on success: at a rewritten path, it is what identifies a retry as a callback.
        self._cookies.delete_cookie(cookie_collector, state)
        return self.app

    async def _validate_current_user(self, request: Request, expected_user: str) -> None:
        if self._get_current_user is None:
            return
        user = self._get_current_user(request)
        if (await user if inspect.isawaitable(user) else user) != expected_user:
            del request.scope[_COOKIE_SCOPE_KEY]  # The error page must not show the other user's server or page.
            raise InvalidResponse("user_changed", "The user of this app has changed since the login started.")

    def _record_redirect(self, location: str, cookie_collector: Response) -> None:
        # Identify the issuer by the client id, which the app chose. The endpoint is unreliable, because a malicious
        # issuer can advertise another issuer's endpoint as its own.
        query = QueryParams(location.partition("?")[2].partition("#")[0])
        client_ids = query.getlist("client_id")
        if len(client_ids) == 1 and client_ids[0] in self._issuers_by_client_id and "state" in query:
            data = LoginCookieData(self._issuers_by_client_id[client_ids[0]])
            self._cookies.set_cookie(cookie_collector, query["state"], data)

    async def _supports_iss_parameter(self, issuer: str) -> bool:
        """Return whether `issuer` advertises `iss` in its authorization responses (RFC 9207)."""
        is_supported = self._iss_support_cache.get(issuer)
        if is_supported is None:
            try:
                async with await create_http_client() as http:
                    metadata = await discover_issuer(http, issuer)
            except DiscoveryError as error:
                raise IssuerUnavailable(error) from error
            is_supported = self._iss_support_cache[issuer] = metadata.authorization_response_iss_parameter_supported
        return is_supported


def _find_login_required(error: BaseException | None) -> LoginRequired | None:
    """Return the `LoginRequired` that caused `error`. In an exception group, every member must have such a cause.

    The SDK's client wraps it in exception groups, and FastMCP's client raises another error from it.
    """
    if error is None or isinstance(error, LoginRequired):
        return error
    if isinstance(error, BaseExceptionGroup):
        causes = [_find_login_required(member) for member in error.exceptions]
        return causes[0] if all(causes) else None
    return _find_login_required(error.__cause__)
