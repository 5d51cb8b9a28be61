"""Records that a release's guard left in SQLite or Redis. No test here depends on cache keys."""

import asyncio

import pytest

from tests.compatibility import deployment
from tests.compatibility.deployment import DELETE_PARAMS, add_confirmation, fetch_result, get_reason, send_request

with_and_without_secret = pytest.mark.parametrize("has_secret", [True, False], ids=["secret", "no_secret"])


@pytest.fixture
async def http(restored_store_url, has_secret):
    async with deployment.connect_guard(deployment.create_guard(restored_store_url, has_secret=has_secret)) as client:
        yield client


@with_and_without_secret
async def test_dpop_proof_used_at_release_is_rejected_as_replay(http, store_values):
    response = await send_request(http, "tools/call", {"name": "echo"}, headers=store_values["dpop_headers"])
    assert (response.status_code, get_reason(response)) == (401, "proof_replayed")
    response = await send_request(http, "tools/call", {"name": "echo"}, headers=deployment.create_dpop_headers())
    assert response.status_code == 200


async def test_confirmation_used_at_release_is_rejected(http, store_values):
    params = add_confirmation(DELETE_PARAMS, store_values["confirmations"]["used"])
    assert get_reason(await send_request(http, "tools/call", params)) == "confirmation_used"


async def test_confirmation_requested_by_release_is_accepted_once(http, store_values):
    params = add_confirmation(DELETE_PARAMS, store_values["confirmations"]["unused"])
    assert (await fetch_result(http, "tools/call", params))["resultType"] == "complete"
    assert get_reason(await send_request(http, "tools/call", params)) == "confirmation_used"


async def test_confirmation_accepted_at_release_passes_app_state(http, store_values):
    params = {"name": "confirm_and_request_input", "requestState": store_values["confirmations"]["accepted"]}
    result = await fetch_result(http, "tools/call", params)
    assert (result["resultType"], result["received"]) == ("complete", ["state-1"])


async def test_task_list_after_upgrade_has_task_started_at_release(http, release_values):
    result = await fetch_result(http, "tasks/list", is_legacy=True)
    assert result["tasks"] == [{"taskId": release_values["sealed"]["task_id"]}]


@with_and_without_secret
@pytest.mark.parametrize("store_backend", ["redis"])
async def test_rate_limits_exhausted_at_release_stay_exhausted(http):
    for name in deployment.RATE_LIMITED_TOOLS:
        # While Redis is slow, the guard counts locally. The attempts are too few to exhaust a new counter.
        for _ in range(deployment.RATE_LIMIT // 2):
            response = await send_request(http, "tools/call", {"name": name})
            if response.status_code != 200:
                break
            await asyncio.sleep(0.5)
        assert response.status_code == 429, f"per={name!r}"
