"""Expensive conditions and schemas run in a worker process. A missing interpreter shows which inputs need one."""

import asyncio
import os
import pickle
import random
import sys

import pytest

from mcpguard._utils import worker_pool
from tests.support.asgi import send_rpc

RANDOM_TEXT = "".join(random.Random(0).choices("ab", k=20_000))
LARGE_INTEGERS = [10**30 + index for index in range(5000)]
UNIQUE_ITEMS = {"uniqueItems": True, "items": {"minimum": 0}}


@pytest.fixture(autouse=True)
def new_pool():
    worker_pool._get_pool.cache_clear()
    yield
    worker_pool._get_pool(os.getpid()).close()
    worker_pool._get_pool.cache_clear()


@pytest.fixture
def call_tool(new_guard, app, issuer):
    """`await call_tool(value, constraint)` returns "forwarded" or the reason. `constraint` is a schema or CEL."""

    async def call(value, constraint):
        is_condition = type(constraint) is str
        schema = {} if is_condition else {"properties": {"value": constraint}}
        app.handler = lambda call: {"tools": [{"name": "tool", "inputSchema": schema}]}
        rules = {"rules": [{"tools": ["tool"], "when": constraint}], "unmatched": "deny"}
        guard = new_guard(**(rules if is_condition else {"validate_arguments": True}))
        app.calls.clear()
        params = {"name": "tool", "arguments": {"value": value}}
        response = await send_rpc(guard, "tools/call", params, token=issuer.create_token())
        if any(call.method == "tools/call" for call in app.calls):
            return "forwarded"
        return response.result["content"][0]["text"] if response.status == 200 else response.status_and_reason

    return call


EXPENSIVE_CALLS = {
    "unique integers": (LARGE_INTEGERS, UNIQUE_ITEMS),
    "wide pattern": (RANDOM_TEXT, {"not": {"pattern": "a[ab]{200}c"}}),
    "wide property pattern": ({RANDOM_TEXT: 1}, {"patternProperties": {"a[ab]{200}c": False}}),
    "backtracking pattern": ("a" * 16 + "!", {"not": {"pattern": r"^(?=a)(a+)+\1$"}}),
    "large schema": (1, {"properties": {str(index): {} for index in range(10_000)}}),
    "wide matches": (RANDOM_TEXT, '!args.value.matches("a[ab]{200}c")'),
    "nested loops": ([1] * 100, "args.value.all(x, args.value.exists(y, y == x))"),
    "growing map": ([1] * 100, "size(args.value.map(x, args.value)) > 0"),
    "encoded path": ("/a/" + "%41/" * 10_000, 'args.value.startsWith("/a/")'),
}


async def test_expensive_valid_calls_are_forwarded(call_tool):
    for name, (value, constraint) in EXPENSIVE_CALLS.items():
        assert await call_tool(value, constraint) == "forwarded", name


async def test_expensive_invalid_calls_are_rejected(call_tool):
    assert "do not fit" in await call_tool([*LARGE_INTEGERS, 10**30], UNIQUE_ITEMS)
    assert "does not match" in await call_tool(RANDOM_TEXT, {"pattern": "a[ab]{200}c"})
    assert await call_tool(RANDOM_TEXT, 'args.value.matches("a[ab]{200}c")') == (403, "condition_failed")


@pytest.mark.parametrize("name", EXPENSIVE_CALLS)
async def test_expensive_call_without_worker_returns_503(call_tool, monkeypatch, tmp_path, name):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert await call_tool(*EXPENSIVE_CALLS[name]) == (503, "validation_unavailable")


@pytest.mark.parametrize(
    ("last_limit", "other_arguments", "status"), [(1, {}, 200), (5000, {}, 403), (1, {"Value": 1}, 400)]
)
async def test_each_of_several_expensive_conditions_applies(
    new_guard, app, issuer, last_limit, other_arguments, status
):
    app.handler = lambda call: {"tools": [{"name": "tool", "inputSchema": {}}]}
    rules = [{"tools": ["tool"], "when": f"size(args.value) > {limit}"} for limit in (2, 3, last_limit)]
    params = {"name": "tool", "arguments": {"value": [0] * 5000, **other_arguments}}
    response = await send_rpc(
        new_guard(rules=rules, unmatched="deny"), "tools/call", params, token=issuer.create_token()
    )
    assert response.status == status
    assert any(call.method == "tools/call" for call in app.calls) is (status == 200)


async def test_ordinary_calls_need_no_worker(call_tool, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert await call_tool(["Müller"] * 10, r'args.value.all(x, x.matches(r"^[\p{L} ]{1,100}$"))') == "forwarded"
    assert await call_tool(list(range(100)), UNIQUE_ITEMS) == "forwarded"


async def test_job_over_time_limit_is_rejected_and_worker_is_replaced(call_tool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker_pool, "JOB_TIMEOUT", 0.01)
        assert "time limit" in await call_tool(LARGE_INTEGERS, UNIQUE_ITEMS)
        assert await call_tool(*EXPENSIVE_CALLS["wide matches"]) == (403, "condition_failed")
    assert await call_tool(LARGE_INTEGERS, UNIQUE_ITEMS) == "forwarded"


async def test_jobs_of_one_owner_leave_a_worker_for_others(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")

    def start_job(owner, function, *arguments):
        return asyncio.create_task(worker_pool.run_in_worker(pickle.dumps((function, arguments)), owner))

    # Opening a FIFO blocks until its other end is opened, which only the last job does.
    jobs = [start_job("alice", fifo.read_text), start_job("alice", fifo.read_text)]
    await start_job("bob", fifo.write_text, "first")
    assert (await jobs[0]).unwrap() == "first"
    await start_job("bob", fifo.write_text, "second")
    assert (await jobs[1]).unwrap() == "second"


@pytest.mark.parametrize(
    ("items", "is_unique"),
    [([1, 1.0], False), ([1, True, "1"], True), ([{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}], False), ([[], {}], True)],
)
async def test_unique_items_uses_json_equality(call_tool, items, is_unique):
    assert (await call_tool(items, UNIQUE_ITEMS) == "forwarded") is is_unique
