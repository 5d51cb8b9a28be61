"""The validated options of an `OAuth` instance."""

import copy
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from ..oauth.client_auth import OAuthClient
from ..oauth.urls import split_url
from .authorization_params import is_same_issuer


@dataclass(frozen=True, kw_only=True, slots=True)
class OAuthConfig:
    """The options of one account at one MCP server. See `OAuth` for their meaning."""

    server: str
    account: str
    issuer: str | None
    """The only issuer to accept, or None to accept any."""
    clients: frozendict[str, OAuthClient]
    """The preregistered clients, by issuer."""
    client_metadata_url: str | None
    client_name: str
    grant_type: str
    redirect_uri: str
    """The configured redirect URI, to which a browser login may add a port. Empty if there is none."""
    scopes: tuple[str, ...]
    dpop: bool
    allow_private: bool
    require_pkce_metadata: bool = True
    prompt: str | None = None
    login_hint: str | None = None

    def __post_init__(self) -> None:
        if not self.require_pkce_metadata and not self.issuer:
            raise ValueError("require_pkce_metadata=False requires issuer=, or one client=, to name the issuer")
        if not self.client_metadata_url:
            return
        url = split_url(self.client_metadata_url)
        if url.scheme != "https" or len(url.path) < 2:
            raise ValueError(f"client_metadata_url must use https and have a path, got {self.client_metadata_url!r}")

    def accepts_issuer(self, issuer: str) -> bool:
        return self.issuer is None or is_same_issuer(self.issuer, issuer)

    def get_client(self, issuer: str) -> OAuthClient | None:
        """Return the preregistered client at `issuer`, with its `issuer` in that form, or None."""
        client = next((client for client in self.clients.values() if is_same_issuer(client.issuer, issuer)), None)
        return client if client is None or client.issuer == issuer else copy.replace(client, issuer=issuer)

    def format_login_command(self, issuer: str, scopes: Iterable[str]) -> str:
        """Return the shell command that logs in this account at `issuer` without affecting other accounts."""
        client = self.get_client(issuer)
        options = [
            ("account", self.account),
            ("issuer", client.issuer if client else self.issuer),
            ("client-id", client.id if client else None),
            ("client-metadata-url", self.client_metadata_url),
            *(("scope", scope) for scope in scopes if scope.isprintable()),
        ]
        flags = {
            "--allow-private": self.allow_private,
            "--no-dpop": not self.dpop,
            "--assume-pkce": not self.require_pkce_metadata,
        }
        arguments = [f"--{name}={value}" for name, value in options if value]
        return shlex.join(["mcpguard", "login", self.server, *arguments, *filter(flags.get, flags)])
