import asyncio
import secrets
import shutil
import sys
import time

import anyio
import msgspec
import pytest
from starlette.applications import Starlette

from mcpguard import Guard, Policy, Principal
from mcpguard.asgi.lifespan import run_lifespan
from mcpguard.middleware import Authenticate
from mcpguard.stores import StoreError, StoreFull
from mcpguard.tokens import revocation, revocation_store
from tests.stores.tcp_proxy import TCPProxy
from tests.support.asgi import send_rpc
from tests.support.findings import run_command
from tests.support.ports import reserve_port
from tests.support.secret import FIRST_SECRET, SECOND_SECRET
from tests.support.servers import wait_until
from tests.support.serving import fetch_status

REVOKED = 401, "token_revoked"


@pytest.fixture
def fast_polling(monkeypatch):
    monkeypatch.setattr(revocation, "POLL_INTERVAL", 0.01)
    monkeypatch.setattr(revocation, "MAX_STALENESS", 0.02)


@pytest.fixture
async def new_guard(new_guard):
    guards = []
    yield lambda **settings: guards.append(new_guard(**settings)) or guards[-1]
    for guard in guards:
        await guard.services.resources.aclose()


def create_token(issuer, **claims):
    return issuer.create_token(**{"iat": int(time.time())} | claims)


async def get_status(guard, token):
    return (await send_rpc(guard, "ping", token=token)).status


async def run_revoke(*arguments):
    command = [sys.executable, "-m", "mcpguard", "revoke", *map(str, arguments)]
    process = await anyio.run_process(command, check=False)
    return process.returncode, (process.stdout + process.stderr).decode()


@pytest.mark.parametrize("store", [None, "sqlite", "redis"])
async def test_revocation_reaches_other_worker_and_survives_restart(
    new_guard, app, issuer, open_stream, store, tmp_path, request
):
    url = request.getfixturevalue("redis_server").url if store == "redis" else store and f"sqlite:///{tmp_path}/db"
    first, second = new_guard(store=url), new_guard(store=url)
    alice, bob = create_token(issuer), create_token(issuer, sub="bob")
    alice_stream, bob_stream = [await open_stream(second, token, {"toolsListChanged": True}) for token in (alice, bob)]

    await first.revoke_subject("alice")
    app.calls.clear()
    for guard in first, second, new_guard(store=url):
        await wait_until(lambda: alice_stream.complete)
        assert (await send_rpc(guard, "ping", token=alice)).status_and_reason == REVOKED
    assert not app.calls
    assert alice_stream.error["data"]["reason"] == "token_revoked" and not bob_stream.complete
    assert [await get_status(second, token) for token in (bob, create_token(issuer))] == [200, 200]


async def test_revocation_with_issuer_spares_other_issuers(new_guard, issuer, new_issuer, fast_polling):
    other_issuer = await new_issuer()
    guard = new_guard(issuers=[{"url": issuer.url}, {"url": other_issuer.url}])
    tokens = create_token(issuer), create_token(other_issuer)
    await guard.revoke_subject("alice", issuer.url)
    assert [await get_status(guard, token) for token in tokens] == [401, 200]
    await guard.revoke_subject("alice")
    assert [await get_status(guard, token) for token in tokens] == [401, 401]


async def test_revocation_rejects_api_key_unless_it_is_newer(new_guard, fast_polling):
    class APIKeys:
        prefix = "key_"

        async def verify(self, token):
            return Principal(issuer="keys", subject="alice", claims={"iat": time.time()} if token == "key_new" else {})

    guard = new_guard(verifiers=[APIKeys()])
    await guard.revoke_subject("alice")
    assert [await get_status(guard, key) for key in ("key_old", "key_new")] == [401, 200]


async def test_revocation_survives_replaced_secret(new_guard, issuer, use_secrets, fast_polling):
    token = create_token(issuer)
    use_secrets(FIRST_SECRET)
    await new_guard().revoke_subject("alice")
    use_secrets(SECOND_SECRET)
    assert await get_status(new_guard(), token) == 401


async def test_requests_do_not_read_store(guard, issuer, monkeypatch):
    monkeypatch.setattr(revocation, "POLL_INTERVAL", 100)
    monkeypatch.setattr(revocation, "MAX_STALENESS", 200)
    read_version, reads = revocation_store.RevocationStore.read_version, []
    monkeypatch.setattr(
        revocation_store.RevocationStore, "read_version", lambda self: reads.append(1) or read_version(self)
    )
    assert {await get_status(guard, create_token(issuer, sub=f"user{number}")) for number in range(20)} == {200}
    assert len(reads) == 1


async def test_idle_worker_learns_of_revocation_at_next_request(new_guard, issuer, fast_polling, monkeypatch):
    monkeypatch.setattr(revocation, "IDLE_POLL_COUNT", 1)
    worker, token = new_guard(), create_token(issuer)
    assert await get_status(worker, token) == 200
    await asyncio.sleep(0.2)
    await new_guard().revoke_subject("alice")
    assert await get_status(worker, token) == 401


async def test_store_outage_keeps_known_revocations_and_restores_them(
    new_guard, issuer, tmp_path, fast_polling, caplog
):
    directory = tmp_path / "store"
    guard, token = new_guard(store=f"sqlite:///{directory}/db"), create_token(issuer)
    await guard.revoke_subject("alice")
    assert await get_status(guard, token) == 401

    await guard.services.resources.aclose()
    shutil.rmtree(directory)
    directory.touch()
    assert [await get_status(guard, value) for value in (token, create_token(issuer, sub="bob"))] == [401, 200]
    assert "Cannot read the revocation list" in caplog.text
    with pytest.raises(StoreError):
        await guard.revoke_subject("bob")

    directory.unlink()
    restarted = Guard(guard.app, guard.policy)
    await wait_for_status(restarted, token, 401)
    await restarted.services.resources.aclose()


async def wait_for_status(guard, token, expected_status):
    async with asyncio.timeout(30):
        while await get_status(guard, token) != expected_status:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("worker_state", ["new", "idle"])
async def test_worker_not_polling_when_outage_began_fails_closed(
    new_guard, app, issuer, redis_server, fast_polling, monkeypatch, worker_state
):
    alice, bob = create_token(issuer), create_token(issuer, sub="bob")
    async with TCPProxy(redis_server.port) as proxy:
        worker = new_guard(store=proxy.url)
        if worker_state == "idle":
            assert await get_status(worker, alice) == 200
            await worker.services.resources.aclose()
            monkeypatch.setattr(revocation, "MAX_POLL_GAP", revocation.MAX_STALENESS)
        await new_guard(store=redis_server.url).revoke_subject("alice")
        proxy.target_port = reserve_port()
        app.calls.clear()
        for token in alice, bob:
            response = await send_rpc(worker, "ping", token=token)
            assert (response.status_and_reason, response.headers["retry-after"]) == ((503, "store_unavailable"), "1")
        assert not app.calls

        monkeypatch.setattr(revocation, "MAX_POLL_GAP", 60)
        proxy.target_port = redis_server.port
        await wait_for_status(worker, bob, 200)
        assert (await send_rpc(worker, "ping", token=alice)).status_and_reason == REVOKED


async def test_started_worker_without_requests_applies_revocations_during_outage(
    new_guard, issuer, redis_server, fast_polling, monkeypatch
):
    monkeypatch.setattr(revocation, "IDLE_POLL_COUNT", 1)
    monkeypatch.setattr(revocation, "IDLE_POLL_INTERVAL", 0.05)
    worker, alice = Guard(Starlette(), new_guard(store=redis_server.url).policy), create_token(issuer)
    async with run_lifespan(worker):
        await new_guard(store=redis_server.url).revoke_subject("alice")
        await wait_until(
            lambda: worker.services.resources.revocations.find_error(Principal(issuer="", subject="alice"))
        )
        redis_server.stop()
        assert [await get_status(worker, token) for token in (alice, create_token(issuer, sub="bob"))] == [401, 404]


async def test_serve_started_during_outage_is_not_ready_until_recovery(
    run_serve, policy_file, redis_server, live_server, app
):
    await live_server.serve(app, lifespan="off")
    redis_server.stop()
    server = await run_serve("--upstream", live_server.url, "--policy", policy_file(f'store = "{redis_server.url}"'))
    assert await fetch_status(f"{server.url}/readyz") == 503
    redis_server.start()
    async with asyncio.timeout(30):
        while await fetch_status(f"{server.url}/readyz") != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    redis_server.stop()
    assert await fetch_status(f"{server.url}/readyz") == 200


async def test_worker_with_event_loop_per_request_recovers_after_outage_at_start(new_guard, issuer, tmp_path):
    (directory := tmp_path / "store").touch()
    guard, token = new_guard(store=f"sqlite:///{directory}/db"), create_token(issuer)
    assert await asyncio.to_thread(asyncio.run, get_status(guard, token)) == 503
    directory.unlink()
    assert await asyncio.to_thread(asyncio.run, get_status(guard, token)) == 200


async def test_corrupt_list_fails_closed_and_is_not_overwritten(new_guard, app, issuer, fast_polling, caplog):
    guard = new_guard()
    await guard.revoke_subject("alice")
    table = guard.services.resources.store.get_record_table("revocations-v1", 2)
    assert await table.compare_and_swap("list", await table.get("list"), b"\xc1", 60)
    response = await send_rpc(new_guard(), "ping", token=create_token(issuer))
    assert response.status_and_reason == (503, "store_unavailable") and not app.calls
    assert "the revocation list is corrupt" in caplog.text
    with pytest.raises(StoreError, match="the revocation list is corrupt"):
        await guard.revoke_subject("bob")
    assert await table.get("list") == b"\xc1"


async def test_revoke_subject_with_constant_conflicts_raises_store_error(new_guard, issuer, fast_polling, monkeypatch):
    guard = new_guard(store="memory")
    table_type = type(guard.services.resources.store.get_record_table("revocations-v1", 2))
    compare_and_swap = table_type.compare_and_swap

    async def swap_after_other_writer(table, key, expected, new, ttl):
        await compare_and_swap(table, key, expected, msgspec.msgpack.encode({secrets.token_bytes(16): 1.0}), ttl)
        return await compare_and_swap(table, key, expected, new, ttl)

    with monkeypatch.context() as patch:
        patch.setattr(table_type, "compare_and_swap", swap_after_other_writer)
        with pytest.raises(StoreError, match="100 attempts to update the revocation list conflicted"):
            await guard.revoke_subject("alice")
    token = create_token(issuer)
    assert await get_status(guard, token) == 200
    await guard.revoke_subject("alice")
    assert await get_status(guard, token) == 401


async def test_full_list_evicts_only_old_revocations(guard, issuer, fast_polling, monkeypatch, clock):
    monkeypatch.setattr(revocation_store, "MAX_REVOCATIONS", 1)
    await guard.revoke_subject("alice")
    with pytest.raises(StoreFull):
        await guard.revoke_subject("bob")
    clock.shift(revocation_store.MIN_RETENTION + 1)
    await guard.revoke_subject("bob")
    assert [await get_status(guard, issuer.create_token(sub=name)) for name in ("alice", "bob")] == [200, 401]


async def test_revoke_command_revokes_and_clears(new_guard, issuer, policy_file):
    guard, token, path = new_guard(), issuer.create_token(), policy_file()
    assert await get_status(guard, token) == 200
    assert await run_revoke(path, "--subject", "alice") == (0, "Revoked every token issued to 'alice' so far.\n")
    await guard.services.resources.aclose()
    assert await get_status(guard, token) == 401

    assert (await run_revoke(path, "--subject", "alice", "--clear"))[0] == 0
    assert await get_status(new_guard(), token) == 200


async def test_revoke_command_without_reachable_server_reports_it(policy_file):
    status, output = await run_revoke(policy_file('store = "memory"'), "--subject", "alice")
    assert status == 1 and "another process cannot reach this store" in output


@pytest.mark.parametrize("arguments", [["revoke", "--subject", "alice"], ["grants"]])
@pytest.mark.parametrize("store", ["", 'store = "sqlite:///wrong/db"'])
async def test_command_with_unused_store_fails_and_creates_nothing(tmp_path, monkeypatch, store, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MCPGUARD_STATE_DIR", "wrong")
    path = tmp_path / "policy.toml"
    path.write_text(f'resource = "http://127.0.0.1:8000/mcp"\n{store}\n[broker]\nupstream = "development"')
    for _ in range(2):
        result = await run_command(*arguments, path)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "No guard for http://127.0.0.1:8000/mcp has used" in result.stderr
        assert str(tmp_path / "wrong") in result.stderr
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("middleware", [Guard, Authenticate])
@pytest.mark.parametrize("store", ["", 'store = "sqlite:///db"'])
async def test_revoke_command_requires_started_guard_for_same_resource(
    app, policy_file, tmp_path, monkeypatch, fast_polling, store, middleware
):
    monkeypatch.chdir(tmp_path)
    async with run_lifespan(middleware(app, Policy.load(policy_file(store)))):
        result = await run_command("revoke", policy_file(store), "--subject", "alice", "--clear")
        assert result.exit_code == 1 and "No revocation has the subject" in result.stderr
        result = await run_command("revoke", policy_file(store), "--subject", "alice")
        assert (result.exit_code, result.stderr) == (0, "")
        result = await run_command("revoke", policy_file(store, resource="https://other.example/mcp"), "--subject", "a")
        assert result.exit_code == 1 and "No guard for" in result.stderr


async def test_revoke_command_after_deletion_of_state_directory_succeeds(
    new_guard, issuer, policy_file, state_directory, fast_polling
):
    guard, token = new_guard(), create_token(issuer)
    assert await get_status(guard, token) == 200
    await guard.services.resources.aclose()
    shutil.rmtree(state_directory)
    assert await get_status(guard, token) == 200
    assert (await run_command("revoke", policy_file(), "--subject", "alice")).exit_code == 0
    assert await get_status(guard, token) == 401


@pytest.mark.parametrize(("subject", "expects_warning"), [("alice@example.com", True), ("client:nightly", False)])
async def test_revoke_command_with_subject_unknown_to_broker_warns(
    app, tmp_path, monkeypatch, subject, expects_warning
):
    monkeypatch.setenv("NIGHTLY_SECRET", FIRST_SECRET)
    path = tmp_path / "policy.toml"
    path.write_text(
        'resource = "http://127.0.0.1:8000/mcp"\n[broker]\nupstream = "development"\n'
        'clients = [{id = "nightly", secret_env = "NIGHTLY_SECRET", grant_types = ["client_credentials"]}]'
    )
    async with run_lifespan(Guard(app, path)):
        pass
    status, output = await run_revoke(path, "--subject", subject)
    assert (status, "no broker grant has the subject" in output) == (0, expects_warning)


async def test_audit_record_for_revoked_token_has_identity(new_guard, app, issuer, fast_polling, caplog):
    guard, token = new_guard(audit=True), create_token(issuer, client_id="notes")
    await guard.revoke_subject("alice")
    assert (await send_rpc(guard, "ping", token=token)).status_and_reason == REVOKED and not app.calls
    [fields] = [record.audit for record in caplog.records if record.name == "mcpguard.audit"]
    assert (fields["issuer"], fields["subject"], fields["client"]) == (issuer.url, "alice", "notes")
