"""The authorization endpoint (RFC 6749 §3.1): request validation, consent, login at the provider, and its callback."""

import copy
import functools
import time
from collections.abc import Callable, Sequence
from urllib.parse import urlencode

from authlib.oauth2 import OAuth2Error
from authlib.oauth2.rfc6749 import AccessDeniedError, InvalidClientError, InvalidRequestError
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from ..oauth.errors import InvalidResponse, IssuerRejected
from ..oauth.urls import get_origin
from ..pages import PRIVATE_HEADERS
from .access_policy import AccessPolicy, UserNotAllowed
from .client_metadata import ClientMetadataCache
from .clients import BrokerClient, ClientRegistry, sanitize_name
from .cookies import BrokerCookies, ClientHistory, LoginResult, UpstreamLogin
from .errors import ServerError, TemporarilyUnavailable, add_log_detail, log_oauth_error, translate_outage_errors
from .grants import Grant, GrantStore
from .keys import compute_digest
from .pages import FormSealer, LoginPages, render_error_page
from .providers import (
    USER_SPECIFIC_ERRORS,
    IdentityProvider,
    LoginOptions,
    OfflineAccessDenied,
    UpstreamSession,
    UpstreamSessionEnded,
)
from .quotas import QuotaTracker, get_public_address_key
from .redirect_uris import is_local_uri
from .request_validation import Account, AuthorizationRequest, AuthorizationRequestValidator, OAuthRequest
from .step_up import StepUpTracker
from .token_endpoint import TokenService

MAX_QUERY_SIZE = 8192
MAX_REJECTED_CODES_PER_ADDRESS = 20
"""Maximum number of codes per minute from one client address that the provider may reject.

Anyone can send an invented code to the callback, and a provider that receives too many blocks the broker's app for
all of its users.
"""

_STALE_MESSAGE = "has expired, was already completed, or was started in another browser."


class AuthorizationEndpoint:
    """Handle the browser's requests during a login.

    An `OAuth2Error` that a handler raises is shown on an error page. It is never sent to a redirect URI.
    """

    def __init__(
        self,
        *,
        issuer: str,
        resource: str,
        consent_url: str,
        session_lifetime: float,
        default_scopes: Sequence[str],
        grants: GrantStore,
        step_ups: StepUpTracker,
        clients: ClientRegistry,
        client_metadata: ClientMetadataCache,
        access_policy: AccessPolicy,
        provider: IdentityProvider,
        cookies: BrokerCookies,
        token_service: TokenService,
    ) -> None:
        self._issuer = issuer
        self._resource = resource
        self._pages = LoginPages(resource, provider, consent_url)
        self._default_scopes = default_scopes
        self._step_ups = step_ups
        self._grants = grants
        self._session_lifetime = session_lifetime
        self._clients = clients
        self._client_metadata = client_metadata
        self._access_policy = access_policy
        self._provider = provider
        self._cookies = cookies
        self._token_service = token_service
        self._rejected_code_quota = QuotaTracker("provider", MAX_REJECTED_CODES_PER_ADDRESS)

    async def handle_authorization(self, request: Request) -> Response:
        """Validate an authorization request, then show the consent page, or skip it if the user has consented."""
        oauth_request = OAuthRequest(self._issuer, _get_query(request))
        client = await self._resolve_client(request, oauth_request.payload.client_id or "")
        history = self._cookies.get_history(request, compute_digest(client.id))
        scopes = await self._select_scopes(oauth_request.payload.scope, history)
        validator = AuthorizationRequestValidator(self._resource, client)
        try:
            authorization = validator.validate_request(oauth_request, scopes)
        except OAuth2Error as error:
            if error.redirect_uri is None:
                raise
            return self._report_invalid_request(request, client, error.redirect_uri, oauth_request.payload.state, error)
        if response := await self._handle_repeated_request(request, authorization):
            return response
        if history and history.get_new_scopes(scopes) and authorization.prompt != "select_account":
            login_hint = authorization.login_hint or history.account.login_hint
            authorization = copy.replace(authorization, expected_account=history.account, login_hint=login_hint)
        has_consent = self._cookies.has_consent(request, compute_digest(client.id), authorization.redirect_uri, scopes)
        if has_consent and "consent" not in oauth_request.prompts and not _is_started_by_other_origin(request):
            return await self._redirect_to_provider(request, authorization)
        return self._render_form_page(
            request, lambda seal: self._pages.render_consent(client, authorization, history, seal)
        )

    async def handle_consent(self, request: Request, form: OAuthRequest) -> Response:
        """Apply the user's decision to the request that the page showed, even if the client's metadata has changed."""
        authorization = self._cookies.unseal_form(request, form.params.get("form", ""))
        # The policy's other allowed origins may call the MCP server, but must not consent on behalf of the user.
        expected_origin = get_origin(self._issuer)
        if authorization is None or request.headers.get("origin", expected_origin) != expected_origin:
            raise InvalidRequestError(f"This consent request {_STALE_MESSAGE}", status_code=403)
        if form.params.get("decision") == "allow":
            if response := await self._handle_repeated_request(request, authorization):
                return response
            response = await self._redirect_to_provider(request, authorization)
            self._cookies.set_consent(request, response, authorization, is_approved=True)
            return response
        # A repeated denial is sent again, because a double click cancels the first redirect.
        result = self._find_result(request, authorization)
        response = await self._repeat_result(result) if result and not result.failure else None
        if response is None:
            error = AccessDeniedError("The user denied the request.")
            response = self._redirect_with_error(request, authorization, error)
            self._cookies.set_result(response, LoginResult(authorization, failure="You denied this request."))
        self._cookies.set_consent(request, response, authorization, is_approved=False)
        return response

    async def handle_callback(self, request: Request) -> Response:
        """Process the provider's response, and redirect to the client with an authorization code or an error."""
        state = request.query_params.get("state", "")
        login, result = self._cookies.get_login(request, state), self._cookies.get_result(request)
        if login is None:
            if result and result.provider_state == state and (response := await self._repeat_result(result)):
                return response
            raise InvalidRequestError(f"This login {_STALE_MESSAGE}")
        try:
            with translate_outage_errors():
                response = await self._handle_repeated_request(request, login.authorization)
                response = response or await self._complete_login(request, login)
        except OAuth2Error as error:
            response = self._redirect_with_error(request, login.authorization, error)
            self._cookies.set_result(response, LoginResult(login.authorization, state, error.description))
        self._cookies.delete_login(response, state)
        return response

    async def _resolve_client(self, request: Request, client_id: str) -> BrokerClient:
        client = self._clients.find_client(client_id)
        if client is None:
            raise add_log_detail(InvalidClientError("client_id is unknown."), f"received {client_id}")
        if client.source != "document":
            return client
        metadata = await self._client_metadata.get_metadata(client.id, get_public_address_key(request))
        return self._clients.apply_metadata(client, metadata)

    async def _select_scopes(self, scope: str | None, history: ClientHistory | None) -> tuple[str, ...]:
        """Return the scopes in `scope`, or else the default scopes, and those of a pending step-up."""
        scopes = [scope] if scope else list(self._default_scopes)
        if history:
            scopes += await self._step_ups.get_required_scopes(history.client_digest, history.account.subject_digest)
        return self._access_policy.get_requested_scopes(" ".join(scopes))

    def _find_result(self, request: Request, authorization: AuthorizationRequest) -> LoginResult | None:
        """Return the result of `authorization` if a browser repeats it, from its history or in a second tab."""
        result = self._cookies.get_result(request) if request.headers.get("sec-fetch-mode") == "navigate" else None
        return result if result and result.authorization.is_same_request(authorization) else None

    async def _handle_repeated_request(self, request: Request, authorization: AuthorizationRequest) -> Response | None:
        """Return the response for a completed request that the client no longer waits for."""
        result = self._find_result(request, authorization)
        return await self._repeat_result(result) if result else None

    async def _repeat_result(self, result: LoginResult) -> Response | None:
        """Send an unredeemed code again, or show `result`. Return None if its code or grant is no longer valid."""
        if not result.failure:
            if await self._grants.is_pending(result.grant_id):
                return self._redirect_with_code(result.authorization, result.code)
            if await self._grants.get_grant(result.grant_id) is None:
                return None
        return self._pages.render_finished_login(result.authorization, result.account, result.failure)

    def _render_form_page(self, request: Request, render_page: Callable[[FormSealer], Response]) -> Response:
        """Return the page from `render_page`, whose sealed forms are valid only in this browser."""
        csrf_token = self._cookies.get_or_create_csrf_token(request)
        response = render_page(lambda authorization: self._cookies.seal_form(authorization, csrf_token))
        self._cookies.set_csrf_token(response, csrf_token)
        return response

    async def _redirect_to_provider(
        self, request: Request, authorization: AuthorizationRequest, options: LoginOptions | None = None
    ) -> Response:
        """Start the login. Only this method sets the cookie that the callback requires, so no link bypasses consent."""
        try:
            with translate_outage_errors():
                options = options or LoginOptions(authorization.prompt, authorization.login_hint)
                url, provider_request = await self._provider.start_login(options)
            response = _create_redirect(url)
            self._cookies.set_login(request, response, UpstreamLogin(authorization, provider_request))
        except OAuth2Error as error:
            return self._redirect_with_error(request, authorization, error)
        return response

    async def _complete_login(self, request: Request, login: UpstreamLogin) -> Response:
        """Redirect to the client with a code, or show a page on which the user can choose another account."""
        authorization = login.authorization
        try:
            session = await self._redeem_provider_code(request, login)
        except OfflineAccessDenied:
            return await self._redirect_to_provider(request, authorization, LoginOptions(requests_offline_access=False))
        account = self._describe_account(session)
        try:
            user = self._access_policy.authorize_user(session.claims, authorization.scopes)
        except UserNotAllowed as reason:
            error = add_log_detail(AccessDeniedError("This account is not allowed on this server."), reason)
            log_oauth_error(request.scope, error)
            url = self._build_redirect_url(authorization.redirect_uri, authorization.state, _build_error_params(error))
            render_page = functools.partial(self._pages.render_account_denied, authorization, account, url)
            return self._render_form_page(request, render_page)
        if authorization.expected_account and authorization.expected_account.subject_digest != account.subject_digest:
            error = AccessDeniedError("The user logged in with another account, and cancelled the change.")
            url = self._build_redirect_url(authorization.redirect_uri, authorization.state, _build_error_params(error))
            render_page = functools.partial(self._pages.render_account_changed, authorization, account, url)
            return self._render_form_page(request, render_page)

        grant = Grant(
            scopes=authorization.scopes,
            user=user,
            session=session,
            expires_at=time.time() + self._session_lifetime,
            client_name=authorization.client_name,
        )
        grant_id, code = await self._token_service.issue_code(authorization, grant)
        response = self._redirect_with_code(authorization, code)
        result = LoginResult(authorization, login.provider_request.state, None, account, grant_id, code)
        self._cookies.set_result(response, result)
        self._cookies.set_history(request, response, ClientHistory(authorization.client_digest, account, grant.scopes))
        return response

    async def _redeem_provider_code(self, request: Request, login: UpstreamLogin) -> UpstreamSession:
        try:
            provider_response = self._provider.parse_callback(login.provider_request, _get_query(request))
            async with self._rejected_code_quota.limit_failures(get_public_address_key(request), IssuerRejected):
                return await self._provider.complete_login(provider_response)
        except (InvalidResponse, UpstreamSessionEnded) as error:
            raise add_log_detail(AccessDeniedError("The provider's response failed validation."), error) from None
        except IssuerRejected as rejection:
            raise add_log_detail(_translate_rejection(rejection), rejection) from None

    def _describe_account(self, session: UpstreamSession) -> Account:
        subject, login_name = session.claims["sub"], self._provider.get_login_name(session.claims)
        name = sanitize_name(login_name or str(session.claims.get("name") or subject))
        return Account(compute_digest(subject), name, is_login_name=name == login_name)

    def _redirect_with_code(self, authorization: AuthorizationRequest, code: str) -> Response:
        url = self._build_redirect_url(authorization.redirect_uri, authorization.state, {"code": code})
        return _create_redirect(url)

    def _report_invalid_request(
        self, request: Request, client: BrokerClient, redirect_uri: str, state: str | None, error: OAuth2Error
    ) -> Response:
        """Redirect to a trusted `redirect_uri` with `error`, or else show an error page that links to it.

        Anyone can register any URI, so an unconditional redirect would be an open redirector (RFC 9700 §4.11.2).
        """
        log_oauth_error(request.scope, error)
        url = self._build_redirect_url(redirect_uri, state, _build_error_params(error))
        has_consent = self._cookies.has_consent(request, compute_digest(client.id), redirect_uri)
        if has_consent or client.source == "policy" or is_local_uri(redirect_uri):
            return _create_redirect(url)
        return render_error_page(error, 400, url)

    def _redirect_with_error(
        self, request: Request, authorization: AuthorizationRequest, error: OAuth2Error
    ) -> Response:
        log_oauth_error(request.scope, error)
        url = self._build_redirect_url(authorization.redirect_uri, authorization.state, _build_error_params(error))
        return _create_redirect(url)

    def _build_redirect_url(self, redirect_uri: str, state: str | None, params: dict[str, str]) -> str:
        """Return the URL of an authorization response. All of them are built here, so all have `iss` (RFC 9207)."""
        if state:
            params = params | {"state": state}
        separator = "&" if "?" in redirect_uri else "?"
        return redirect_uri + separator + urlencode(params | {"iss": self._issuer})


def _translate_rejection(rejection: IssuerRejected) -> OAuth2Error:
    """Return the error for the client, which tells the user's problems from the provider's and the operator's."""
    if rejection.error in ("invalid_grant", "bad_verification_code"):
        return AccessDeniedError("The provider's authorization code has expired or was already used. Log in again.")
    if rejection.error in USER_SPECIFIC_ERRORS:
        return AccessDeniedError("The login was cancelled at the provider, or the provider does not allow the account.")
    if rejection.error in ("temporarily_unavailable", "server_error"):
        return TemporarilyUnavailable("provider")
    return ServerError("The provider rejected this server's credentials or settings. Contact the server's operator.")


def _is_started_by_other_origin(request: Request) -> bool:
    """Return True if a page of another origin started the navigation, and so may have chosen the PKCE challenge."""
    return request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


def _get_query(request: Request) -> str:
    query: bytes = request.scope["query_string"]
    if len(query) > MAX_QUERY_SIZE:
        message = f"The query must be at most {MAX_QUERY_SIZE} bytes, got {len(query)}."
        raise InvalidRequestError(message, status_code=414)
    return query.decode("latin-1")


def _build_error_params(error: OAuth2Error) -> dict[str, str]:
    return {"error": error.error or "", "error_description": error.description}


def _create_redirect(url: str) -> Response:
    return RedirectResponse(url, 303, PRIVATE_HEADERS)
