import asyncio
import subprocess
import sys
import time

import pytest
from starlette.responses import RedirectResponse, Response

from tests.support.asgi import send_rpc
from tests.support.issuer import get_rsa_key
from tests.support.servers import wait_until

OAUTH_METADATA_PATH, OPENID_METADATA_PATH = (
    "/.well-known/oauth-authorization-server",
    "/.well-known/openid-configuration",
)


@pytest.fixture
def get_status(guard):
    async def get_status(token):
        return (await send_rpc(guard, "ping", token=token)).status

    return get_status


@pytest.mark.parametrize("metadata_index", range(3))
async def test_discovery_tries_urls_in_specification_order(new_guard, issuer, metadata_index):
    url, paths = (
        f"{issuer.url}/tenant",
        [f"{OAUTH_METADATA_PATH}/tenant", f"{OPENID_METADATA_PATH}/tenant", f"/tenant{OPENID_METADATA_PATH}"],
    )
    issuer.documents[paths[metadata_index]] = {"issuer": url, "jwks_uri": f"{issuer.url}/jwks"}
    assert (await send_rpc(new_guard(issuers=[{"url": url}]), "ping", token=issuer.create_token(iss=url))).status == 200
    assert issuer.requests == [*paths[: metadata_index + 1], "/jwks"]


async def test_jwks_url_setting_skips_discovery(new_guard, issuer):
    guard = new_guard(issuers=[{"url": "https://id.example.com", "jwks_url": f"{issuer.url}/jwks"}])
    assert (await send_rpc(guard, "ping", token=issuer.create_token(iss="https://id.example.com"))).status == 200
    assert issuer.requests == ["/jwks"]


@pytest.mark.parametrize(
    ("break_issuer", "expected_log"),
    [
        (lambda issuer: issuer.documents[OAUTH_METADATA_PATH].update(issuer=issuer.url + "/"), "names the issuer"),
        (
            lambda issuer: issuer.documents[OAUTH_METADATA_PATH].update(jwks_uri="http://keys.invalid/jwks"),
            "must use https",
        ),
        (lambda issuer: issuer.documents[OAUTH_METADATA_PATH].pop("jwks_uri"), "no jwks_uri"),
        (lambda issuer: issuer.documents.update({"/jwks": {"keys": "none"}}), "Expected `array`"),
        (lambda issuer: issuer.documents.update({"/jwks": Response("<html>")}), "not a JSON object"),
        (lambda issuer: issuer.documents.update({"/jwks": {"keys": issuer.keys, "pad": "x" * 2**20}}), "is over"),
        (
            lambda issuer: issuer.documents.update(
                {"/jwks": RedirectResponse("/moved"), "/moved": {"keys": issuer.keys}}
            ),
            "307",
        ),
        (lambda issuer: setattr(issuer, "down", True), "503"),
    ],
)
async def test_jwks_issuer_failure_returns_503_without_challenge(
    guard, app, issuer, caplog, break_issuer, expected_log
):
    break_issuer(issuer)
    reply = await send_rpc(guard, "ping", token=issuer.create_token())
    assert reply.status_and_reason == (503, "issuer_unreachable")
    assert int(reply.headers["retry-after"]) > 0
    assert "www-authenticate" not in reply.headers
    assert expected_log in caplog.text
    assert not app.calls


async def test_jwks_initial_outage_backs_off_and_recovers(get_status, issuer, clock):
    issuer.down = True
    assert [await get_status(issuer.create_token()) for _ in range(5)] == [503] * 5
    assert issuer.requests == [OAUTH_METADATA_PATH, OPENID_METADATA_PATH]
    issuer.down = False
    clock.shift(6)
    assert await get_status(issuer.create_token()) == 200


async def test_jwks_shared_fetch_survives_cancellation_of_first_waiter(guard, get_status, issuer):
    issuer.gate.clear()
    first, *others = [asyncio.create_task(get_status(issuer.create_token())) for _ in range(20)]
    await wait_until(lambda: issuer.requests)
    first.cancel()
    assert (await send_rpc(guard, "ping")).status == 401, "other requests must not wait for the fetch"
    issuer.gate.set()
    assert await asyncio.gather(*others) == [200] * 19
    assert issuer.requests == [OAUTH_METADATA_PATH, "/jwks"]


async def test_jwks_unknown_kid_triggers_rate_limited_refetch(get_status, issuer, clock):
    assert await get_status(issuer.create_token()) == 200
    issuer.rotate_key("second")
    assert await asyncio.gather(*(get_status(issuer.create_token()) for _ in range(5))) == [200] * 5
    assert issuer.requests.count("/jwks") == 2
    clock.shift(6)
    assert {await get_status(issuer.create_token(headers={"kid": f"unknown {n}"})) for n in range(20)} == {401}
    assert issuer.requests.count("/jwks") == 3
    clock.shift(6)
    issuer.rotate_key("third")
    assert await get_status(issuer.create_token()) == 200


async def test_jwks_unknown_kid_flood_does_not_block_rotated_key(guard, issuer, time_machine):
    async def get_status(token, address):
        return (await send_rpc(guard, "ping", token=token, client=(address, 1))).status

    time_machine.move_to(time.time(), tick=False)
    unknown_kid_token = issuer.create_token(headers={"kid": "unknown"})
    assert await get_status(unknown_kid_token, "2001:db8::1") == 401
    issuer.rotate_key("second")
    time_machine.shift(4.9)
    issuer.requests.clear()
    assert await get_status(unknown_kid_token, "2001:db8::2") == 401 and not issuer.requests
    assert await asyncio.gather(*(get_status(issuer.create_token(), f"192.0.2.{n}") for n in range(5))) == [200] * 5
    assert issuer.requests == ["/jwks"]


async def test_jwks_keys_after_first_hundred_are_ignored(get_status, issuer):
    issuer.keys[:0] = [{}] * 100
    assert await get_status(issuer.create_token()) == 401


async def test_jwks_changed_uri_is_rediscovered(get_status, issuer, clock):
    assert await get_status(issuer.create_token()) == 200
    issuer.documents[OAUTH_METADATA_PATH]["jwks_uri"] = f"{issuer.url}/moved"
    issuer.documents["/moved"] = issuer.documents.pop("/jwks")
    issuer.rotate_key("second")
    assert await get_status(issuer.create_token()) == 503
    clock.shift(6)
    assert await get_status(issuer.create_token()) == 200


async def test_jwks_cached_keys_are_used_for_six_hours_of_outage(get_status, issuer, clock):
    long_expiry = {"exp": time.time() + 86400}
    cached_token = issuer.create_token(**long_expiry)
    assert await get_status(cached_token) == 200
    issuer.down = True
    clock.shift(5.9 * 3600)
    assert (await get_status(cached_token), await get_status(issuer.create_token(**long_expiry))) == (200, 200)
    assert await get_status(issuer.create_token(headers={"kid": "unknown"}, **long_expiry)) == 503
    clock.shift(0.1 * 3600 - 3)
    assert await get_status(issuer.create_token(headers={"kid": "unknown"}, **long_expiry)) == 503
    clock.shift(3)
    assert await get_status(cached_token) == 503


async def test_jwks_unresponsive_issuer_does_not_block_requests(get_status, issuer, clock):
    assert await get_status(issuer.create_token()) == 200
    issuer.gate.clear()
    clock.shift(301)
    assert await get_status(issuer.create_token()) == 200
    issuer.gate.set()


async def test_cached_token_is_rejected_after_expiry(get_status, issuer, clock):
    token = issuer.create_token(exp=time.time() + 60)
    assert await get_status(token) == 200
    clock.shift(71)
    assert await get_status(token) == 401


async def test_cached_token_is_rejected_after_key_removal(get_status, issuer, clock):
    token = issuer.create_token()
    assert await get_status(token) == 200
    issuer.keys.clear()
    clock.shift(301)
    assert await get_status(token) == 401


async def test_cached_token_is_rejected_once_refetch_detects_key_removal(get_status, issuer, clock):
    old_token = issuer.create_token()
    assert await get_status(old_token) == 200
    issuer.rotate_key("between")
    assert await get_status(issuer.create_token()) == 200, "this refetch still finds the old key"
    clock.shift(6)
    issuer.keys.clear()
    issuer.rotate_key("second")
    assert (await get_status(issuer.create_token()), await get_status(old_token)) == (200, 401)


async def test_jwks_forged_token_with_known_kid_does_not_wait_for_refetch(guard, app, issuer):
    for _ in range(2):
        assert (
            await send_rpc(guard, "ping", token=issuer.create_token(key=get_rsa_key("untrusted")))
        ).status_and_reason == (401, "bad_signature")
    assert issuer.requests.count("/jwks") == 2 and not app.calls


FIRST_FETCH_PROGRAM = """
import asyncio, sys, threading

class ImportRecorder:
    def find_spec(self, name, path, target=None):
        if name in ("httpx2", "jwt"):
            print(name, "main" if threading.current_thread() is threading.main_thread() else "worker")

sys.meta_path.insert(0, ImportRecorder())

from mcpguard.oauth.http import create_http_client
from mcpguard.tokens.jwks import KeySet

assert asyncio.run(KeySet(sys.argv[1], None, create_http_client).get_keys())
"""


async def test_jwks_first_fetch_imports_httpx2_and_pyjwt_in_worker_thread(issuer):
    command = [sys.executable, "-c", FIRST_FETCH_PROGRAM, issuer.url]
    output = await asyncio.to_thread(subprocess.check_output, command, text=True)
    assert output.splitlines() == ["httpx2 worker", "jwt worker"]


async def test_metadata_url_appended_to_issuer_path_is_discovered(new_guard, issuer):
    url = f"{issuer.url}/o"
    issuer.documents[f"/o{OAUTH_METADATA_PATH}"] = issuer.documents.pop(OAUTH_METADATA_PATH) | {"issuer": url}
    reply = await send_rpc(new_guard(issuers=[{"url": url}]), "ping", token=issuer.create_token(iss=url))
    assert reply.status == 200
