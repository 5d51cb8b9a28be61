"""The authorization code flow in the user's browser, with a loopback redirect URI (RFC 8252)."""

import asyncio
import inspect
import logging
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
lazy import webbrowser

from ...oauth.authorization_code import AuthorizationResponse
from ...oauth.errors import OAuthError
from ...oauth.urls import is_loopback, split_url
from ..authorization_params import AuthorizationParams
from ..outcomes import render_failure_page, render_success_page
from ..session import OAuthSession, PendingLogin
from ..session_manager import SessionManager
from .base import LoginMethod
from .loopback import RedirectReceiver

DEFAULT_REDIRECT_URI = "http://127.0.0.1/callback"
OPEN_GRACE_PERIOD = 5
"""Time, in seconds, for which an asynchronous `open` function may continue after the login has ended."""
PASTE_PROMPT = (
    "If the browser is on another machine, it will end on a page that cannot be reached.\n"
    "Copy that page's URL from the address bar, paste it here, and press Enter."
)

logger = logging.getLogger("mcpguard")


def print_login_url(url: str) -> None:
    """Print the authorization `url` to standard error."""
    print(f"To log in, open this URL in a browser:\n\n  {url}\n", file=sys.stderr, flush=True)


def open_browser(url: str) -> None:
    """Print the authorization `url`, and open it in the default browser."""
    print_login_url(url)
    # Use a thread, because the commands of some browsers block until the browser exits.
    threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()


class Browser(LoginMethod):
    """Log in through a browser on this machine.

    Args:
        open: A function that shows the authorization URL to the user. It may be asynchronous, and must not block.
            The default prints the URL and opens the default browser.
        redirect_uri: An `http` URL on loopback. If it has no port, a free port is used. Specify the port if the
            issuer requires the registered one.
        timeout: Maximum time, in seconds, to wait for the authorization response.
        accept_pasted_url: Whether to also read the redirect URL from standard input, for a browser on another machine.

    Raises:
        ValueError: `redirect_uri` is not an `http` URL on loopback.
    """

    def __init__(
        self,
        open: Callable[[str], object] = open_browser,
        *,
        redirect_uri: str = DEFAULT_REDIRECT_URI,
        timeout: float = 300,
        accept_pasted_url: bool = False,
    ) -> None:
        if not _is_http_loopback_url(redirect_uri):
            raise ValueError(
                "redirect_uri must be an http URL on loopback, such as http://127.0.0.1:8765/callback, "
                f"got {redirect_uri!r}"
            )
        self._redirect_parts = split_url(redirect_uri)
        self._open_url = open
        self._accept_pasted_url = accept_pasted_url
        self.redirect_uri = redirect_uri
        self.timeout = timeout

    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        # Prefer the registered port, so that the dynamic registration can be reused.
        registered_uri = await manager.get_registered_redirect_uri(params.metadata.issuer)
        preferred_port = split_url(registered_uri).port if registered_uri else None
        with self._create_listener(preferred_port) as listener:
            login = await manager.start_login(params, self._build_redirect_uri(listener))
            receiver = RedirectReceiver(login.request)
            server = await asyncio.start_server(receiver.handle_connection, sock=listener)
            try:
                return await self._run_login(manager, login, receiver)
            finally:
                server.close()
                receiver.close_connections()

    async def _run_login(
        self, manager: SessionManager, login: PendingLogin, receiver: RedirectReceiver
    ) -> OAuthSession:
        # `open` runs as a task, because a scripted browser returns only after it has received the final page.
        opening = asyncio.create_task(self._show_url(login.url, receiver))
        pasting = asyncio.create_task(self._read_pasted_urls(receiver))
        try:
            query = await self._wait_for_query(manager, login, receiver)
            pasting.cancel()
            try:
                session = await manager.complete_login(login, AuthorizationResponse(login.request, query))
            except OAuthError as error:
                receiver.send_page(*render_failure_page(error, manager.config.server, is_local=True))
                await asyncio.wait([opening], timeout=OPEN_GRACE_PERIOD)
                raise
            receiver.send_page(200, render_success_page(session))
            await asyncio.wait([opening], timeout=OPEN_GRACE_PERIOD)
            return session
        finally:
            opening.cancel()
            pasting.cancel()

    async def _show_url(self, url: str, receiver: RedirectReceiver) -> None:
        try:
            if inspect.isawaitable(result := self._open_url(url)):
                await result
        except Exception as error:
            if receiver.query.done():
                logger.warning("The open function of Browser raised %s after the redirect.", type(error).__name__)
            else:
                receiver.query.set_exception(error)

    async def _read_pasted_urls(self, receiver: RedirectReceiver) -> None:
        if self._accept_pasted_url:
            print(PASTE_PROMPT, file=sys.stderr, flush=True)
            await receiver.read_pasted_urls()

    async def _wait_for_query(self, manager: SessionManager, login: PendingLogin, receiver: RedirectReceiver) -> str:
        try:
            async with asyncio.timeout(self.timeout):
                return await receiver.query
        except TimeoutError:
            await manager.abandon_login(login)
            message = f"The login was not completed within the timeout of {self.timeout:g} seconds."
            raise OAuthError("login_timeout", message) from None
        except asyncio.CancelledError:
            await manager.abandon_login(login)
            raise

    def _create_listener(self, preferred_port: int | None) -> socket.socket:
        host = self._redirect_parts.hostname or ""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if preferred_port and not self._redirect_parts.port:
            with suppress(OSError):
                return socket.create_server((host, preferred_port), family=family)
        try:
            return socket.create_server((host, self._redirect_parts.port or 0), family=family)
        except OSError as error:
            message = f"Cannot listen on redirect_uri {self.redirect_uri!r}: {error.strerror}."
            raise OAuthError("redirect_port_busy", message) from None

    def _build_redirect_uri(self, listener: socket.socket) -> str:
        parts = self._redirect_parts
        if not parts.port:
            parts = parts._replace(netloc=f"{parts.netloc}:{listener.getsockname()[1]}")
        return parts.geturl()


def _is_http_loopback_url(url: str) -> bool:
    try:
        return split_url(url).scheme == "http" and is_loopback(url)
    except ValueError:
        return False
