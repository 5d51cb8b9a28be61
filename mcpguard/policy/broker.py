"""The `[broker]` section: the guard as an authorization server, backed by one app registration at a provider."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from ..oauth.urls import is_loopback
from .base import ConfigSection, PolicyError
from .conditions import Condition
from .field_types import EnvVarName, Scope, Seconds, Text, parse_secure_url, parse_text

DEVELOPMENT = "development"
GOOGLE = "https://accounts.google.com"
GITHUB = "https://github.com/login/oauth"
ENTRA_CLOUDS = (
    "https://login.microsoftonline.com/",
    "https://login.microsoftonline.us/",
    "https://login.partner.microsoftonline.cn/",
    "https://login.chinacloudapi.cn/",
)

_UPSTREAM_ALIASES = {"google": GOOGLE, "github": GITHUB, "https://github.com": GITHUB, DEVELOPMENT: DEVELOPMENT}
_ENTRA_TENANT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}/v2\.0")
_APP_URI = re.compile(r"([a-z][a-z0-9+.-]*):/[A-Za-z0-9\-._~:/?@!$&'()*+,;=%]+")
_BROWSER_SCHEMES = frozenset({"http", "https", "ws", "wss", "ftp", "file", "data", "blob", "about", "javascript"})
# These claims describe the token itself, so the provider's values do not apply to the broker's tokens.
_RESERVED_CLAIMS = frozenset(
    {"iss", "sub", "aud", "exp", "nbf", "iat", "jti", "sid", "cnf", "typ", "token_use", "nonce"}
    | {"scope", "scp", "client_id", "azp", "cid", "appid", "client_name", "stored_claims"}
)


def _parse_upstream(value: Any) -> str:
    if isinstance(value, str) and value in _UPSTREAM_ALIASES:
        return _UPSTREAM_ALIASES[value]
    url = parse_secure_url(value)
    if "?" in url or "/.well-known/" in url:
        raise ValueError(f"expected the provider's issuer URL, not a document's address: {url!r}")
    for cloud in ENTRA_CLOUDS:
        if url.startswith(cloud) and not _ENTRA_TENANT.fullmatch(url.removeprefix(cloud)):
            raise ValueError(f"name one tenant by its id, in lower case: {cloud}<tenant id>/v2.0; got {url!r}")
    return url


def _parse_app_uri(value: Any) -> str:
    uri_match = _APP_URI.fullmatch(uri := parse_text(value))
    if uri_match is None or uri_match[1] in _BROWSER_SCHEMES:
        raise ValueError(
            f"{uri!r} is not a complete URI with a private-use scheme, such as 'com.example.app:/callback'"
        )
    return uri


def _parse_user_condition(value: Any) -> Condition | bool:
    if isinstance(value, bool) or value in ("true", "false"):
        return value in (True, "true")
    return Condition.create_parser("claims")(value)


UserCondition = Annotated[Condition | bool, _parse_user_condition]
"""A condition on the provider's claims, or a constant: true matches every user, and false matches none."""


class RegisteredClient(ConfigSection):
    """A `[[broker.clients]]` entry: a preregistered OAuth client."""

    id: Text
    redirect_uris: tuple[Text, ...] = ()
    name: Text | None = None
    secret_env: EnvVarName | None = None
    grant_types: tuple[Literal["authorization_code", "client_credentials"], ...] = ("authorization_code",)
    """`authorization_code` includes refresh tokens."""
    scopes: tuple[Scope, ...] = ()
    """The scopes of the client's `client_credentials` tokens, in addition to the server-wide ones."""

    @property
    def is_machine(self) -> bool:
        return "client_credentials" in self.grant_types

    @property
    def subject(self) -> str:
        """The `sub` of the client's `client_credentials` tokens."""
        return f"client:{self.id}"

    def validate_fields(self) -> None:
        if not self.grant_types:
            raise PolicyError('list "authorization_code", "client_credentials" or both', "grant_types")
        if "authorization_code" in self.grant_types and not self.redirect_uris:
            hint = 'or set grant_types = ["client_credentials"] for a client without a user'
            raise PolicyError(f"list at least one redirect URI, {hint}", "redirect_uris")
        if "authorization_code" not in self.grant_types and self.redirect_uris:
            raise PolicyError('requires "authorization_code" in grant_types', "redirect_uris")
        if self.is_machine and self.secret_env is None:
            raise PolicyError("the key 'secret_env' is required for the client_credentials grant")
        if self.scopes and not self.is_machine:
            hint = "A user's scopes are assigned in [broker.scopes]"
            raise PolicyError(f'requires "client_credentials" in grant_types. {hint}', "scopes")


class BrokerSettings(ConfigSection):
    """The `[broker]` section."""

    upstream: Annotated[str, _parse_upstream]
    """The provider's issuer URL, or `development` for a local login page that accepts any identity."""
    client_id: Text | None = None
    client_secret_env: EnvVarName | None = None
    auth_method: Literal["client_secret_basic", "client_secret_post"] | None = None
    """How the broker authenticates at the provider's token endpoint. By default, the provider's metadata decides."""
    trust_email: bool = False
    """Whether to accept `email` from a provider that sends no `email_verified`. An explicit false still applies."""
    upstream_scopes: tuple[Scope, ...] | None = None
    allow: UserCondition | None = None
    scopes: Mapping[Scope, UserCondition] = frozendict()
    claims: tuple[Text, ...] = ("email", "name")
    """The provider's claims that are copied into the broker's access tokens."""
    clients: tuple[RegisteredClient, ...] = ()
    unlisted_clients: bool = True
    """Whether clients outside `clients` are accepted, through a metadata document or dynamic registration."""
    app_redirect_uris: tuple[Annotated[str, _parse_app_uri], ...] = ()
    """The allowed redirect URIs with a private-use scheme (RFC 8252 §7.1). MCP itself allows none."""
    token_lifetime: Seconds = 600
    refresh_grace: Seconds | None = None
    """How long the previous refresh token is accepted while its successor is unused. Defaults to `token_lifetime`."""
    session_lifetime: Seconds = 30 * 86400

    @property
    def is_development(self) -> bool:
        return self.upstream == DEVELOPMENT

    def validate_fields(self) -> None:
        if not self.is_development:
            for key in "client_id", "client_secret_env":
                if getattr(self, key) is None:
                    raise PolicyError(f"the key {key!r} is required: register an app with the provider")
            if self.allow is None:
                example = f"allow = '{self._get_example_condition()}'"
                raise PolicyError(f"the key 'allow' is required to restrict who can log in. For example: {example}")
        if reserved := _RESERVED_CLAIMS.intersection(self.claims):
            raise PolicyError(f"{min(reserved)!r} is a reserved claim and cannot be copied from the provider", "claims")
        self._validate_clients()
        if not 1 <= self.token_lifetime <= 3600:
            reason = "the provider is consulted only when a token is refreshed"
            raise PolicyError(f'must be from "1s" to "1h", got {self.token_lifetime:g}s: {reason}', "token_lifetime")
        if self.session_lifetime < self.token_lifetime:
            message = f"must be at least token_lifetime ({self.token_lifetime:g}s), got {self.session_lifetime:g}s"
            raise PolicyError(message, "session_lifetime")

    def validate_against_policy(self, resource: str, unassigned_scopes: Collection[str]) -> None:
        """Raise PolicyError if the broker cannot serve `resource`, or grants `unassigned_scopes` to no user."""
        if "?" in resource:
            raise PolicyError(f"`resource` must have no query, because it is the broker's base URL; got {resource!r}")
        unassigned_scopes = set(unassigned_scopes).difference(*(client.scopes for client in self.clients))
        if self.is_development:
            if not is_loopback(resource):
                message = f"the development issuer accepts any user, so `resource` must be loopback; got {resource!r}"
                raise PolicyError(message, "upstream")
        elif unassigned_scopes:
            lines = ", ".join(f'"{scope}" = ...' for scope in sorted(unassigned_scopes))
            raise PolicyError(f"assign each scope with a condition on claims, or true: {lines}", "scopes")

    def _validate_clients(self) -> None:
        for client_id, count in Counter(client.id for client in self.clients).items():
            if count > 1:
                raise PolicyError(f"the client {client_id!r} is listed twice", "clients")
        if not self.clients and not self.unlisted_clients:
            raise PolicyError("false requires at least one [[broker.clients]] entry", "unlisted_clients")
        for number, client in enumerate(self.clients, 1):
            for uri in sorted(set(client.redirect_uris).difference(self.app_redirect_uris)):
                try:
                    parse_secure_url(uri)
                except ValueError as error:
                    hint = "A URI with a private-use scheme must be in app_redirect_uris too"
                    raise PolicyError(f"{error}. {hint}", f"clients #{number}") from None

    def _get_example_condition(self) -> str:
        """Return an `allow` that is safe to copy: an email address is insufficient at Entra, Google and GitHub."""
        if self.upstream.startswith(ENTRA_CLOUDS):
            return '"Mcp.User" in claims.roles'
        examples = {GOOGLE: 'claims.hd == "example.com"', GITHUB: '"<organization id>" in claims.org_ids'}
        return examples.get(self.upstream, 'claims.email.endsWith("@example.com")')
