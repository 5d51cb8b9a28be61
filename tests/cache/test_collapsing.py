"""Request collapsing: concurrent cache misses share one request to the app."""

import asyncio
import gc

import pytest
from starlette.responses import JSONResponse

from mcpguard.cache.collapsing import InflightRequest
from tests.support.asgi import RecordingApp, send_rpc
from tests.support.servers import wait_until


@pytest.fixture
def app():
    """An app that delays every response until `gate` is set."""

    async def handle_call(call):
        await app.gate.wait()
        return {"for": call.principal.subject, "ttlMs": app.ttl, "cacheScope": app.scope}

    app = RecordingApp(handle_call)
    app.gate, app.ttl, app.scope = asyncio.Event(), 60_000, "public"
    return app


@pytest.fixture
async def start_requests(guard, issuer):
    await send_rpc(guard, "ping", token=issuer.create_token(), headers={"content-type": None})  # Loads the JWKS.

    async def start_requests(*tokens, **options):
        tasks = [
            asyncio.create_task(send_rpc(guard, "tools/list", id=index, token=token, **options))
            for index, token in enumerate(tokens)
        ]
        for _ in range(10):
            await asyncio.sleep(0)
        return tasks

    return start_requests


async def release_responses(app, tasks):
    app.gate.set()
    responses = await asyncio.gather(*tasks)
    app.gate.clear()
    return responses


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("scope", ["public", "private"])
async def test_concurrent_misses_call_app_once(app, issuer, start_requests, scope, streams):
    app.scope, app.streams = scope, streams
    tokens = (
        [issuer.create_token()] * 20
        if scope == "private"
        else [issuer.create_token(sub=f"user {index}") for index in range(20)]
    )
    responses = await release_responses(app, await start_requests(*tokens))
    assert len(app.calls) == 1
    assert [response.messages[0]["id"] for response in responses] == list(range(20))
    assert responses[1].headers["cache-status"] == "mcpguard; fwd=miss; collapsed"


async def test_waiter_with_another_token_does_not_get_private_result(app, issuer, start_requests):
    app.scope = "private"
    tokens = {name: issuer.create_token(sub=name) for name in "abc"}
    responses = await release_responses(app, await start_requests(*[tokens[name] for name in "abcabc"]))
    assert [response.result["for"] for response in responses] == list("abcabc")
    assert len(app.calls) == 3


async def test_waiter_with_unknown_cache_scope_stops_waiting_early(app, issuer, start_requests):
    bob_token = issuer.create_token(sub="bob")
    tasks = await start_requests(issuer.create_token(), bob_token, bob_token)
    await wait_until(lambda: len(app.calls) == 2)
    await release_responses(app, tasks)
    assert len(app.calls) == 2


@pytest.mark.parametrize(
    ("scope", "ttl", "expected_call_count"), [("private", 60_000, 2), ("public", 0, 3), ("public", 60_000, 1)]
)
async def test_collapsing_follows_scope_of_previous_response(
    guard, app, issuer, start_requests, scope, ttl, expected_call_count
):
    app.scope, app.ttl = scope, ttl
    await release_responses(app, await start_requests(issuer.create_token()))
    await guard.invalidate()
    app.calls.clear()
    bob_token = issuer.create_token(sub="bob")
    tasks = await start_requests(issuer.create_token(), bob_token, bob_token)
    assert len(app.calls) == expected_call_count
    await release_responses(app, tasks)


async def test_requests_with_other_scopes_or_variant_are_not_collapsed(guard, app, issuer, start_requests):
    app.headers = {"vary": "x-tenant"}
    await release_responses(app, await start_requests(issuer.create_token()))
    await guard.invalidate()
    tasks = await start_requests(issuer.create_token(), issuer.create_token(scope="other")) + await start_requests(
        issuer.create_token(), headers={"x-tenant": "2"}
    )
    assert len(app.calls) == 4
    await release_responses(app, tasks)


async def test_waiter_sends_request_when_first_request_is_cancelled(app, issuer, start_requests):
    first, *others = await start_requests(*[issuer.create_token()] * 5)
    first.cancel()
    assert [response.status for response in await release_responses(app, others)] == [200] * 4
    assert len(app.calls) == 2


@pytest.mark.parametrize("status", [200, 400])
async def test_error_response_is_not_shared_and_releases_all_waiters(app, issuer, start_requests, status):
    default_handler = app.handler

    async def fail_once(call):
        app.handler = default_handler
        await failure_gate.wait()
        return JSONResponse({"jsonrpc": "2.0", "id": call.id, "error": {"code": -32603, "message": "failed"}}, status)

    failure_gate, app.handler = asyncio.Event(), fail_once
    tasks = await start_requests(*[issuer.create_token()] * 4)
    failure_gate.set()
    await wait_until(lambda: len(app.calls) == 4)
    has_error = ["error" in response.messages[0] for response in await release_responses(app, tasks)]
    assert has_error == [True, False, False, False]


async def test_fill_started_before_invalidation_is_not_stored(guard, app, issuer, start_requests):
    token = issuer.create_token()
    tasks = await start_requests(token)
    await guard.invalidate("tools/list")
    [stale_response] = await release_responses(app, tasks)
    await release_responses(app, await start_requests(token))
    assert (stale_response.headers["cache-status"], len(app.calls)) == ("mcpguard; fwd=miss", 2)


@pytest.mark.parametrize(("invalidated_method", "expected_call_count"), [("tools/list", 2), ("prompts/list", 1)])
async def test_invalidation_releases_waiters_of_affected_request(
    guard, app, issuer, start_requests, invalidated_method, expected_call_count
):
    token = issuer.create_token()
    tasks = await start_requests(token, token)
    await guard.invalidate(invalidated_method)
    tasks += await start_requests(token, token)
    assert len(app.calls) == expected_call_count
    await release_responses(app, tasks)
    assert len(app.calls) == expected_call_count


async def test_waiter_waits_for_at_most_three_requests(guard, app, issuer, start_requests):
    tasks, call_counts = await start_requests(*[issuer.create_token()] * 10), []
    for _ in range(3):
        await guard.invalidate()
        await start_requests()
        call_counts.append(len(app.calls))
    assert call_counts == [2, 3, 10]
    await release_responses(app, tasks)


async def test_result_rejected_by_backend_releases_all_waiters(guard, app, issuer, start_requests):
    async def return_oversized_result(call):
        app.handler = default_handler
        await first.wait()
        return {"ttlMs": 60_000, "text": "x" * (guard.policy.cache.max_size // 8 - 100)}

    default_handler, first, app.handler = app.handler, asyncio.Event(), return_oversized_result
    tasks = await start_requests(*[issuer.create_token()] * 4)
    first.set()
    await wait_until(lambda: len(app.calls) == 4)
    await release_responses(app, tasks)


async def test_hanging_request_is_waited_for_only_once(app, issuer, start_requests, monkeypatch):
    default_handler, token, app.handler = app.handler, issuer.create_token(), lambda call: asyncio.Event().wait()
    [hanging] = await start_requests(token)
    app.handler = default_handler
    with monkeypatch.context() as patch:
        patch.setattr("mcpguard.cache.collapsing.COLLAPSE_TIMEOUT", 0.01)
        patch.setattr("mcpguard.cache.collapsing.UNKNOWN_SCOPE_TIMEOUT", 0.01)
        tasks = await start_requests(token)
        await wait_until(lambda: len(app.calls) == 2)
    tasks += await start_requests(token)
    async with asyncio.timeout(10):
        assert "collapsed" in (await release_responses(app, tasks))[1].headers["cache-status"]
    hanging.cancel()


async def test_private_result_disables_collapsing_across_principals_for_method(app, issuer, start_requests):
    app.scope = "private"
    await release_responses(app, await start_requests(issuer.create_token()))
    tasks = await start_requests(issuer.create_token(), issuer.create_token(), params={"cursor": "2"})
    assert len(app.calls) == 3
    await release_responses(app, tasks)


async def test_completed_request_is_garbage_collected(app, issuer, start_requests):
    def count_inflight_requests():
        gc.collect()
        return sum(type(instance) is InflightRequest for instance in gc.get_objects())

    before = count_inflight_requests()
    await release_responses(app, await start_requests(issuer.create_token()))
    assert count_inflight_requests() <= before


@pytest.mark.parametrize("headers", [{}, {"cache-control": "no-cache"}])
async def test_late_stale_response_does_not_replace_newer_entry(guard, app, issuer, start_requests, headers):
    token, slow_gate = issuer.create_token(), app.gate
    [slow] = await start_requests(token, headers=headers)
    await guard.invalidate()
    app.gate = asyncio.Event()
    await release_responses(app, await start_requests(token))
    slow_gate.set()
    await slow
    [response] = await release_responses(app, await start_requests(token))
    assert "hit" in response.headers["cache-status"]
