"""The content of the broker's pages."""

import copy
from collections.abc import Callable, Sequence

from authlib.oauth2 import OAuth2Error
from starlette.responses import HTMLResponse

from ..oauth.urls import get_origin, split_url
from ..pages import Button, Link, get_page_headers, render_message_page, render_template
from .clients import BrokerClient
from .cookies import ClientHistory
from .providers import IdentityProvider
from .providers.development import DEFAULT_USERNAME, USERNAME_PATTERN
from .redirect_uris import describe_destination, is_local_uri
from .request_validation import Account, AuthorizationRequest

type FormSealer = Callable[[AuthorizationRequest], str]

_OPERATOR_ERRORS = "invalid_client", "invalid_target", "unauthorized_client", "unsupported_response_type"


class LoginPages:
    """Render the pages of a login to `resource` at `provider`. Their forms are posted to `consent_url`."""

    def __init__(self, resource: str, provider: IdentityProvider, consent_url: str) -> None:
        self._resource = resource
        self._provider = provider
        self._consent_url = consent_url

    def render_consent(
        self,
        client: BrokerClient,
        authorization: AuthorizationRequest,
        history: ClientHistory | None,
        seal_form: FormSealer,
    ) -> HTMLResponse:
        """Return the page that asks for consent to `authorization`, and marks the scopes that `history` lacks."""
        html = render_template(
            "consent.html",
            client=client,
            document_host=split_url(client.id).netloc if client.source == "document" else None,
            provider_name=self._provider.name,
            provider_scopes=self._provider.scopes,
            resource=self._resource,
            scopes=authorization.scopes,
            new_scopes=history.get_new_scopes(authorization.scopes) if history else (),
            account=authorization.expected_account,
            redirect_uri=authorization.redirect_uri,
            destination=describe_destination(authorization.redirect_uri),
            is_local_destination=is_local_uri(authorization.redirect_uri),
            action_url=self._consent_url,
            sealed_form=seal_form(authorization),
        )
        return _create_response(html)

    def render_account_denied(
        self, authorization: AuthorizationRequest, account: Account, return_url: str, seal_form: FormSealer
    ) -> HTMLResponse:
        """Return the page for a user whom the access policy denies. `return_url` reports that to the client."""
        other_login = copy.replace(authorization, prompt="select_account", login_hint=None)
        html = render_message_page(
            "This account has no access",
            f"You logged in with {self._provider.name}, but this server does not allow the account.",
            outcome="error",
            details=self._build_details(authorization, account),
            next_step="Use another account, or ask the server's operator for access.",
            actions=[
                self._build_login_button("Use another account", seal_form(other_login)),
                Link(f"Cancel and return to {_get_client_name(authorization)}", return_url),
            ],
            error_code="access_denied",
        )
        return _create_response(html, 403)

    def render_account_changed(
        self, authorization: AuthorizationRequest, account: Account, return_url: str, seal_form: FormSealer
    ) -> HTMLResponse:
        """Return the page for a step-up in which the user logged in as `account` instead of the expected one."""
        previous = authorization.expected_account
        assert previous is not None
        client_name = _get_client_name(authorization)
        previous_login = copy.replace(authorization, prompt="select_account", login_hint=previous.login_hint)
        new_login = copy.replace(authorization, prompt=None, login_hint=account.login_hint, expected_account=account)
        html = render_message_page(
            "You logged in with another account",
            f"So far, {client_name} has used another account on this server. Nothing has changed yet.",
            outcome="notice",
            details={"Until now": previous.name, "Just now": account.name, "Server": self._resource},
            next_step=f"Choose the account that {client_name} should use.",
            actions=[
                self._build_login_button(f"Log in as {previous.name}", seal_form(previous_login)),
                self._build_login_button(f"Switch to {account.name}", seal_form(new_login)),
                Link(f"Cancel and return to {client_name}", return_url),
            ],
        )
        return _create_response(html, 409)

    def render_finished_login(
        self, authorization: AuthorizationRequest, account: Account | None, failure: str | None
    ) -> HTMLResponse:
        """Return the page for a request that the client already has the response to. `failure` describes an error."""
        client_name, uri = _get_client_name(authorization), authorization.redirect_uri
        actions = [] if is_local_uri(uri) else [Link(f"Go to {describe_destination(uri)}", get_origin(uri))]
        html = render_message_page(
            "This login has ended" if failure else "You are already logged in",
            failure or f"This login is complete, and {client_name} has access.",
            outcome="notice" if failure else "success",
            details=self._build_details(authorization, account),
            next_step=(
                f"To try again, return to {client_name} and start a new login."
                if failure
                else f"You can close this tab and return to {client_name}."
            ),
            actions=actions,
        )
        return _create_response(html)

    def _build_details(self, authorization: AuthorizationRequest, account: Account | None) -> dict[str, str | None]:
        return {
            "Account": account.name if account else None,
            "Client": authorization.client_name,
            "Server": self._resource,
        }

    def _build_login_button(self, label: str, sealed_form: str) -> Button:
        return Button(label, self._consent_url, {"form": sealed_form, "decision": "allow"})


def render_development_login_page(action_url: str, state: str, login_hint: str | None) -> HTMLResponse:
    """Return the development issuer's login page, which sends a username and `state` to `action_url`."""
    html = render_template(
        "development_login.html",
        action_url=action_url,
        state=state,
        default_username=login_hint or DEFAULT_USERNAME,
        username_pattern=USERNAME_PATTERN,
    )
    return _create_response(html)


def render_error_page(error: OAuth2Error, status_code: int, redirect_url: str | None = None) -> HTMLResponse:
    """Return a page that shows `error`, with a link to `redirect_url` if that is given."""
    actions: Sequence[Link] = ()
    if redirect_url:
        actions = [Link(f"Return to {describe_destination(redirect_url)}", redirect_url)]
    next_step = "Return to the app that sent you here, and start a new login."
    if error.error in _OPERATOR_ERRORS:
        next_step = "Remove this server from the app and add it again. If that fails, contact the server's operator."
    html = render_message_page(
        "The login cannot continue",
        error.description,
        outcome="error",
        next_step=next_step,
        actions=actions,
        error_code=error.error,
    )
    return _create_response(html, status_code)


def _get_client_name(authorization: AuthorizationRequest) -> str:
    return authorization.client_name or "the app"


def _create_response(html: str, status_code: int = 200) -> HTMLResponse:
    return HTMLResponse(html, status_code, get_page_headers())
