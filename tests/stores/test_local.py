"""The default store: state that the processes of one machine share without `store` or `MCPGUARD_SECRET`."""

import asyncio
import multiprocessing
import os
import shutil
import tempfile
import time

import pytest

from mcpguard import open_handle, seal_handle
from mcpguard.stores.local import LocalStore, StateDirectory
from tests.support.asgi import CAPABILITIES_KEY, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.stores import get_entry_value, put_entry
from tests.tokens.test_dpop import BINDING_CLAIMS, create_proof, send_dpop_request

CONFIRM_POLICY = {"unmatched": "allow", "rules": [{"tools": ["pay"], "confirm": "Pay?"}]}
LIMITS = [{"rate": "3/hour"}]

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def without_secret(use_secrets):
    use_secrets()


@pytest.fixture
def unwritable_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MCPGUARD_STATE_DIR", str(tmp_path / "file" / "state"))


@pytest.fixture
def call_tool(issuer):
    def send_call(guard, params=None, **claims):
        params, meta = {"name": "pay"} | (params or {}), {CAPABILITIES_KEY: {"elicitation": {}}}
        return send_rpc(guard, "tools/call", params, meta=meta, token=issuer.create_token(**claims))

    return send_call


def build_acceptance(prompt):
    responses = {key: {"action": "accept"} for key in prompt.result["inputRequests"]}
    return {"requestState": prompt.result["requestState"], "inputResponses": responses}


async def run_in_forks(process_count, function):
    """Await `function()` concurrently in `process_count` forked processes, and return the results."""
    context = multiprocessing.get_context("fork")
    results, barrier = context.Queue(), context.Barrier(process_count)

    def run_function():
        barrier.wait()
        results.put(asyncio.run(function()))

    processes = [context.Process(target=run_function, daemon=True) for _ in range(process_count)]
    for process in processes:
        process.start()
    values = [await asyncio.to_thread(results.get, timeout=60) for _ in processes]
    for process in processes:
        process.join()
    return values


async def test_confirmation_replayed_at_other_worker_or_after_restart_is_rejected(new_guard, app, call_tool):
    first, second = new_guard(**CONFIRM_POLICY), new_guard(**CONFIRM_POLICY)
    acceptance = build_acceptance(await call_tool(first))
    assert (await call_tool(second, acceptance)).result == {"resultType": "complete"}
    for guard in first, new_guard(**CONFIRM_POLICY):
        assert (await call_tool(guard, acceptance)).status_and_reason[1] == "confirmation_used"
    assert len(app.calls) == 1


@pytest.mark.parametrize("mode", ["default", "memory", "unwritable"])
async def test_confirmation_sent_to_forked_workers_runs_at_most_once(new_guard, app, call_tool, request, mode):
    if mode == "unwritable":
        request.getfixturevalue("unwritable_directory")
    guard = new_guard(**CONFIRM_POLICY, store="memory" if mode == "memory" else None)
    acceptance = build_acceptance(await call_tool(guard))

    async def send_acceptance():
        await call_tool(guard, acceptance)
        return len(app.calls)

    assert sum(await run_in_forks(3, send_acceptance)) + await send_acceptance() == 1


async def test_confirmation_with_secret_replayed_on_other_machine_prompts_again(
    new_guard, app, call_tool, use_secrets, monkeypatch, tmp_path
):
    use_secrets("s" * 32)
    guard = new_guard(**CONFIRM_POLICY)
    acceptance = build_acceptance(await call_tool(guard))
    await call_tool(guard, acceptance)
    monkeypatch.setenv("MCPGUARD_STATE_DIR", str(tmp_path))
    assert (await call_tool(new_guard(**CONFIRM_POLICY), acceptance)).result["resultType"] == "input_required"
    assert len(app.calls) == 1


async def test_deleted_directory_is_restored_with_same_secret_and_no_replay(new_guard, app, call_tool, state_directory):
    first, second = new_guard(**CONFIRM_POLICY), new_guard(**CONFIRM_POLICY)
    acceptance = build_acceptance(await call_tool(first))
    await call_tool(first, acceptance)
    shutil.rmtree(state_directory)
    prompt = await call_tool(second, acceptance)
    assert len(app.calls) == 1
    await call_tool(new_guard(**CONFIRM_POLICY), build_acceptance(prompt))
    assert len(app.calls) == 2


async def test_request_state_without_secret_is_bound_on_every_worker(new_guard, app, call_tool):
    app.handler = lambda call: {"resultType": "input_required", "requestState": "private"}
    retry = {"requestState": (await call_tool(new_guard())).result["requestState"]}
    assert (await call_tool(new_guard(), retry, sub="bob")).status_and_reason[1] == "invalid_request_state"
    assert len(app.calls) == 1
    await call_tool(new_guard(), retry)
    assert app.calls[1].params["requestState"] == "private"


async def test_handle_without_secret_opens_on_other_worker(new_guard, app, call_tool):
    guard = new_guard()
    await call_tool(guard)

    async def create_handle():
        app.handler = lambda call: {"handle": seal_handle("7")}
        return (await call_tool(guard)).result["handle"]

    [handle] = await run_in_forks(1, create_handle)
    app.handler = lambda call: {"value": open_handle(handle)}
    assert (await call_tool(guard)).result["value"] == "7"


@pytest.mark.parametrize("store", [None, "sqlite:///{}/store.db"])
async def test_limit_across_forked_workers_is_exact(new_guard, call_tool, tmp_path, store):
    guard = new_guard(limits=[{"rate": "100/hour"}], store=store and store.format(tmp_path))
    await call_tool(guard)

    async def count_allowed():
        return [(await call_tool(guard)).status for _ in range(60)].count(200)

    assert sum(await run_in_forks(3, count_allowed)) == 99


async def test_limit_in_full_set_evicts_lowest_count(new_guard, call_tool, monkeypatch):
    monkeypatch.setattr("mcpguard.ratelimit.file.SET_COUNT", 1)
    guard = new_guard(limits=LIMITS)
    for subject in ["alice"] * 3 + [f"user {number}" for number in range(40)]:
        assert (await call_tool(guard, sub=subject)).status == 200
    assert (await call_tool(new_guard(limits=LIMITS), sub="alice")).status == 429


async def test_limit_of_other_resource_is_separate(new_guard, call_tool):
    for resource in RESOURCE, f"{RESOURCE}2":
        guard = new_guard(limits=LIMITS, resource=resource)
        assert [(await call_tool(guard, aud=resource)).status for _ in range(4)] == [200, 200, 200, 429]


async def test_invalidate_in_other_process_takes_effect_at_once(new_guard, app, issuer):
    app.handler = lambda call: {"tools": [], "ttlMs": 60_000}
    guard, token = new_guard(), issuer.create_token()
    for _ in range(2):
        await send_rpc(guard, "tools/list", token=token)
    assert len(app.calls) == 1
    await run_in_forks(1, lambda: new_guard().invalidate("tools/list"))
    await send_rpc(guard, "tools/list", token=token)
    assert len(app.calls) == 2


async def test_delete_entry_reaches_other_backend():
    first, second = (LocalStore(StateDirectory("a"), None).create_cache_backend(100_000) for _ in range(2))
    for key in b"a", b"b":
        await put_entry(first, key, key, tags=(0, 65535))
    await second.delete_entry(b"a")
    assert [await get_entry_value(first, key) for key in (b"a", b"b")] == [None, b"b"]


async def test_invalidate_after_directory_deletion_reaches_new_process(state_directory):
    old = LocalStore(StateDirectory("a"), None).create_cache_backend(100_000)
    await put_entry(old, b"old", b"old", tags=(2,))
    shutil.rmtree(state_directory)
    new = LocalStore(StateDirectory("a"), None).create_cache_backend(100_000)
    assert await put_entry(new, b"new", b"new")
    await old.invalidate([1])
    assert [await new.get(b"new"), await old.get(b"old")] == [None, None]


async def test_directory_deletion_is_data_loss_for_process_that_never_opened_database(state_directory):
    store, started_at = LocalStore(StateDirectory("a"), None), time.time()
    store.directory.load_secret()
    shutil.rmtree(state_directory)
    assert await store.get_record_table("table", 1).get_last_data_loss_time() >= started_at


async def test_secret_created_concurrently_is_equal_in_all_processes():
    async def derive_key():
        return StateDirectory("a").load_secret().derive_keys("test")[0]

    assert len(set(await run_in_forks(4, derive_key))) == 1


async def test_state_files_are_private(new_guard, call_tool, state_directory):
    await call_tool(new_guard(**CONFIRM_POLICY, limits=LIMITS))
    paths = list(state_directory.rglob("*"))
    assert {"secret", "generations", "limits", "records.sqlite3"} <= {path.name for path in paths}
    assert not [path for path in paths if path.stat().st_mode & 0o077]


async def test_memory_store_writes_no_file(new_guard, call_tool, state_directory):
    await call_tool(new_guard(**CONFIRM_POLICY, limits=LIMITS, store="memory"))
    assert not list(state_directory.iterdir())


async def test_guard_without_writable_directory_serves_and_limits(new_guard, call_tool, unwritable_directory, caplog):
    guard = new_guard(limits=LIMITS)
    assert [(await call_tool(guard)).status for _ in range(4)] == [200, 200, 200, 429]
    assert caplog.text.count("No state directory is writable") == 1


@pytest.mark.parametrize("is_symlink", [False, True])
def test_directory_with_unwritable_home_uses_private_temporary_directory(monkeypatch, tmp_path, is_symlink):
    (tmp_path / "file").touch()
    (tmp_path / "shm").mkdir()
    monkeypatch.delenv("MCPGUARD_STATE_DIR")
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path / "file" / name)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("mcpguard.stores.local.directory._SHARED_MEMORY_DIRECTORY", tmp_path / "shm")
    name = f"mcpguard-{os.geteuid()}"
    if is_symlink:
        (tmp_path / name).symlink_to(tmp_path)
    assert StateDirectory("a").get_path().parent == (tmp_path / "shm" if is_symlink else tmp_path) / name


async def test_dpop_proof_replayed_at_other_worker_is_rejected(new_guard, app, issuer):
    token = issuer.create_token(**BINDING_CLAIMS)
    proof = create_proof(token)
    assert [(await send_dpop_request(new_guard(), token, proof)).status for _ in range(2)] == [200, 401]
    assert len(app.calls) == 1


async def test_dpop_proof_without_writable_directory_is_rejected(new_guard, app, issuer, unwritable_directory):
    response = await send_dpop_request(new_guard(), issuer.create_token(**BINDING_CLAIMS))
    assert response.status_and_reason == (503, "replay_check_failed")
    assert not app.calls
