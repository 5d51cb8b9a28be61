"""Building the middleware stack for a policy."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.types import ASGIApp

from .asgi.identity import ExposePrincipal
from .downstream.factory import create_downstream_tokens
from .downstream.tokens import DownstreamTokens
from .middleware import Bind, Cache, Metadata, Origin, Protocol
from .middleware.authenticate import VerifyCredentials
from .middleware.base import Stage, get_required_stages
from .middleware.cache import InvalidationListener
from .middleware.path_bypass import PathBypass
from .middleware.rebinding_hint import LogRebindingHint
from .middleware.trailing_slash import FollowSlashRedirect
from .policy import Policy, PolicyError
from .resources import GuardResources
from .tokens import TokenVerifier, Verifier

# These are imported only if the policy needs them. OpenTelemetry is an optional dependency.
lazy from .broker import Broker, BrokerServer
lazy from .middleware import Audit, Authorize, Confirm, RateLimit
lazy from .middleware.observability.telemetry import ContinueTrace, Telemetry

# `dataclass` evaluates annotations, which would defeat the lazy import. An alias is evaluated only on demand.
type _OptionalBroker = BrokerServer | None


@dataclass(frozen=True)
class PolicyServices:
    """The objects that depend on the whole policy but not on the app. A reload replaces them."""

    policy: Policy
    resources: GuardResources
    verifiers: Sequence[Verifier]
    token_verifier: TokenVerifier
    broker: _OptionalBroker
    downstream_tokens: DownstreamTokens | None


def create_services(policy: Policy, resources: GuardResources, verifiers: Sequence[Verifier] = ()) -> PolicyServices:
    """Create the broker and the token verifier for `policy`. No connection is opened.

    Raises:
        PolicyError: A guard cannot start with `policy` in this environment.
    """
    if not policy.issuers and not policy.broker and not verifiers:
        raise PolicyError("name at least one issuer, under [[issuers]], or a provider, under [broker]")
    broker = create_broker(policy, resources)
    token_verifier = TokenVerifier(
        policy,
        resources.key_sets,
        resources.http_client_factory,
        resources.revocations,
        verifiers=verifiers,
        local_keys=broker.local_keys if broker else None,
        get_local_lease=broker.get_token_lease if broker else None,
        load_local_claims=broker.load_stored_claims if broker else None,
    )
    downstream_tokens = create_downstream_tokens(
        policy, resources.http_client_factory, resources.revocations, broker.get_provider_token if broker else None
    )
    return PolicyServices(policy, resources, verifiers, token_verifier, broker, downstream_tokens)


def create_broker(policy: Policy, resources: GuardResources) -> _OptionalBroker:
    """Return the broker of `policy`, or None if it has none. Raise `PolicyError` if a secret is not set."""
    if policy.broker is None:
        return None
    store, secret = resources.get_broker_storage(policy.broker)
    return BrokerServer(
        policy, secret, store, resources.http_client_factory, resources.write_retrier, resources.get_journal_store()
    )


async def revoke_subject(resources: GuardResources, broker: _OptionalBroker, subject: str, issuer: str | None) -> int:
    """Do what `Guard.revoke_subject` documents, and return the number of broker grants that were ended."""
    if not isinstance(subject, str) or not subject:
        raise ValueError(f"subject must be a non-empty string, got {subject!r}")
    grant_count = 0
    if broker is not None and issuer in (None, broker.issuer):
        # The grants end first. Otherwise a refresh could issue a token that is newer than the revocation.
        grant_count = await broker.revoke_subject_grants(subject)
    await resources.revocations.revoke_subject(subject, issuer)
    return grant_count


def build_middleware_stack(app: ASGIApp, services: PolicyServices, listener: InvalidationListener) -> ASGIApp:
    """Wrap `app` in the middleware that the policy of `services` needs."""
    policy, resources, broker = services.policy, services.resources, services.broker
    required = get_required_stages(policy)
    # These three wrap the app directly, so a cache hit skips them.
    app = ExposePrincipal(FollowSlashRedirect(app), policy.resource)
    stack: ASGIApp = LogRebindingHint(app, policy)

    # Innermost first: a request passes through these from the bottom to the top.
    if policy.cache.max_size:
        stack = Cache(stack, resources.result_cache, listener)
    if Stage.CONFIRM in required:
        stack = Confirm(stack, policy, resources)
    stack = Bind(stack, policy, resources)
    if Stage.AUTHORIZE in required:
        stack = Authorize(stack, policy)
    if Stage.RATE_LIMIT in required:
        stack = RateLimit(stack, policy, resources)
    if policy.telemetry:
        stack = ContinueTrace(stack)
    stack = Protocol(stack, policy)
    if policy.token_paths:
        stack = PathBypass(stack, policy, policy.token_paths, bypass_app=app)
    stack = VerifyCredentials(stack, policy, resources, services.token_verifier, services.downstream_tokens)
    stack = Metadata(stack, policy, local_issuer=broker.issuer if broker else None)
    cross_origin_paths = frozenset[str]()
    if broker is not None:
        stack = routes = Broker(stack, broker)
        cross_origin_paths = routes.cross_origin_paths
    stack = Origin(stack, policy, cross_origin_paths=cross_origin_paths)
    if policy.public_paths:
        stack = PathBypass(stack, policy, policy.public_paths, bypass_app=app)
    if policy.telemetry:
        stack = Telemetry(stack)
    if policy.audit:
        stack = Audit(stack, policy)
    return stack
