"""Construction of one policy's authorization server from its components."""

import time
from dataclasses import dataclass, field
from typing import Any

from ..crypto import SECRET_ENV_VAR, SECRET_GENERATION_HINT, Secret
from ..oauth.errors import IssuerUnavailable, OAuthError
from ..oauth.http import HTTPClientFactory, create_http_client
from ..oauth.principal import Principal
from ..oauth.ssrf import create_public_http_client
from ..oauth.urls import canonicalize_resource
from ..policy import Policy, PolicyError
from ..policy.base import locate_errors
from ..policy.broker import BrokerSettings
from ..stores import MemoryStore, Store, StoreError
from ..stores.write_retries import WriteRetrier
from ..tokens.jwks import Lease
from ..wire.errors import Reason, ServiceUnavailable, TokenRevoked
from .access_policy import AccessPolicy
from .access_tokens import STORED_CLAIMS, AccessTokenSigner, get_grant_id
from .authorization_endpoint import AuthorizationEndpoint
from .client_metadata import ClientMetadataCache
from .clients import AUTH_METHODS, GRANT_TYPES, ClientRegistry
from .cookies import BrokerCookies
from .grants import LEASE_DURATION, GrantStore
from .keys import BrokerKeys
from .providers import create_provider
from .refresh import GrantEnded, GrantRefresher
from .step_up import StepUpTracker
from .token_endpoint import TokenService
from .unsaved_refresh import RefreshJournal

WELL_KNOWN_PREFIX = "/.well-known/oauth-authorization-server"


@dataclass(frozen=True)
class ProviderToken:
    """A user's access token at the provider. `expires_at` is a Unix time, or None if the provider stated none."""

    access_token: str = field(repr=False)
    expires_at: float | None


_REVOCATION_MESSAGE = "The token was revoked, or its session has ended."


class BrokerServer:
    """The authorization server for one policy. `Broker` serves its endpoints over HTTP.

    Args:
        policy: A policy with a `[broker]` section.
        secret: The source of all keys. Only the development issuer accepts None.
        store: Holds the grants.
        http_client_factory: Creates the clients for requests to the identity provider.
        write_retrier: Retries the writes that fail during an outage of `store`. Its owner drains it at shutdown.
        local_store: Keeps the provider's new refresh tokens across a restart during an outage of `store`.

    Raises:
        PolicyError: `policy` has no `[broker]` section, or a required secret is not set.
    """

    def __init__(
        self,
        policy: Policy,
        secret: Secret | None,
        store: Store,
        http_client_factory: HTTPClientFactory = create_http_client,
        write_retrier: WriteRetrier | None = None,
        local_store: Store | None = None,
    ) -> None:
        if policy.broker is None:
            raise PolicyError("the policy has no [broker] table")
        self.settings = settings = policy.broker
        # Each resource is its own issuer, so that several brokers on one host share nothing.
        self.issuer = canonicalize_resource(policy.resource)
        self.base_url = f"{self.issuer}/oauth"
        self.base_paths = [path.removesuffix("/") for path in policy.endpoint_paths]
        self.well_known_path = WELL_KNOWN_PREFIX + policy.resource_path
        self.metadata = _build_metadata(policy, settings, self.issuer, self.base_url)
        with locate_errors("broker"):
            if secret is None and not settings.is_development:
                raise PolicyError(f"its keys derive from {SECRET_ENV_VAR}, which is not set. {SECRET_GENERATION_HINT}")
            provider = create_provider(settings, self.base_url, http_client_factory)
            self.clients = ClientRegistry(settings)

        keys = BrokerKeys(secret or Secret.get_ephemeral_secret(), self.issuer, settings.upstream)
        self._access_policy = access_policy = AccessPolicy(policy, settings)
        write_retrier = write_retrier or WriteRetrier()
        self._grants = GrantStore(store, keys, write_retrier)
        refresh_grace = settings.token_lifetime if settings.refresh_grace is None else settings.refresh_grace
        journal = RefreshJournal(local_store or MemoryStore(), keys)
        self._refresher = GrantRefresher(self._grants, provider, access_policy, refresh_grace, write_retrier, journal)
        self.step_ups = StepUpTracker(self.issuer, store, self._grants, access_policy)
        self.signer = AccessTokenSigner(keys, self.issuer, settings.token_lifetime)
        self.token_service = TokenService(
            resource=policy.resource,
            clients=self.clients,
            access_policy=access_policy,
            refresher=self._refresher,
            step_ups=self.step_ups,
            grants=self._grants,
            signer=self.signer,
            keys=keys,
        )
        self.authorization_endpoint = AuthorizationEndpoint(
            issuer=self.issuer,
            resource=policy.resource,
            consent_url=f"{self.base_url}/consent",
            session_lifetime=settings.session_lifetime,
            default_scopes=policy.advertised_scopes,
            grants=self._grants,
            step_ups=self.step_ups,
            clients=self.clients,
            client_metadata=ClientMetadataCache(create_public_http_client),
            access_policy=access_policy,
            provider=provider,
            cookies=BrokerCookies(keys, self.issuer),
            token_service=self.token_service,
        )

    @property
    def local_keys(self) -> dict[str, list[dict[str, Any]]]:
        """The public JWKs by issuer, with which `TokenVerifier` verifies the broker's tokens without a request."""
        return {self.issuer: self.signer.public_keys}

    async def get_token_lease(self, principal: Principal) -> Lease:
        """Return the lease of the grant that the token of `principal` belongs to.

        Raises:
            InvalidToken: The grant was revoked or has expired, or the policy no longer lists the machine client with
                the token's scopes.
        """
        grant_id = get_grant_id(principal.claims)
        lease = await self._grants.get_lease(grant_id) if grant_id else self._get_machine_lease(principal)
        if lease is None:
            raise TokenRevoked(_REVOCATION_MESSAGE, self.issuer, principal.subject, principal.client)
        return lease

    async def load_stored_claims(self, claims: dict[str, Any]) -> dict[str, Any]:
        """Return the `claims` of one of this broker's tokens, with the claims that did not fit in the token.

        Raises:
            InvalidToken: The grant was revoked or has expired.
            ServiceUnavailable: The store failed.
        """
        if STORED_CLAIMS not in claims:
            return claims
        try:
            stored = await self._grants.get_grant(claims["sid"])
        except StoreError as error:
            message = "The token's claims cannot be read from the store."
            raise ServiceUnavailable(Reason.STORE_UNAVAILABLE, message, log_fields={"cause": str(error)}) from None
        if stored is None:
            raise TokenRevoked(_REVOCATION_MESSAGE, self.issuer, claims["sub"], claims.get("client_id"))
        user_claims = stored.grant.user.claims
        return claims | {name: user_claims[name] for name in claims[STORED_CLAIMS] if name in user_claims}

    async def revoke_subject_grants(self, subject: str) -> int:
        """End all grants and unredeemed codes of a user.

        Args:
            subject: The `sub` of the user's tokens.

        Returns:
            The number of grants that were active.

        Raises:
            StoreError: The store failed. Some of the grants may remain.
        """
        return await self._grants.revoke_subject_grants(subject)

    async def get_provider_token(self, principal: Principal) -> ProviderToken:
        """Return the user's access token at the provider, after a refresh if it is about to expire.

        Concurrent calls and the client's own refreshes share one request to the provider, across replicas too.

        Args:
            principal: The principal of a verified token.

        Raises:
            OAuthError: Its `reason` is `no_provider_token` if `principal` did not log in at this broker's provider,
                `login_required` if the session has ended, or `issuer_unavailable` if the provider or the store failed.
        """
        grant_id = get_grant_id(principal.claims) if principal.issuer == self.issuer else None
        if grant_id is None or self.settings.is_development:
            raise OAuthError("no_provider_token", "The token does not come from a login at the broker's provider.")
        try:
            session = await self._refresher.get_provider_session(grant_id)
        except GrantEnded as error:
            raise OAuthError("login_required", str(error)) from None
        except (OAuthError, ServiceUnavailable, StoreError, TimeoutError) as error:
            raise IssuerUnavailable(str(error) or "the request timed out") from None
        if session.expires_at is not None and session.expires_at <= time.time():
            raise OAuthError(
                "login_required", "The provider's token has expired and cannot be refreshed. Log in again."
            )
        return ProviderToken(session.access_token, session.expires_at)

    def _get_machine_lease(self, principal: Principal) -> Lease | None:
        client = self.clients.find_client(principal.client or "")
        if client is None or client.settings is None or not client.settings.is_machine:
            return None
        if self._access_policy.get_machine_scopes(client.settings.scopes, " ".join(principal.scopes)) is None:
            return None
        return Lease(time.time() + LEASE_DURATION)


def _build_metadata(policy: Policy, settings: BrokerSettings, issuer: str, base_url: str) -> dict[str, Any]:
    """Return the authorization server metadata document (RFC 8414)."""
    has_machine_clients = any(client.is_machine for client in settings.clients)
    metadata = {
        "issuer": issuer,
        "authorization_endpoint": f"{base_url}/authorize",
        "token_endpoint": f"{base_url}/token",
        "revocation_endpoint": f"{base_url}/revoke",
        "jwks_uri": f"{base_url}/jwks",
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": [*GRANT_TYPES, "client_credentials"] if has_machine_clients else GRANT_TYPES,
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": AUTH_METHODS,
        "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
        "authorization_response_iss_parameter_supported": True,
        "client_id_metadata_document_supported": settings.unlisted_clients,
        "protected_resources": [policy.resource],
        # Every login gets a refresh token, but some clients use one only if `offline_access` is listed.
        "scopes_supported": list(dict.fromkeys((*policy.advertised_scopes, "offline_access"))),
    }
    if settings.unlisted_clients:
        metadata["registration_endpoint"] = f"{base_url}/register"
    return metadata
