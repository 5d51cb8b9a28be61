"""The `[downstream.NAME]` tables: how to obtain a token for another API on behalf of the current user."""

from collections.abc import Sequence
from typing import Literal

from .base import ConfigSection, PolicyError, format_suggestion
from .field_types import EnvVarName, Scope, SecureURL, Text
from .issuers import Issuer

_KEYS_FOR_EVERY_GRANT = frozenset({"grant", "tools"})


class Downstream(ConfigSection):
    """The settings for one downstream API."""

    grant: Literal["token-exchange", "on-behalf-of", "provider"]
    resource: Text | None = None
    """The API's URI (RFC 8707)."""
    audience: Text | None = None
    """The API's logical name (RFC 8693 §2.1)."""
    scopes: tuple[Scope, ...] = ()
    tools: tuple[Text, ...] | None = None
    """The patterns of the tools that may obtain a token. By default, any request may."""
    issuer: Text | None = None
    """The `url` of the `[[issuers]]` entry whose tokens are exchanged. It is required if there are several."""
    token_url: SecureURL | None = None
    """The token endpoint. By default it is discovered."""
    client_id: Text | None = None
    client_secret_env: EnvVarName | None = None
    auth_method: Literal["client_secret_basic", "client_secret_post"] | None = None
    """By default it is selected from the issuer's metadata."""

    def validate_fields(self) -> None:
        if self.tools == ():
            raise PolicyError("an empty list would deny every tool; add a pattern or omit the key", "tools")
        if self.grant == "provider":
            if unused_keys := self.get_explicit_fields().keys() - _KEYS_FOR_EVERY_GRANT:
                raise PolicyError("the broker's own settings determine the provider's token", min(unused_keys))
            return
        for key in "client_id", "client_secret_env":
            if getattr(self, key) is None:
                raise PolicyError(f"the key {key!r} is required for the grant {self.grant!r}")
        if self.grant == "on-behalf-of":
            if self.resource or self.audience or not self.scopes:
                raise PolicyError("on-behalf-of names the API in `scopes`, not in `resource` or `audience`", "scopes")
        elif not self.resource and not self.audience:
            raise PolicyError("token-exchange requires `resource` or `audience`, to restrict the token to one API")
        if self.resource and (":" not in self.resource or "#" in self.resource):
            raise PolicyError(f"expected an absolute URI without a fragment, got {self.resource!r}", "resource")

    def validate_against_policy(self, issuers: Sequence[Issuer], *, has_broker: bool) -> None:
        """Raise PolicyError unless the policy has the issuer or the broker that this grant needs."""
        if self.grant != "provider":
            self.select_issuer(issuers)
        elif not has_broker:
            raise PolicyError("'provider' returns the token of the broker's provider, so it needs [broker]", "grant")

    def select_issuer(self, issuers: Sequence[Issuer]) -> Issuer:
        """Return the only one of `issuers` that may receive the client secret. Raise PolicyError if it is unclear."""
        by_url = {issuer.url: issuer for issuer in issuers}
        if not by_url:
            raise PolicyError(f"{self.grant!r} needs an [[issuers]] entry; with the broker, use 'provider'", "grant")
        if self.issuer is None and len(by_url) == 1:
            return issuers[0]
        if self.issuer not in by_url:
            suggestion = format_suggestion(self.issuer or "", by_url)
            raise PolicyError(f"name the issuer at which client_id is registered. {suggestion}", "issuer")
        return by_url[self.issuer]
