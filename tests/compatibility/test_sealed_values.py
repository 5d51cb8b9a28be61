"""Values that a release sealed and sent to a client, and that need no store."""

import pytest

from tests.compatibility.deployment import (
    connect_guard,
    create_access_token,
    create_guard,
    fetch_result,
    get_reason,
    send_request,
)

STATE_PARAMS = {"name": "request_input", "arguments": {"a": [2], "b": 1}}


@pytest.fixture
async def http(mock_network):
    async with connect_guard(create_guard()) as client:
        yield client


@pytest.fixture
def sealed(release_values):
    return release_values["sealed"]


async def open_handle_as(http, subject, handle):
    params = {"name": "open_handle", "arguments": {"handle": handle}}
    return (await fetch_result(http, "tools/call", params, token=create_access_token(subject)))["value"]


async def test_session_id_from_release_opens_for_owner_only(http, sealed):
    options = {"headers": {"mcp-session-id": sealed["session_id"]}, "is_legacy": True}
    assert (await fetch_result(http, "ping", **options))["received"] == ["session-1"]
    response = await send_request(http, "ping", token=create_access_token("bob"), **options)
    assert get_reason(response) == "unknown_session"


@pytest.mark.parametrize("is_legacy", [False, True])
async def test_task_id_from_release_opens_for_owner_only(http, sealed, is_legacy):
    params = {"taskId": sealed["task_id"]}
    assert (await fetch_result(http, "tasks/get", params, is_legacy=is_legacy))["received"] == ["task-1"]
    response = await send_request(http, "tasks/get", params, token=create_access_token("bob"), is_legacy=is_legacy)
    assert get_reason(response) == "unknown_task"


async def test_request_state_from_release_opens_until_expiry(http, sealed, release_clock):
    params = STATE_PARAMS | {"requestState": sealed["request_state"]}
    assert (await fetch_result(http, "tools/call", params))["received"] == ["state-1"]
    release_clock.shift(3600)
    assert get_reason(await send_request(http, "tools/call", params)) == "invalid_request_state"


async def test_handle_from_release_opens_for_owner_until_expiry(http, sealed, release_clock):
    assert await open_handle_as(http, "alice", sealed["handle"]) == "basket-1"
    assert await open_handle_as(http, "bob", sealed["handle"]) is None
    release_clock.shift(600)
    assert await open_handle_as(http, "alice", sealed["handle"]) is None
