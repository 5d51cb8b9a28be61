"""The top-level policy and its TOML loader."""

import os
import pathlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Self
from urllib.parse import unquote
lazy import tomllib

from ..oauth.urls import canonicalize_resource, split_url
from .base import ConfigSection, PolicyError, UnknownKeyError, locate_errors, require_extra
from .bind import BoundType
from .broker import BrokerSettings
from .cache import CacheSettings
from .dispatchers import Dispatcher, validate_dispatchers
from .downstream import Downstream
from .field_types import EnvVarName, Origin, Path, Scope, SecureURL, Size, Text
from .interpolation import interpolate_table
from .issuers import Issuer, expand_issuers, validate_issuers
from .limits import Limit, validate_limits
from .patterns import Patterns
from .roles import Role, validate_roles
from .rules import Rule, Unmatched, get_hidden_scopes, validate_rules
from .store import StoreURL, add_store_password

DEFAULT_MAX_BODY = 4 * 2**20

_RESTART_ONLY_KEYS = ("resource", "store", "store_password_env", "cache.max_size")


class Policy(ConfigSection):
    """The immutable configuration of a guard.

    Args:
        **settings: The keys of a policy file, with lists for arrays and dicts for tables. `resource` is required.

    Raises:
        PolicyError: A key is unknown, missing or invalid, or requires an extra that is not installed.
    """

    resource: SecureURL
    """The server's public URL. It is the token audience, and the base of every URL that the guard generates."""
    issuers: tuple[Issuer, ...] = ()
    broker: BrokerSettings | None = None
    scopes: tuple[Scope, ...] = ()
    implies: Mapping[Scope, tuple[Scope, ...]] = frozendict()
    unmatched: Unmatched | None = None
    """The decision for a target that no rule names. It is required if there are rules."""
    rules: tuple[Rule, ...] = ()
    roles: tuple[Role, ...] = ()
    dispatchers: tuple[Dispatcher, ...] = ()
    """The tools that invoke or list other targets, in addition to those of FastMCP."""
    limits: tuple[Limit, ...] = ()
    validate_arguments: bool = False
    """Whether to validate every tool call against its schema, not only those whose `when` reads `args`."""
    origins: tuple[Origin, ...] = ()
    public_paths: tuple[Path, ...] = ()
    token_paths: tuple[Path, ...] = ()
    endpoint: Path | None = None
    """The MCP endpoint's path as the app receives it, if a reverse proxy changes it from the path of `resource`."""
    metadata_url: SecureURL | None = None
    """The resource metadata URL in challenges, if the standard well-known URL cannot be routed to the guard."""
    max_body: Size = DEFAULT_MAX_BODY
    token_memory: Size = 32_000_000
    store: StoreURL | None = None
    store_password_env: EnvVarName | None = None
    """The environment variable that holds the Redis password."""
    bind: tuple[BoundType, ...] | None = None
    """The identifier types bound to their principal: all by default if the secret is set, and always sessions."""
    audit: bool = False
    """Whether to log one record for each request to the `mcpguard.audit` logger."""
    audit_claims: tuple[Text, ...] = ()
    """The claims to add to each audit record."""
    audit_arguments: Mapping[Text, tuple[Text, ...]] = frozendict()
    """The arguments to add to the audit record of a tool call, by tool name pattern."""
    telemetry: bool = False
    """Whether to emit spans and metrics through the OpenTelemetry API."""
    downstream: Mapping[Text, Downstream] = frozendict()
    """The APIs that tools call as the user, by name."""
    cache: CacheSettings = CacheSettings()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a policy from a TOML file, substituting `${NAME}` and `${NAME:-default}` from the environment.

        Args:
            path: The file, in UTF-8 with an optional byte order mark.

        Returns:
            The validated policy.

        Raises:
            PolicyError: The file is unreadable or the policy is invalid. The message names the file and the key.
        """
        with locate_errors(os.fspath(path)):
            try:
                return cls(**interpolate_table(tomllib.loads(pathlib.Path(path).read_text("utf-8-sig")), cls))
            except OSError as error:
                raise PolicyError(f"cannot be read: {error.strerror}") from None
            except UnicodeDecodeError:
                raise PolicyError("this is not UTF-8 text; save the file as UTF-8") from None
            except tomllib.TOMLDecodeError as error:
                raise PolicyError(f"this is not valid TOML: {error}") from None
            except UnknownKeyError as error:
                if error.key not in cls.get_field_types():
                    raise
                message = f"unknown key {error.key!r}. If it is a top-level key, move it above the first [table]."
                raise PolicyError(message, *error.location) from None

    def validate_fields(self) -> None:
        validate_issuers(self.issuers, has_broker=self.broker is not None)
        if "offline_access" in self.scopes:
            raise PolicyError("offline_access only requests a refresh token; do not require it", "scopes")
        if self.max_body < 1000:
            raise PolicyError(f'{self.max_body} bytes is too small; give a unit, such as "4MB"', "max_body")
        if (self.audit_claims or self.audit_arguments) and not self.audit:
            raise PolicyError("audit_claims and audit_arguments have no effect without audit = true", "audit")
        if self.telemetry:
            with locate_errors("telemetry"):
                require_extra("otel", "opentelemetry")
        self._validate_bypass_paths()
        validate_roles(self.roles, self.unmatched)
        validate_rules(self.rules, self.unmatched, has_roles=bool(self.roles))
        validate_dispatchers(self.dispatchers)
        validate_limits(self.limits)
        for name, downstream in self.downstream.items():
            with locate_errors(f"downstream.{name}"):
                downstream.validate_against_policy(self.issuers, has_broker=self.broker is not None)
        if self.validate_arguments:
            with locate_errors("validate_arguments"):
                require_extra("schemas", "jsonschema_rs")
        if self.broker is not None:
            with locate_errors("broker"):
                self.broker.validate_against_policy(self.resource, self.unassigned_scopes)

    def validate_reload(self, current_policy: Policy) -> None:
        """Raise PolicyError if this policy cannot replace `current_policy` without a restart."""
        for key in _RESTART_ONLY_KEYS:
            old_value, new_value = map(attrgetter(key), (current_policy, self))
            if new_value != old_value:
                raise PolicyError(f"this can change only with a restart (from {old_value!r} to {new_value!r})", key)

    def _validate_bypass_paths(self) -> None:
        for key, paths in ("public_paths", self.public_paths), ("token_paths", self.token_paths):
            matched_endpoints = [endpoint for endpoint in self.endpoint_paths if Patterns(paths).match(endpoint)]
            if matched_endpoints:
                message = f"this covers the MCP endpoint {matched_endpoints[0]!r}, which must not bypass authorization"
                raise PolicyError(message, key)
        public_patterns = Patterns(self.public_paths)
        if shadowed_paths := [path for path in self.token_paths if public_patterns.match(path)]:
            raise PolicyError(f"{shadowed_paths[0]!r} would need no token: public_paths covers it", "token_paths")

    @property
    def store_url(self) -> str | None:
        """The `store` URL with its password. It must never be logged."""
        with locate_errors("store_password_env"):
            return add_store_password(self.store, self.store_password_env)

    @cached_property
    def resource_path(self) -> str:
        """The path of `resource`, percent-decoded as in an ASGI scope, without a trailing slash."""
        return unquote(split_url(self.resource).path).removesuffix("/")

    @cached_property
    def endpoint_paths(self) -> frozenset[str]:
        """The possible paths of the MCP endpoint. A proxy or a mount may strip any prefix of the resource's path."""
        if self.endpoint:
            return frozenset({self.endpoint})
        segments = self.resource_path.split("/")
        suffixes = {"/" + "/".join(segments[start:]) for start in range(1, len(segments))}
        return frozenset(suffixes or {"/"})

    def get_trusted_issuers(self) -> list[Issuer]:
        """Return one entry for each accepted `iss` value. The broker, whose URL is the resource's, comes first."""
        broker_issuers = [Issuer(url=canonicalize_resource(self.resource))] if self.broker else []
        return broker_issuers + expand_issuers(self.issuers)

    def may_be_endpoint(self, path: str) -> bool:
        """Return whether `path` is in `endpoint_paths`, ignoring a trailing slash."""
        stem = path.removesuffix("/")
        return stem in self.endpoint_paths or f"{stem}/" in self.endpoint_paths

    @cached_property
    def advertised_scopes(self) -> tuple[str, ...]:
        """The scopes that clients request at login: the server-wide ones, and those that lists depend on."""
        return tuple(dict.fromkeys((*self.scopes, *get_hidden_scopes(self.rules))))

    @cached_property
    def unassigned_scopes(self) -> frozenset[str]:
        """The scopes that the policy references, but that `broker.scopes` does not assign to any user."""
        referenced_scopes = {*self.scopes, *self.implies, *(scope for rule in self.rules for scope in rule.scopes)}
        return self.expand_scopes(referenced_scopes) - self.expand_scopes(self.broker.scopes if self.broker else ())

    def expand_scopes(self, scopes: Iterable[str]) -> frozenset[str]:
        """Return the transitive closure of `scopes` under `implies`."""
        expanded = set(scopes)
        unvisited = list(expanded)
        while unvisited:
            implied = set(self.implies.get(unvisited.pop(), ())) - expanded
            expanded |= implied
            unvisited += implied
        return frozenset(expanded)
