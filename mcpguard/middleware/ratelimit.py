"""Enforcement of the policy's `[[limits]]`."""

from starlette.types import ASGIApp, Receive, Scope, Send

from .._utils.time_slice import TimeSlice
from ..asgi.context import RequestContext
from ..authorization import RuleSet
from ..policy import Policy
from ..ratelimit.limit_set import RateLimitBucket, RateLimitExceeded, RateLimitSet, get_bucket, is_shared_limit
from ..resources import GuardResources
from ..wire.errors import Reason, TooManyRequests
from .base import Middleware, Stage


class RateLimit(Middleware):
    """Count each request against the policy's limits, and respond with 429 and `Retry-After` past them.

    Args:
        app: The next ASGI app.
        policy: Supplies `limits`, and the `store` in which counts are shared.
        resources: The shared state of a `Guard`. By default it is created from `policy`.
    """

    stage = Stage.RATE_LIMIT

    def __init__(self, app: ASGIApp, policy: Policy, resources: GuardResources | None = None) -> None:
        super().__init__(app)
        self._limiter = self.resolve_resources(policy, resources).rate_limiter
        self._limits = RateLimitSet(policy.limits)
        self._rule_set = RuleSet(policy)

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        context.require_authenticated_mcp_request()
        for buckets in await self._find_buckets(scope, context):
            try:
                await self._limiter.consume([bucket for bucket in buckets if bucket.limit.enforce])
            except RateLimitExceeded as exceeded:
                raise self._build_error(exceeded) from None
            for bucket in buckets:
                if not bucket.limit.enforce:
                    await self._consume_dry_run(bucket, context)
        await self.app(scope, receive, send)

    async def _find_buckets(self, scope: Scope, context: RequestContext) -> list[list[RateLimitBucket]]:
        """Return the buckets of each call in the request. A dispatcher counts together with its first target."""
        request, principal = context.request, context.principal
        limits_by_call, time_slice = [], TimeSlice()
        for call in self._rule_set.dispatchers.iter_dispatched_requests(request):
            await time_slice.yield_if_expired()
            limits_by_call.append(self._limits.find_limits(call))
        if not limits_by_call:
            limits_by_call = [self._limits.find_limits(request)]
        else:
            outer_limits = [limit for limit in self._limits.find_limits(request) if limit not in limits_by_call[0]]
            limits_by_call[0] = sorted(
                outer_limits + limits_by_call[0], key=lambda limit: is_shared_limit(limit, principal)
            )
        # A request that the rules will deny must not consume a bucket that other users share. Shared limits are last.
        has_shared_limit = any(limits and is_shared_limit(limits[-1], principal) for limits in limits_by_call)
        if has_shared_limit and not await self._rule_set.is_allowed(request, principal):
            limits_by_call = [
                [limit for limit in limits if not is_shared_limit(limit, principal)] for limits in limits_by_call
            ]
        client = scope.get("client")
        return [[get_bucket(limit, principal, client) for limit in limits] for limits in limits_by_call if limits]

    async def _consume_dry_run(self, bucket: RateLimitBucket, context: RequestContext) -> None:
        try:
            await self._limiter.consume([bucket])
        except RateLimitExceeded as exceeded:
            location = f"limits #{self._limits.get_limit_number(bucket.limit)}"
            context.record_dry_run_denial(location, self._build_error(exceeded))

    def _build_error(self, exceeded: RateLimitExceeded) -> TooManyRequests:
        limit, retry_after = exceeded.limit, exceeded.retry_after
        message = f"Too many requests: the limit is {limit.rate_item}. Try again in {retry_after} seconds."
        log_fields = {"limit": self._limits.get_limit_number(limit)}
        return TooManyRequests(Reason.RATE_LIMITED, message, retry_after=retry_after, log_fields=log_fields)
