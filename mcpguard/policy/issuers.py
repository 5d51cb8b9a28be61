"""The `[[issuers]]` entries: the trusted token issuers, and how their claims are interpreted."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from .base import ConfigSection, PolicyError, format_suggestion, locate_errors
from .field_types import EnvVarName, Scope, Seconds, SecureURL, Text, parse_secure_url, parse_text, read_secret_from_env
from .presets import COMMON_AUDIENCES, PRESETS, TENANT_PLACEHOLDER
from .shared_issuers import validate_shared_issuer

MAX_INTROSPECTION_TTL = 300
JWT_PREFIX = "ey"
"""The start of `{"` in base64, and therefore of every JWT."""

_REQUIRED_ID_TOKEN_CLAIMS = frozenset({"iss", "sub", "aud", "exp", "iat"})


def _parse_url_template(value: Any) -> str:
    template = parse_text(value)
    parse_secure_url(template.replace(TENANT_PLACEHOLDER, "tenantid"))
    return template


def _parse_provider(value: Any) -> str:
    if (name := parse_text(value)) in ("google", "github"):
        raise ValueError(f"{name!r} access tokens have no audience to validate; configure it as the broker's upstream")
    if name not in PRESETS:
        raise ValueError(f"no preset is named {name!r}. {format_suggestion(name, PRESETS)}")
    return name


URLTemplate = Annotated[str, _parse_url_template]


class Introspection(ConfigSection):
    """The settings for introspecting an issuer's opaque tokens (RFC 7662)."""

    client_id: Text
    client_secret_env: EnvVarName
    auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    url: SecureURL | None = None
    """The introspection endpoint. By default it is discovered."""
    token_prefix: str | None = None
    """Only tokens with this prefix are sent to the endpoint."""
    remember: Seconds = 30
    """The TTL of a cached introspection response, and therefore the maximum delay of a revocation."""

    def validate_fields(self) -> None:
        if self.remember > MAX_INTROSPECTION_TTL:
            reason = "a revoked token remains valid for this long"
            raise PolicyError(
                f"must be at most {MAX_INTROSPECTION_TTL} seconds, got {self.remember:g}: {reason}", "remember"
            )
        if "*" in (self.token_prefix or ""):
            raise PolicyError(f"expected a literal prefix with no wildcard, got {self.token_prefix!r}", "token_prefix")

    def read_secret(self) -> str:
        """Return the client secret from the environment. Raise PolicyError if it is not set."""
        with locate_errors("introspection"):
            return read_secret_from_env(self.client_secret_env)


class Issuer(ConfigSection):
    """An `[[issuers]]` entry as written. `expanded` has the effective settings, with the preset and tenants applied."""

    url: URLTemplate
    """The exact value of the `iss` claim."""
    provider: Annotated[str, _parse_provider] | None = None
    audiences: tuple[Text, ...] = ()
    """The audiences accepted in addition to the policy's `resource`."""
    clients: tuple[Text, ...] = ()
    """If not empty, only tokens issued to these clients are accepted."""
    clients_as_audience: bool = False
    """Whether a JWT without `aud` is accepted if its client is in `clients`."""
    tenants: tuple[Text, ...] = ()
    tenant_claim: Text | None = None
    jwks_url: URLTemplate | None = None
    """The URL of the JWKS. By default it is discovered."""
    introspection: Introspection | None = None
    dpop: Literal["accepted", "offered", "required"] = "accepted"

    subject_claims: tuple[Text, ...] = ("sub",)
    """The first of these claims that a token has is its subject."""
    immutable_id_claim: Text | None = None
    """The claim that sessions, tasks and handles are bound to, if the issuer can reassign a `sub` value."""
    scope_claims: tuple[Text, ...] = ("scope", "scp")
    fallback_scope_claims: tuple[Text, ...] = ()
    """The claims that supply scopes if a token has none of `scope_claims`."""
    refuse_scopeless: bool = False
    role_claims: tuple[Text, ...] = ()
    """The claims merged into `claims.roles`. Roles are not scopes: they do not reflect the client's grant."""
    client_claims: tuple[Text, ...] = ("client_id", "azp", "cid", "appid")
    access_token_marks: tuple[Text, ...] = ()
    """Marker claims, as `claim` or `claim=value`. An access token has at least one, and an ID token has none."""

    advertise: URLTemplate | None = None
    """The authorization server that is advertised to clients, if it differs from `url`."""
    scope_prefix: Scope | None = None
    """The prefix that is added to advertised scopes, and removed from the scopes in tokens."""
    extra_scopes: tuple[Scope, ...] = ()
    """Additional scopes that are advertised to clients, but not required in tokens."""

    def validate_fields(self) -> None:
        if "?" in self.url or "/.well-known/" in self.url:
            raise PolicyError(f"expected the value of the `iss` claim, not a document's address: {self.url!r}", "url")
        for key in "audiences", "clients", "tenants":
            for name in getattr(self, key):
                if "*" in name:
                    raise PolicyError(f"expected an exact value with no wildcard, got {name!r}", key)
        for key in "clients", "tenants":
            if self.get_explicit_fields().get(key) == ():
                raise PolicyError("an empty list would admit everyone; add a value or omit the key", key)
        if not self.subject_claims:
            raise PolicyError("expected at least one claim name", "subject_claims")
        if TENANT_PLACEHOLDER in self.url and not self.tenants:
            raise PolicyError(f"the url has {TENANT_PLACEHOLDER}, so list the tenants to accept", "tenants")
        if TENANT_PLACEHOLDER in self.url and self.introspection:
            raise PolicyError(
                "an opaque token does not identify its tenant; list each issuer separately", "introspection"
            )
        if self.expanded[0] is self:
            self._validate_expanded()

    def _validate_expanded(self) -> None:
        for url, audience_pattern in COMMON_AUDIENCES.items():
            for audience in self.audiences:
                if re.fullmatch(url, self.url) and re.fullmatch(audience_pattern, audience):
                    message = f"tokens for other APIs also have {audience!r}; configure an audience for this server"
                    raise PolicyError(message, "audiences")
        if shared := _REQUIRED_ID_TOKEN_CLAIMS.intersection(self.access_token_marks):
            raise PolicyError(f"ID tokens have {min(shared)!r} too, so they would be accepted", "access_token_marks")
        if self.clients_as_audience and not self.clients:
            raise PolicyError(
                "this issuer's tokens may have no audience, so list the clients that are dedicated to this server, "
                "or set clients_as_audience = false to accept only tokens with the resource as audience",
                "clients",
            )
        if self.tenants and not self.tenant_claim:
            raise PolicyError(
                f"a token's tenant cannot be determined: set tenant_claim, or put {TENANT_PLACEHOLDER} in url",
                "tenants",
            )
        if self.tenant_claim and not self.tenants:
            raise PolicyError(f"{self.tenant_claim!r} restricts nothing without a list of `tenants`", "tenant_claim")
        validate_shared_issuer(self.url, self.tenant_claim, restricts_clients=bool(self.clients))
        if TENANT_PLACEHOLDER in f"{self.jwks_url} {self.advertise}":
            raise PolicyError(f"{TENANT_PLACEHOLDER} in jwks_url or advertise requires it in `url` too")

    @cached_property
    def expanded(self) -> tuple[Issuer, ...]:
        """One issuer for each accepted `iss` value, with the preset's settings applied."""
        if TENANT_PLACEHOLDER in self.url:
            # The preset's other settings may depend on the tenant's URL, so each tenant's issuer resolves them.
            shared = {key: value for key, value in self._get_preset_settings().items() if key == "advertise"}
            shared |= self.get_explicit_fields()
            return tuple(_build_tenant_issuer(shared, tenant).expanded[0] for tenant in self.tenants)
        if self.provider:
            settings = self._get_preset_settings() | self.get_explicit_fields() | {"provider": None}
            if not self.tenants:
                settings["tenant_claim"] = self.tenant_claim  # The preset's tenant_claim applies only with `tenants`.
            return (Issuer(**settings),)
        return (self,)

    def _get_preset_settings(self) -> dict[str, Any]:
        if self.provider is None:
            return {}
        preset = PRESETS[self.provider]
        match = next(filter(None, (re.fullmatch(url_pattern, self.url) for url_pattern in preset.urls)), None)
        if match is None:
            raise PolicyError(f"{self.url!r} is not a valid {self.provider} issuer. Write {preset.url_hint}", "url")
        audience = self.audiences[0] if self.audiences else ""
        if preset.audience and not re.fullmatch(preset.audience, audience):
            message = f"{self.provider} does not put the resource's URL in `aud`; list {preset.audience_hint} first"
            raise PolicyError(message, "audiences")
        variables = {"audience": audience, **match.groupdict()}
        settings = {**preset.settings, **preset.urls[match.re.pattern]}
        return {key: _substitute_variables(value, variables) for key, value in settings.items()}

    def get_scopes_to_request(self, scopes: Iterable[str]) -> list[str]:
        """Return the scope values that a client must request from this issuer to obtain the policy's `scopes`."""
        return [*((self.scope_prefix or "") + scope for scope in scopes), *self.extra_scopes]


def expand_issuers(issuers: Iterable[Issuer]) -> list[Issuer]:
    """Return one issuer for each `iss` value that `issuers` accept."""
    return [expanded for issuer in issuers for expanded in issuer.expanded]


def validate_issuers(issuers: Sequence[Issuer], *, has_broker: bool = False) -> None:
    """Raise PolicyError unless every token can be routed to at most one of `issuers`."""
    for url, count in Counter(issuer.url for issuer in expand_issuers(issuers)).items():
        if count > 1:
            raise PolicyError(f"the issuer {url!r} is listed twice", "issuers")
    prefixes = [issuer.introspection.token_prefix for issuer in issuers if issuer.introspection]
    if len(issuers) > 1 and None in prefixes:
        raise PolicyError(
            "an opaque token could be sent to the wrong issuer. Set introspection's token_prefix; "
            'it may be "" if no other issuer ever issues opaque tokens',
            "issuers",
        )
    sorted_prefixes = sorted(prefix or "" for prefix in prefixes)
    matches_jwts = any(prefix and JWT_PREFIX.startswith(prefix[: len(JWT_PREFIX)]) for prefix in sorted_prefixes)
    if matches_jwts and (len(issuers) > 1 or has_broker):
        raise PolicyError(
            f"every JWT begins with {JWT_PREFIX!r}, so token_prefix would match other issuers' tokens", "issuers"
        )
    for shorter, longer in itertools.pairwise(sorted_prefixes):
        if longer.startswith(shorter):
            message = f"token_prefix {longer!r} begins with {shorter!r}, so a token could be either issuer's"
            raise PolicyError(message, "issuers")


def _build_tenant_issuer(settings: Mapping[str, Any], tenant: str) -> Issuer:
    if not re.fullmatch(r"\w[\w.-]*", tenant):
        raise PolicyError(f"{tenant!r} is not valid in a URL", "tenants")
    urls = {
        key: settings[key].replace(TENANT_PLACEHOLDER, tenant)
        for key in ("url", "jwks_url", "advertise")
        if settings.get(key)
    }
    other_settings = {key: value for key, value in settings.items() if key != "tenants"}
    if settings.get("tenant_claim"):
        other_settings["tenants"] = [tenant]  # The claim must match the tenant in the URL.
    return Issuer(**other_settings | urls)


def _substitute_variables(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_substitute_variables(item, variables) for item in value]
    return value.format_map(variables) if isinstance(value, str) else value
