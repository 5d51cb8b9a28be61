"""GitHub, which implements OAuth without ID tokens. The user's claims come from its REST API."""

import copy
from typing import Any

import httpx2
import msgspec

from ...oauth.discovery import IssuerMetadata
from ...oauth.errors import IssuerUnavailable
from ...oauth.http import FetchError, send_request
from ...policy.broker import GITHUB
from .base import ACCOUNT_PROMPTS, OAuthProvider, UpstreamSession, UpstreamSessionEnded

API_URL = "https://api.github.com"
PAGE_SIZE = 100
MAX_ORGANIZATION_PAGES = 10


class _GitHubUser(msgspec.Struct):
    id: int
    login: str
    name: str | None = None


class _GitHubEmail(msgspec.Struct):
    email: str
    primary: bool
    verified: bool


class _GitHubOrganization(msgspec.Struct):
    id: int
    login: str


class GitHubProvider(OAuthProvider):
    """Provide the claims `sub`, `login` and `name`, and `email`, `org_ids` and `orgs` if the scopes allow."""

    default_scopes = "user:email", "read:org"
    uses_nonce = False
    prompt_values = frozendict.fromkeys(ACCOUNT_PROMPTS, "select_account")
    login_hint_parameter = "login"
    login_name_claims = ("login",)

    async def get_metadata(self) -> IssuerMetadata:
        return IssuerMetadata(
            issuer=GITHUB,
            authorization_endpoint=f"{GITHUB}/authorize",
            token_endpoint=f"{GITHUB}/access_token",
            token_endpoint_auth_methods_supported=("client_secret_post",),
            code_challenge_methods_supported=("S256",),
        )

    async def fetch_claims(self, session: UpstreamSession, nonce: str | None = None) -> UpstreamSession:
        async with await self._http_client_factory() as http:
            http.headers["authorization"] = f"Bearer {session.access_token}"
            user = await _fetch_json(http, "/user", _GitHubUser)
            # The subject is the numeric ID, because a login name can be released and then taken by another user.
            claims: dict[str, Any] = {"sub": str(user.id), "login": user.login, "name": user.name or user.login}
            if "user:email" in self.scopes:
                for email in await _fetch_json(http, f"/user/emails?per_page={PAGE_SIZE}", list[_GitHubEmail]):
                    if email.primary and email.verified:
                        claims |= {"email": email.email, "email_verified": True}
            if "read:org" in self.scopes:
                organizations = await _fetch_organizations(http)
                claims["org_ids"] = [str(organization.id) for organization in organizations]
                claims["orgs"] = [organization.login for organization in organizations]
        return copy.replace(session, claims=claims)


async def _fetch_organizations(http: httpx2.AsyncClient) -> list[_GitHubOrganization]:
    organizations = []
    for page_number in range(1, MAX_ORGANIZATION_PAGES + 1):
        page = await _fetch_json(http, f"/user/orgs?per_page={PAGE_SIZE}&page={page_number}", list[_GitHubOrganization])
        organizations += page
        if len(page) < PAGE_SIZE:
            break
    return organizations


async def _fetch_json[T](http: httpx2.AsyncClient, path: str, response_type: type[T]) -> T:
    url = API_URL + path
    try:
        response, body = await send_request(http, "GET", url)
        if response.status_code == 401:
            raise UpstreamSessionEnded(f"{url!r} rejected GitHub's access token with HTTP 401")
        if response.status_code != 200:
            raise FetchError(url, f"it returned HTTP {response.status_code}")
        return msgspec.json.decode(body, type=response_type)
    except (FetchError, ValueError) as error:
        raise IssuerUnavailable(error) from None
