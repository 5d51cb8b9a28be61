"""The composition root's long-lived state: the secret, stores, caches and HTTP client factory."""

import contextlib
from functools import cached_property
from pathlib import Path

import platformdirs

from .asgi.open_streams import StreamRegistry
from .cache import ResultCache
from .crypto import SECRET_ENV_VAR, Secret
from .oauth.http import HTTPClientFactory, create_http_client
from .policy import Policy
from .policy.base import locate_errors
from .policy.broker import BrokerSettings
from .policy.store import MEMORY_STORE, SQLITE_PREFIX
from .ratelimit import RateLimiter
from .stores import Store, open_store
from .stores.local import LocalStore, StateDirectory
from .stores.marker import StoreMarker
from .stores.write_retries import WriteRetrier
from .tokens.jwks import KeySetCache
from .tokens.revocation import RevocationList


class GuardResources:
    """Everything that the middleware of one stack shares, and that a policy reload keeps.

    Nothing connects until its first use, and everything reconnects if it is used after `aclose`.

    Args:
        policy: Only its restart-only keys and its initial `cache` settings are read.
        http_client_factory: Creates the clients for all requests to issuers.

    Raises:
        PolicyError: `MCPGUARD_SECRET` is too short, or the store's password is not set.
    """

    def __init__(self, policy: Policy, http_client_factory: HTTPClientFactory = create_http_client) -> None:
        with locate_errors(SECRET_ENV_VAR):
            self.secret = Secret.from_environment()
        self.http_client_factory = http_client_factory
        self.key_sets = KeySetCache(http_client_factory)
        self._state_directory = StateDirectory(policy.resource)
        self.store = self._open_store(policy, self.secret)
        self.result_cache = ResultCache(policy.cache, self.store.create_cache_backend(policy.cache.max_size))
        self.rate_limiter = RateLimiter(
            policy.store_url, self._state_directory, namespace=policy.resource, secret=self.secret
        )
        self.open_streams = StreamRegistry()
        self.write_retrier = WriteRetrier()
        # Revocations are not sealed, so that a changed or missing secret cannot hide them.
        is_store_sealed = self.secret is not None and policy.store != MEMORY_STORE
        self._unsealed_store = self._open_store(policy, None) if is_store_sealed else None
        self.revocations = RevocationList(self._unsealed_store or self.store, self._close_revoked_streams)
        self._policy = policy
        self._default_broker_store: Store | None = None
        self._journal_store: Store | None = None
        self._store_marker = self._create_store_marker(policy)
        self._broker_marker = self._store_marker
        if policy.store is None and policy.broker and not policy.broker.is_development:
            self._broker_marker = StoreMarker(get_default_broker_database(), policy.resource)
        self._markers = [marker for marker in dict.fromkeys((self._store_marker, self._broker_marker)) if marker]

    @cached_property
    def sealing_secret(self) -> Secret:
        """`MCPGUARD_SECRET`, or else the secret in the state directory, or else one that ends with the process."""
        if self.secret is not None:
            return self.secret
        stored_secret = None if self._policy.store == MEMORY_STORE else self._state_directory.load_secret()
        return stored_secret or Secret.get_ephemeral_secret()

    def is_usable_with(self, policy: Policy) -> bool:
        """Return True if `policy` names the same resource and store as the policy that created these resources."""
        return (policy.resource, policy.store_url) == (self._policy.resource, self._policy.store_url)

    def get_broker_storage(self, settings: BrokerSettings) -> tuple[Store, Secret | None]:
        """Return the store and the secret of a broker. Only the development issuer may use a generated secret."""
        if settings.is_development:
            return self.store, self.sealing_secret
        return self.get_broker_store(), self.secret

    def get_broker_store(self) -> Store:
        """Return the policy's store, or else a SQLite database, so that grants survive a restart."""
        if self._policy.store is not None:
            return self.store
        if self._default_broker_store is None:
            url = f"sqlite:///{get_default_broker_database()}"
            self._default_broker_store = open_store(url, namespace=self._policy.resource, secret=self.secret)
        return self._default_broker_store

    def get_journal_store(self) -> Store | None:
        """Return the store on this machine in which the broker keeps what it cannot write to its own."""
        if self._journal_store is None and self._policy.store != MEMORY_STORE:
            self._journal_store = LocalStore(self._state_directory, None)
        return self._journal_store

    async def handle_startup(self) -> None:
        """Mark the stores, and keep the revocation list current until `aclose`."""
        await self.mark_stores()
        self.revocations.start_polling()

    async def mark_stores(self) -> None:
        """Record in the state directory and in each SQLite file that a guard for this resource uses it."""
        for marker in self._markers:
            await marker.ensure_record()

    async def require_marked_stores(self, *, grants_only: bool = False) -> None:
        """Raise `UnusedStore` unless a guard has marked each store, or with `grants_only` the broker's store."""
        for marker in self._markers:
            if not grants_only or marker is self._broker_marker:
                await marker.require_record()

    async def aclose(self) -> None:
        """Complete the pending writes, close all connections and stop all background tasks."""
        await self.write_retrier.drain_writes()
        await self.revocations.aclose()
        async with contextlib.AsyncExitStack() as stack:
            stores = self.store, self._unsealed_store, self._default_broker_store, self._journal_store
            for resource in *stores, *self._markers, self.rate_limiter:
                if resource is not None:
                    stack.push_async_callback(resource.aclose)

    def _open_store(self, policy: Policy, secret: Secret | None) -> Store:
        if policy.store_url is None:
            return LocalStore(self._state_directory, secret)
        return open_store(policy.store_url, namespace=policy.resource, secret=secret)

    def _create_store_marker(self, policy: Policy) -> StoreMarker | None:
        if isinstance(store := self._unsealed_store or self.store, LocalStore):
            return StoreMarker(store, policy.resource)
        if policy.store_url and policy.store_url.startswith(SQLITE_PREFIX):
            path = Path(policy.store_url.removeprefix(SQLITE_PREFIX)).expanduser().absolute()
            return StoreMarker(path, policy.resource)
        return None

    def _close_revoked_streams(self) -> None:
        self.open_streams.close_streams(self.revocations.find_error)


def get_default_broker_database() -> Path:
    """Return the path of the broker's database for a policy without `store`."""
    return platformdirs.user_state_path("mcpguard") / "broker.sqlite3"
