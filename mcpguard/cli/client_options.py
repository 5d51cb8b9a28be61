"""The OAuth options and the error reporting that the client commands share."""

import asyncio
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import click
import httpx2

from ..client import Browser, ClientCredentials, DeviceCode, OAuth, OAuthClient, StoredOnly
from ..client.logins import LoginMethod
from ..client.logins.browser import DEFAULT_REDIRECT_URI, open_browser, print_login_url
from ..client.outcomes import describe_failure
from ..client.request_credentials import format_request_url
from ..oauth.errors import OAuthError
from ..oauth.urls import split_url
from .terminal import escape_text

CLIENT_SECRET_ENV_VAR = "MCPGUARD_CLIENT_SECRET"

_AUTH_PARAMETERS = [
    click.argument("url"),
    click.option("--account", default="", help="A name that distinguishes several logins to one server."),
    click.option("--scope", "scopes", multiple=True, help="A scope to request. Repeatable."),
    click.option("--issuer", help="Accept only this issuer. Required with --client-id."),
    click.option("--client-id", help=f"A pre-registered client. Its secret is read from {CLIENT_SECRET_ENV_VAR}."),
    click.option(
        "--private-key",
        "private_key_path",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="The client's private key, as a PEM file.",
    ),
    click.option(
        "--assertion-audience",
        type=click.Choice(["issuer", "token_endpoint"]),
        default="issuer",
        help="The audience of assertions signed with --private-key. Okta and Entra need token_endpoint.",
    ),
    click.option("--assume-pkce", is_flag=True, help="Use PKCE although --issuer does not advertise it."),
    click.option("--client-credentials", is_flag=True, help="Use the client credentials grant, without a user."),
    click.option("--client-metadata-url", help="The URL of a client ID metadata document."),
    click.option("--redirect-uri", default=DEFAULT_REDIRECT_URI, help="The loopback redirect URI for a browser login."),
    click.option("--no-browser", is_flag=True, help="Print the login URL, and accept the pasted redirect URL."),
    click.option("--device", is_flag=True, help="Log in with a code on another device (RFC 8628)."),
    click.option("--prompt", help="The prompt parameter of the login, such as select_account or login."),
    click.option("--login-hint", help="The account to suggest at the login, usually an email address."),
    click.option("--no-dpop", is_flag=True, help="Request bearer tokens even if the server supports DPoP."),
    click.option("--allow-private", is_flag=True, help="Allow a public server to name an issuer on a private network."),
]


def validate_url_parameter(context: click.Context, parameter: click.Parameter, url: str | None) -> str | None:
    """Return `url`, the value of `parameter`. Raise `click.BadParameter` if it is set and is not an HTTP URL."""
    try:
        if url is not None:
            split_url(url)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    return url


def is_interactive() -> bool:
    """Return whether a user at a terminal can respond to prompts."""
    return sys.stdin.isatty() and sys.stderr.isatty()


allow_login_option = click.option(
    "--login/--no-login", "allow_login", default=is_interactive, help="Log in if necessary. Default: on a terminal."
)


def add_auth_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the URL argument and the OAuth options to `command`, which receives one `OAuth` instead of their values.

    If `command` declares an `allow_login` flag, a false value disables the browser login. The flag is not passed on.
    """

    @functools.wraps(command)
    def invoke_with_auth(
        url: str,
        account: str,
        scopes: tuple[str, ...],
        issuer: str | None,
        client_id: str | None,
        private_key_path: Path | None,
        assertion_audience: str,
        assume_pkce: bool,
        client_credentials: bool,
        client_metadata_url: str | None,
        redirect_uri: str,
        no_browser: bool,
        device: bool,
        prompt: str | None,
        login_hint: str | None,
        no_dpop: bool,
        allow_private: bool,
        allow_login: bool = True,
        **command_options: Any,
    ) -> None:
        if (client_id or private_key_path or client_credentials) and not (client_id and issuer):
            raise click.UsageError("Pass both --client-id and --issuer: credentials are sent only to their issuer.")
        if assume_pkce and not issuer:
            raise click.UsageError("--assume-pkce requires --issuer.")
        if device and client_credentials:
            raise click.UsageError("--device cannot be combined with --client-credentials.")
        try:
            login_method: LoginMethod = Browser(
                print_login_url if no_browser else open_browser,
                redirect_uri=redirect_uri,
                accept_pasted_url=_is_stdin_available(no_browser),
            )
            if client_credentials:
                login_method = ClientCredentials()
            elif not allow_login:
                login_method = StoredOnly()
            elif device:
                login_method = DeviceCode()
            auth = OAuth(
                url,
                login=login_method,
                client=_load_oauth_client(issuer, client_id, private_key_path, assertion_audience)
                if issuer and client_id
                else (),
                client_metadata_url=client_metadata_url,
                issuer=issuer,
                scopes=" ".join(scopes),
                account=account,
                dpop=not no_dpop,
                allow_private=allow_private,
                require_pkce_metadata=not assume_pkce,
                prompt=prompt,
                login_hint=login_hint,
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        command(auth, **command_options)

    decorated: Callable[..., None] = invoke_with_auth
    for add_parameter in reversed(_AUTH_PARAMETERS):
        decorated = add_parameter(decorated)
    return decorated


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` and return its result. Raise `click.ClickException` for an OAuth, HTTP or settings error."""
    try:
        return asyncio.run(coroutine)
    except OAuthError as error:
        message = f"{error} ({error.reason})"
        if failure := describe_failure(error):
            message += f"\n{failure.title}. {failure.next_step}"
        raise click.ClickException(escape_text(message)) from None
    except httpx2.HTTPError as error:
        raise click.ClickException(escape_text(describe_http_error(error))) from None
    except (ValueError, ImportError) as error:  # For example a short secret, or a proxy scheme that httpx2 lacks.
        raise click.ClickException(escape_text(f"A setting or an argument is invalid: {error}")) from None


def describe_http_error(error: httpx2.HTTPError) -> str:
    """Return a message that names the URL of the failed request, without its query, which may contain a credential."""
    target = "the server"
    with contextlib.suppress(RuntimeError):  # `error` has no request.
        target = format_request_url(error.request.url).partition("?")[0]
    # The message of a protocol error may quote a header, and therefore a credential.
    detail = f" ({error})" if isinstance(error, httpx2.NetworkError | httpx2.ProxyError) and str(error) else ""
    return f"The request to {target} failed with {type(error).__name__}{detail}."


def _is_stdin_available(no_browser: bool) -> bool:
    """Return whether a login may read a pasted URL. A pipe may carry other data, so only `login` reads from one."""
    is_login_command = click.get_current_context().command.name == "login"
    return sys.stdin is not None and (sys.stdin.isatty() or (no_browser and is_login_command))


def _load_oauth_client(
    issuer: str, client_id: str, private_key_path: Path | None, assertion_audience: str
) -> OAuthClient:
    private_key = private_key_path.read_text() if private_key_path else None
    secret = os.environ.get(CLIENT_SECRET_ENV_VAR)
    return OAuthClient(
        issuer=issuer, id=client_id, secret=secret, private_key=private_key, assertion_audience=assertion_audience
    )
