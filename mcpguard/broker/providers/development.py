"""The development issuer, whose login page accepts any username without a password."""

import re
from typing import Any
from urllib.parse import urlencode

from ...oauth.authorization_code import (
    AuthorizationResponse,
    PendingRequest,
    create_authorization_request,
    parse_callback_query,
)
from ...oauth.discovery import IssuerMetadata
from ...oauth.errors import InvalidResponse
from .base import LoginOptions, UpstreamSession

USERNAME_PATTERN = r"[A-Za-z0-9._@+\-]{1,64}"
DEFAULT_USERNAME = "alice"


class DevelopmentProvider:
    """An `IdentityProvider` that the broker itself serves below `base_url`."""

    name = "the development issuer"
    scopes: tuple[str, ...] = ()

    def __init__(self, base_url: str) -> None:
        self._callback_url = f"{base_url}/callback"
        self._metadata = IssuerMetadata(
            issuer=base_url, authorization_endpoint=f"{base_url}/sign-in", code_challenge_methods_supported=("S256",)
        )

    async def start_login(self, options: LoginOptions) -> tuple[str, PendingRequest]:
        return create_authorization_request(
            self._metadata,
            client_id="development",
            redirect_uri=self._callback_url,
            resource=None,
            login_hint=options.login_hint,
        )

    def parse_callback(self, request: PendingRequest, query: str) -> AuthorizationResponse:
        """Substitute the name that the login page suggested, in the `default` parameter, for an empty `code`."""
        params = parse_callback_query(query)
        params["code"] = params.get("code") or params.get("default", "")
        return AuthorizationResponse(request, urlencode(params))

    def get_login_name(self, claims: dict[str, Any]) -> str | None:
        return str(claims["sub"])

    async def complete_login(self, response: AuthorizationResponse) -> UpstreamSession:
        """Return a session for the username, which the login page sends as the `code` parameter."""
        username = response.code
        if not re.fullmatch(USERNAME_PATTERN, username):
            raise InvalidResponse("malformed_response", "The username must be 1 to 64 letters, digits or any of ._@+-")
        email = username if "@" in username else f"{username}@example.com"
        return UpstreamSession(claims={"sub": username, "name": username, "email": email, "email_verified": True})

    async def refresh_tokens(self, session: UpstreamSession) -> UpstreamSession:
        return session

    async def fetch_claims(self, session: UpstreamSession) -> UpstreamSession:
        return session
