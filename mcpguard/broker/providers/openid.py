"""OpenID Connect providers, including the behaviour specific to Google and Microsoft Entra."""

import copy
import logging
import time
from typing import ClassVar

from ...oauth.discovery import DiscoveryError, IssuerMetadata, discover_issuer, get_openid_configuration_url
from ...oauth.errors import InvalidResponse, IssuerUnavailable
from ...oauth.http import FetchError, request_json
from ...tokens.claims import Claims, validate_expiry, validate_not_before
from ...tokens.jwks import KeySet
from ...tokens.jws import UnverifiedJWT
from ...wire.errors import InvalidToken
from .base import ACCOUNT_PROMPTS, OAuthProvider, UpstreamSession, UpstreamSessionEnded

logger = logging.getLogger("mcpguard")

METADATA_TTL = 3600
MAX_SUBJECT_LENGTH = 255


class OpenIDProvider(OAuthProvider):
    """A provider that is configured by discovery, and whose claims come from its ID tokens and userinfo endpoint."""

    default_scopes: ClassVar[tuple[str, ...]] = "openid", "email", "profile", "offline_access"
    email_verified_claim: ClassVar[str] = "email_verified"
    _metadata: IssuerMetadata
    _key_set: KeySet
    _metadata_expires_at = 0.0

    async def get_metadata(self) -> IssuerMetadata:
        if time.time() >= self._metadata_expires_at:
            try:
                async with await self._http_client_factory() as http:
                    metadata = await discover_issuer(http, self._issuer, [get_openid_configuration_url(self._issuer)])
            except DiscoveryError as error:
                raise IssuerUnavailable(error) from None
            # Some providers, such as Entra, support PKCE without advertising it. If a provider ignores PKCE, the
            # nonce still prevents code injection.
            self._metadata = copy.replace(metadata, code_challenge_methods_supported=("S256",))
            self._key_set = KeySet(self._issuer, metadata.jwks_uri, self._http_client_factory)
            self._metadata_expires_at = time.time() + METADATA_TTL
        return self._metadata

    def get_login_scopes(self, metadata: IssuerMetadata) -> list[str]:
        """Return `openid`, and either all of `upstream_scopes` or the default scopes that the provider supports."""
        scopes = list(dict.fromkeys(("openid", *self.scopes)))
        if not self._uses_default_scopes:
            return scopes
        supported_scopes = "openid", *(metadata.scopes_supported or ("email", "profile"))
        return [scope for scope in scopes if scope in supported_scopes]

    def get_extra_login_params(self, scopes: list[str]) -> dict[str, str]:
        # Without this prompt, `offline_access` is ignored (OpenID Connect Core §11).
        return {"prompt": "consent"} if "offline_access" in scopes else {}

    async def fetch_claims(self, session: UpstreamSession, nonce: str | None = None) -> UpstreamSession:
        userinfo_url = self.get_userinfo_url(await self.get_metadata())
        id_token_claims, subject = session.id_token_claims, session.claims.get("sub")
        if session.id_token is not None:
            id_token_claims = await self._validate_id_token(session.id_token, nonce)
            if subject not in (None, id_token_claims["sub"]):
                raise UpstreamSessionEnded(f"the new ID token has sub {id_token_claims['sub']!r}, expected {subject!r}")
            subject = id_token_claims["sub"]
        elif subject is None:
            raise InvalidResponse("invalid_id_token", "The provider's token response has no id_token.")
        elif session.refresh_token is None and userinfo_url is None:
            raise UpstreamSessionEnded(
                "the session cannot be revalidated: the provider issued no refresh token and has no userinfo endpoint"
            )
        userinfo = {} if userinfo_url is None else await self._fetch_userinfo(userinfo_url, session, subject)
        id_token_claims = _remove_superseded_claims(id_token_claims, userinfo)
        claims = id_token_claims | userinfo | {"sub": subject}
        if "email" in claims:
            if reason := self._get_unverified_email_reason(claims):
                del claims["email"]
                if not session.claims:
                    logger.warning("The broker dropped the email claim of sub %.300r: %s.", subject, reason)
            else:
                claims["email_verified"] = True
        if not session.claims and "groups" not in claims and _has_groups_overage(claims):
            logger.warning(
                "The provider omitted the groups claim of sub %.300r, who is in too many groups. "
                "Have it send only the groups that are assigned to the app, or use app roles.",
                subject,
            )
        return copy.replace(session, id_token=None, id_token_claims=id_token_claims, claims=claims)

    def get_userinfo_url(self, metadata: IssuerMetadata) -> str | None:
        """Return the URL of the userinfo endpoint, or None to use only ID tokens."""
        return metadata.userinfo_endpoint

    def get_accepted_issuers(self) -> tuple[str, ...]:
        """Return the values that an ID token's `iss` may have."""
        return (self._issuer,)

    def _get_unverified_email_reason(self, claims: Claims) -> str | None:
        name = self.email_verified_claim
        if claims.get(name) is not None:
            return None if claims[name] in (True, "true", "1") else f"{name} is {claims[name]!r:.20}"
        if self._trusts_email:
            return None
        return f"the provider sent no {name} for it. Set broker.trust_email only if users cannot choose their address"

    async def _validate_id_token(self, id_token: str, nonce: str | None) -> Claims:
        """Return the validated claims (OpenID Connect Core §3.1.3.7). After a refresh, `nonce` is None (§12.2)."""
        try:
            token = UnverifiedJWT.parse(id_token)
            await token.verify_signature(self._key_set)
            validate_expiry(token.claims, time.time())
            validate_not_before(token.claims, time.time())
        except InvalidToken as error:
            raise InvalidResponse("invalid_id_token", f"The ID token is invalid. {error}") from None
        claims, client_id = token.claims, self._client.id
        audiences = claims["aud"] if isinstance(claims.get("aud"), list) else [claims.get("aud")]
        is_valid_by_claim = {
            "iss": claims.get("iss") in self.get_accepted_issuers(),
            "aud": client_id in audiences,
            "azp": claims["azp"] == client_id if "azp" in claims else len(audiences) == 1,
            "nonce": nonce is None or claims.get("nonce") == nonce,
            "sub": isinstance(claims.get("sub"), str) and 0 < len(claims["sub"]) <= MAX_SUBJECT_LENGTH,
        }
        for name, is_valid in is_valid_by_claim.items():
            if not is_valid:
                raise InvalidResponse("invalid_id_token", f"The ID token's {name} claim is invalid or missing.")
        return claims

    async def _fetch_userinfo(self, url: str, session: UpstreamSession, subject: str) -> Claims:
        try:
            async with await self._http_client_factory() as http:
                headers = {"authorization": f"Bearer {session.access_token}"}
                status, userinfo = await request_json(http, "GET", url, headers=headers)
        except FetchError as error:
            raise IssuerUnavailable(error) from None
        if status == 401:
            raise UpstreamSessionEnded(f"{url!r} rejected the provider's access token with HTTP 401")
        if status != 200 or userinfo is None:
            raise IssuerUnavailable(f"{url!r} returned HTTP {status}; expected 200 with a JSON object")
        if userinfo.get("sub") != subject:
            raise UpstreamSessionEnded(f"userinfo has sub {userinfo.get('sub')!r}, expected {subject!r}")
        return userinfo


def _has_groups_overage(claims: Claims) -> bool:
    """Return True if `claims` refers to another source for `groups` (OpenID Connect Core §5.6.2), as Entra's do."""
    claim_names = claims.get("_claim_names")
    return isinstance(claim_names, dict) and "groups" in claim_names


def _remove_superseded_claims(id_token_claims: Claims, userinfo: Claims) -> Claims:
    """Return `id_token_claims` without the claims that `userinfo` provides.

    A claim that userinfo has provided once must come from userinfo every time; otherwise a group that the user has
    left would persist. `email` is kept, because it is the address that the ID token's `email_verified` applies to.
    """
    has_other_email = "email" in userinfo and userinfo["email"] != id_token_claims.get("email")
    if has_other_email and "email_verified" in id_token_claims:
        id_token_claims = id_token_claims | {"email_verified": False}
    return {name: value for name, value in id_token_claims.items() if name not in userinfo or name == "email"}


class GoogleProvider(OpenIDProvider):
    """Google, which has its own parameter for refresh tokens and two forms of `iss`."""

    default_scopes = "openid", "email", "profile"
    prompt_values = frozendict.fromkeys(ACCOUNT_PROMPTS, "select_account")

    def get_extra_login_params(self, scopes: list[str]) -> dict[str, str]:
        # Google does not support `offline_access`, and issues a refresh token only after it has prompted for consent.
        return {"access_type": "offline", "prompt": "consent"}

    def get_accepted_issuers(self) -> tuple[str, ...]:
        return self._issuer, "accounts.google.com"


class EntraProvider(OpenIDProvider):
    """One tenant of Microsoft Entra ID."""

    email_verified_claim = "xms_edov"
    """The optional claim "email domain owner verified", without which `email` is arbitrary text."""
    prompt_values = frozendict({prompt: prompt for prompt in ACCOUNT_PROMPTS})
    login_name_claims = "preferred_username", "email"

    def get_extra_login_params(self, scopes: list[str]) -> dict[str, str]:
        # `prompt=consent` would block every user of a tenant in which only administrators may consent.
        return {}

    def get_refresh_scope(self) -> str:
        """Include `openid`, without which Entra may omit the ID token, the only source of roles and groups."""
        return " ".join(dict.fromkeys(("openid", *self.scopes)))

    def get_userinfo_url(self, metadata: IssuerMetadata) -> None:
        """Return None: the endpoint belongs to Microsoft Graph, and has no claim that the ID token lacks."""
