"""`Guard`: the ASGI middleware that enforces a whole policy."""

import asyncio
import contextlib
import inspect
import os
from collections.abc import Iterator, Sequence
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

# Starlette's routing is slow to import.
lazy from starlette.applications import Starlette

from .asgi.lifespan import forward_lifespan
from .middleware.authenticate import StreamAuthorizer
from .middleware.base import Middleware, Stage
from .middleware.cache import InvalidationListener
from .middleware.metadata import WELL_KNOWN_PATH
from .middleware.trailing_slash import FollowSlashRedirect
from .policy import Policy, PolicyError
from .policy.base import validate_keys
from .resources import GuardResources
from .stack import PolicyServices, build_middleware_stack, create_services, revoke_subject
from .tokens import Verifier
lazy from .asgi.mounting import mount_guard

type PolicySource = Policy | str | os.PathLike[str]


class Guard(Middleware):
    """ASGI middleware that authenticates, authorizes and caches the requests to an MCP server.

    Args:
        app: The MCP server's ASGI app, or a `Proxy`.
        policy: A `Policy`, or the path of a policy file. Omit it to pass policy keys as `settings`.
        issuer: Shorthand for `issuers=[{"url": issuer}]`.
        audiences: Audiences to accept from `issuer`, in addition to the policy's `resource`.
        verifiers: Verifiers for other credentials, such as API keys.
        **settings: Policy keys, such as `resource` and `scopes`.

    Raises:
        PolicyError: The policy is invalid, or an environment variable that it needs is not set.
        TypeError: `app` is a server object instead of its ASGI app.
    """

    stage = Stage.GUARD

    def __init__(
        self,
        app: ASGIApp,
        policy: PolicySource | None = None,
        *,
        issuer: str | None = None,
        audiences: Sequence[str] = (),
        verifiers: Sequence[Verifier] = (),
        **settings: Any,
    ) -> None:
        _validate_app(app)
        super().__init__(app)
        validate_keys(settings, [*Policy.get_field_types(), "issuer", "audiences", "verifiers"])
        if issuer is not None or audiences:
            settings["issuers"] = [{"url": issuer, "audiences": audiences}, *settings.get("issuers", ())]
        if policy is not None and settings:
            raise PolicyError(f"pass either `policy` or policy keys, not both; got {', '.join(settings)}")
        policy = Policy(**settings) if policy is None else _load_policy(policy)
        services = create_services(policy, GuardResources(policy), verifiers)
        self._activate_services(services, self._create_listener(services))

    @property
    def policy(self) -> Policy:
        """The policy that applies to new requests."""
        return self.services.policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.services.resources.handle_startup()
            close_resources = self.services.resources.aclose
            await forward_lifespan(self._listener.run_app_lifespan, scope, receive, send, on_shutdown=close_resources)
        else:
            await self._stack(scope, receive, send)

    async def reload(self, policy: PolicySource) -> None:
        """Apply `policy` to new requests and open streams. Stores, rate limit counts and signing keys are kept.

        Args:
            policy: A `Policy`, or the path of a policy file.

        Raises:
            PolicyError: The policy is invalid, or changes a key that requires a restart. The old policy stays active.
        """
        policy = await asyncio.to_thread(_load_policy, policy)  # Conditions import the CEL library, which is slow.
        old_policy, resources = self.policy, self.services.resources
        policy.validate_reload(old_policy)
        services = create_services(policy, resources, self.services.verifiers)
        resources.result_cache.settings = policy.cache
        self._activate_services(services, self._listener)
        if policy.cache != old_policy.cache:
            await self.invalidate()
        await resources.open_streams.reauthorize_streams(StreamAuthorizer(self.policy, self.services.token_verifier))

    async def invalidate(self, method: str | None = None, *, uri: str | None = None) -> None:
        """Invalidate cached results for all principals. Without arguments, invalidate everything.

        Args:
            method: Invalidate only the results of this method, such as `"tools/list"`.
            uri: Invalidate only the `resources/read` results for this URI.

        Raises:
            ValueError: `method` is not cacheable, or `uri` is given with a method other than `resources/read`.
        """
        await self.services.resources.result_cache.invalidate(method, uri=uri)

    async def revoke_subject(self, subject: str, issuer: str | None = None) -> None:
        """Reject every token issued to `subject` so far, and end its broker grants, streams and downstream tokens.

        It returns after one second, when every process that shares the store rejects those tokens.

        Args:
            subject: The value of `Principal.subject`.
            issuer: Revoke only this issuer's tokens. By default, every issuer's are revoked.

        Raises:
            ValueError: `subject` is empty.
            mcpguard.stores.StoreError: The store is unavailable, so the call must be repeated.
        """
        await revoke_subject(self.services.resources, self.services.broker, subject, issuer)

    def mount(self, api: Starlette, path: str) -> None:
        """Mount this server in a Starlette or FastAPI app, with its well-known routes and its lifespan.

        Args:
            api: The host application.
            path: The mount point, such as `"/orders"`.
        """
        well_known_paths = [WELL_KNOWN_PATH + self.policy.resource_path]
        if self.services.broker is not None:
            well_known_paths.append(self.services.broker.well_known_path)
        is_endpoint = self.policy.resource_path.endswith(path.rstrip("/"))
        mount_guard(self, api, path, well_known_paths, is_endpoint=is_endpoint)

    @contextlib.contextmanager
    def override_services(self, services: PolicyServices) -> Iterator[None]:
        """Use `services` instead of the guard's own inside the block. `mcpguard.testing.sandbox` uses this."""
        original = self.services, self._listener
        self._activate_services(services, self._create_listener(services))
        try:
            yield
        finally:
            self._activate_services(*original)

    def _create_listener(self, services: PolicyServices) -> InvalidationListener:
        return InvalidationListener(FollowSlashRedirect(self.app), services.resources.result_cache, services.policy)

    def _activate_services(self, services: PolicyServices, listener: InvalidationListener) -> None:
        self._stack = build_middleware_stack(self.app, services, listener)
        self.services, self._listener = services, listener
        listener.policy = services.policy


def _validate_app(app: object) -> None:
    for method_name in "streamable_http_app", "http_app":
        is_server = hasattr(app, method_name) and not callable(app)
        is_uncalled_method = inspect.ismethod(app) and app.__name__ == method_name
        if is_server or is_uncalled_method:
            raise TypeError(f"Guard wraps an ASGI app: pass what server.{method_name}() returns.")


def _load_policy(source: PolicySource) -> Policy:
    return source if isinstance(source, Policy) else Policy.load(source)
