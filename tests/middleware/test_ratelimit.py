"""Rate limits, counted in one process and shared through Redis."""

import asyncio
import signal
import time

import pytest
from redis.asyncio import Redis

from tests.support.asgi import send_http, send_rpc
from tests.support.issuer import RESOURCE

ANONYMOUS_POLICY = {"rules": [{"tools": ["search"], "anonymous": True}], "unmatched": "allow"}


def build_limit(rate="2/minute", **keys):
    return {"tools": ["search"], "rate": rate, **keys}


def call_search(guard, token=None, name="search", **options):
    return send_rpc(guard, "tools/call", {"name": name}, token=token, **options)


async def count_allowed(request_count, guard, token=None, **options):
    statuses = [(await call_search(guard, token, **options)).status for _ in range(request_count)]
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


@pytest.mark.parametrize("legacy", [False, True])
async def test_request_over_limit_gets_429_with_retry_after(new_guard, app, issuer, clock, legacy):
    guard, token = new_guard(limits=[build_limit()]), issuer.create_token()
    assert await count_allowed(2, guard, token, legacy=legacy) == 2
    clock.shift(20)
    response = await call_search(guard, token, legacy=legacy)
    assert response.status_and_reason == (429, "rate_limited")
    assert "www-authenticate" not in response.headers
    assert len(app.calls) == 2
    assert (await call_search(guard, token, name="other")).status == 200
    assert 30 < int(response.headers["retry-after"]) <= 40
    clock.shift(int(response.headers["retry-after"]))
    assert await count_allowed(3, guard, token) == 2


@pytest.mark.parametrize(
    ("per", "other", "is_shared"),
    [
        ("subject", {"client_id": "other"}, True),
        ("subject", {"sub": "bob"}, False),
        ("client", {"sub": "bob"}, True),
        ("client", {"client_id": "other"}, False),
        ("all", {"sub": "bob", "client_id": "other"}, True),
    ],
)
async def test_per_setting_selects_bucket(new_guard, issuer, per, other, is_shared):
    guard = new_guard(limits=[build_limit(per=per)])
    assert await count_allowed(3, guard, issuer.create_token()) == 2
    assert await count_allowed(3, guard, issuer.create_token(**other)) == (0 if is_shared else 2)


@pytest.mark.parametrize("per", ["subject", "client"])
async def test_same_name_at_two_issuers_has_separate_buckets(new_guard, issuer, new_issuer, per):
    second = await new_issuer()
    guard = new_guard(issuers=[{"url": issuer.url}, {"url": second.url}], limits=[build_limit(per=per)])
    assert [await count_allowed(3, guard, provider.create_token()) for provider in (issuer, second)] == [2, 2]


async def test_tokens_without_client_id_have_separate_buckets(new_guard, issuer):
    guard = new_guard(limits=[build_limit(per="client")])
    assert [await count_allowed(3, guard, issuer.create_token(sub=sub, client_id=None)) for sub in "ab"] == [2, 2]


async def test_request_over_user_limit_does_not_consume_global_limit(new_guard, issuer):
    guard = new_guard(limits=[build_limit("4/minute", per="all"), build_limit()])
    assert [await count_allowed(9, guard, issuer.create_token(sub=sub)) for sub in "abc"] == [2, 2, 0]


async def test_request_denied_by_rules_does_not_consume_global_limit(new_guard, issuer):
    rules = [{"tools": ["search"], "scopes": ["search"]}, {"tools": ["status"], "anonymous": True}]
    guard = new_guard(limits=[build_limit(per="all")], rules=rules, unmatched="deny")
    assert [(await call_search(guard, token)).status for token in (None, issuer.create_token()) * 2] == [401, 403] * 2
    assert await count_allowed(3, guard, issuer.create_token(scope="search")) == 2


async def test_anonymous_requests_are_counted_by_address(new_guard, issuer):
    guard = new_guard(limits=[build_limit()], **ANONYMOUS_POLICY)
    addresses = {"192.0.2.1": 2, "::ffff:192.0.2.1": 0, "192.0.2.2": 2, "2001:db8::1": 2, "2001:db8::2": 0}
    for address, expected in addresses.items():
        assert await count_allowed(3, guard, client=(address, 1), headers={"x-forwarded-for": "192.0.2.9"}) == expected
    assert await count_allowed(3, guard, issuer.create_token(sub="192.0.2.1"), client=("192.0.2.1", 1)) == 2


async def test_many_addresses_do_not_evict_user_counters(new_guard, issuer, monkeypatch):
    monkeypatch.setattr("mcpguard.ratelimit.limiter.MAX_COUNTERS", 5)
    guard, token = new_guard(limits=[build_limit()], store="memory", **ANONYMOUS_POLICY), issuer.create_token()
    await count_allowed(2, guard, token)
    for host in [*range(9), 0]:
        assert await count_allowed(2, guard, client=(f"192.0.2.{host}", 1)) == 2
    assert await count_allowed(1, guard, token) == 0


async def test_limit_counts_all_matching_uri_variants_together(new_guard, issuer):
    guard, token = new_guard(limits=[{"resources": ["data://big/*"], "rate": "2/hour"}]), issuer.create_token()
    uris = "data://big/1", "data://small", "DATA://big//2", "data://%62ig/3"
    statuses = [(await send_rpc(guard, "resources/read", {"uri": uri}, token=token)).status for uri in uris]
    assert statuses == [200, 200, 200, 429]


async def test_limit_without_selector_counts_every_request_including_cache_hits(new_guard, app, issuer):
    app.handler = lambda call: {"tools": [], "ttlMs": 60_000}
    guard, token = new_guard(limits=[{"rate": "3/minute"}]), issuer.create_token()
    await send_http(guard, "GET", token=token)
    assert [(await send_rpc(guard, "tools/list", token=token)).status for _ in range(3)] == [200, 200, 429]


async def test_method_limit_counts_only_matching_methods(new_guard, issuer):
    guard, token = new_guard(limits=[{"methods": ["tools/*"], "rate": "2/minute"}]), issuer.create_token()
    assert await count_allowed(3, guard, token) == 2
    assert (await send_rpc(guard, "prompts/list", token=token)).status == 200


async def test_limits_with_same_rate_have_separate_counters(new_guard, issuer):
    guard, token = (
        new_guard(limits=[build_limit(), build_limit(tools=["other"]), build_limit(enforce=False)]),
        issuer.create_token(),
    )
    assert [await count_allowed(3, guard, token, name=name) for name in ("search", "other")] == [2, 2]


async def test_request_over_one_limit_does_not_consume_another(new_guard, issuer):
    guard, token = new_guard(limits=[{"rate": "9/day"}, build_limit()]), issuer.create_token()
    assert [await count_allowed(20, guard, token, name=name) for name in ("search", "other")] == [2, 7]


async def test_dry_run_limit_only_logs(new_guard, issuer, caplog):
    assert await count_allowed(3, new_guard(limits=[build_limit(enforce=False)]), issuer.create_token()) == 3
    assert caplog.text.count("limits #1 would have rejected the request with 429") == 1


async def test_counters_persist_across_reload(new_guard, issuer):
    guard, token = new_guard(limits=[build_limit()]), issuer.create_token()
    await count_allowed(1, guard, token)
    await guard.reload(guard.policy.replace(limits=[{"rate": "99/hour"}, build_limit()]))
    assert await count_allowed(3, guard, token) == 1


@pytest.fixture
async def new_replica(new_guard, redis_server, with_secret):
    guards = []

    def create_replica(**settings):
        guards.append(new_guard(**{"store": redis_server.url, "limits": [build_limit("4/minute")]} | settings))
        return guards[-1]

    yield create_replica
    for guard in guards:
        await guard.services.resources.aclose()


@pytest.fixture
def long_redis_timeout(monkeypatch):
    """Raise the Redis timeout, so that machine load is not mistaken for a slow Redis server."""
    monkeypatch.setattr("mcpguard.ratelimit.redis.CONSUME_TIMEOUT", 10)


async def test_replicas_share_bucket_through_redis(new_replica, issuer, redis_server, long_redis_timeout):
    replicas, token = [new_replica() for _ in range(3)], issuer.create_token()
    responses = await asyncio.gather(*(call_search(guard, token) for guard in replicas * 30))
    assert sum(response.status == 200 for response in responses) == 4
    assert all(0 < int(response.headers["retry-after"]) <= 60 for response in responses if response.status != 200)
    async with Redis.from_url(redis_server.url) as redis:
        (key,) = await redis.keys("*limits*")
        assert b"alice" not in key
        assert 0 < await redis.ttl(key) <= 60


async def test_request_over_one_shared_limit_does_not_consume_another(new_replica, issuer, long_redis_timeout):
    first, other = (new_replica(limits=[{"rate": "9/day"}, build_limit(per="all")]) for _ in range(2))
    token = issuer.create_token(sub="bob")
    assert await count_allowed(2, first, issuer.create_token()) == 2
    assert await count_allowed(20, other, token) == 0
    assert await count_allowed(20, other, token, name="other") == 8


async def test_request_over_user_limit_does_not_consume_global_limit_on_any_replica(
    new_replica, issuer, long_redis_timeout
):
    first, other = (new_replica(limits=[build_limit("4/minute", per="all"), build_limit()]) for _ in range(2))
    assert [await count_allowed(3, guard, issuer.create_token()) for guard in (first, other)] == [2, 0]
    assert await count_allowed(3, other, issuer.create_token(sub="bob")) == 2


async def test_shared_counters_are_isolated_by_resource_and_secret(
    new_replica, issuer, use_secrets, long_redis_timeout
):
    assert await count_allowed(5, new_replica(), issuer.create_token()) == 4
    assert await count_allowed(5, new_replica(resource=f"{RESOURCE}2"), issuer.create_token(aud=f"{RESOURCE}2")) == 4
    use_secrets("another-" * 5)
    assert await count_allowed(5, new_replica(), issuer.create_token()) == 4


@pytest.mark.parametrize("failure", ["down", "suspended"])
async def test_limiter_during_redis_outage_counts_locally_and_recovers(
    new_replica, issuer, redis_server, caplog, failure
):
    first, other, token = new_replica(), new_replica(), issuer.create_token()
    assert await count_allowed(1, first, token) == 1
    assert await other.services.resources.revocations.check_usability()
    redis_server.stop() if failure == "down" else redis_server.process.send_signal(signal.SIGSTOP)
    try:
        assert [await count_allowed(9, guard, token) for guard in (first, other)] == [3, 4]
        assert caplog.text.count("Rate limits fall back") == 2
    finally:
        redis_server.start() if failure == "down" else redis_server.process.send_signal(signal.SIGCONT)
    async with asyncio.timeout(30):
        while caplog.text.count("Rate limits are shared through Redis again") < 2:
            for guard in first, other:
                await call_search(guard, issuer.create_token(sub=f"user {asyncio.get_running_loop().time()}"))
            await asyncio.sleep(0.1)
    token = issuer.create_token(sub="bob")
    assert [await count_allowed(3, guard, token) for guard in (first, other)] == [3, 1]


async def test_limiter_in_degraded_mode_does_not_wait_for_redis(new_replica, issuer, redis_server, monkeypatch):
    guard = new_replica()
    assert await guard.services.resources.revocations.check_usability()
    redis_server.process.send_signal(signal.SIGSTOP)
    try:
        await call_search(guard, issuer.create_token())
        monkeypatch.setattr("mcpguard.ratelimit.redis.CONSUME_TIMEOUT", 3600)
        assert await count_allowed(9, guard, issuer.create_token()) == 3
    finally:
        redis_server.process.send_signal(signal.SIGCONT)


async def test_shared_limit_under_burst_and_blocked_event_loop_is_exact(new_replica, app, issuer, caplog):
    def block_event_loop(call):
        time.sleep(0.6 if len(app.calls) <= 2 else 0)
        return {}

    app.handler = block_event_loop
    replicas, token = [new_replica(limits=[build_limit("20/minute")]) for _ in range(4)], issuer.create_token()
    responses = await asyncio.gather(*(call_search(guard, token) for guard in replicas * 200))
    assert sum(response.status == 200 for response in responses) == len(app.calls) == 20
    assert "fall back" not in caplog.text
