"""Make the release in the working directory write each stored format. `generate.py` runs this module."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import aclosing, contextmanager
from pathlib import Path
from unittest import mock
from urllib.parse import urlencode

import httpx2
import jwt
import time_machine

import mcpguard
from mcpguard.client import Browser, CachingTransport
from tests.compatibility import deployment
from tests.compatibility.deployment import BrokerClient, MockNetwork, fetch_result, send_request
from tests.compatibility.snapshots import SNAPSHOT_NAMES, dump_store, format_json

BROWSER_PORT = 18765


@contextmanager
def create_store(backend, name):
    """Yield the URL of an empty store."""
    if backend == "sqlite":
        yield f"sqlite:///{name}.db"
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if "Ready to accept connections" in line)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


async def record_sealed_values():
    async with deployment.connect_guard(deployment.create_guard()) as http:
        initialized = await send_request(http, "initialize", is_legacy=True)
        task = await fetch_result(http, "tools/call", {"name": "start_task"}, is_legacy=True)
        state = await fetch_result(http, "tools/call", {"name": "request_input", "arguments": {"b": 1, "a": [2]}})
        handle = await fetch_result(http, "tools/call", {"name": "seal_handle"})
    return {
        "session_id": initialized.headers["mcp-session-id"],
        "task_id": task["task"]["taskId"],
        "request_state": state["requestState"],
        "handle": handle["handle"],
    }


async def record_cached_results(http, invalidate, token):
    """Leave valid entries for `tools/list` and `resources/read`, and an invalidated one for `prompts/list`."""
    await fetch_result(http, "tools/list", token=token)
    await invalidate("tools/list")  # A valid entry then depends on a stored invalidation counter.
    await fetch_result(http, "tools/list", token=token)
    await fetch_result(http, "resources/read", deployment.READ_PARAMS, token=token, headers={"accept-language": "en"})
    await fetch_result(http, "prompts/list", token=token)
    await invalidate("prompts/list")


async def record_client_cache(store, token):
    cache = CachingTransport(httpx2.ASGITransport(deployment.create_mcp_app(ttl_ms=600_000, label="release")), store)
    async with httpx2.AsyncClient(transport=cache, base_url=deployment.REMOTE_RESOURCE) as http:
        await record_cached_results(http, lambda method: cache.invalidate(deployment.REMOTE_RESOURCE, method), token)


async def record_confirmations(http):
    async def fetch_state(params):
        return (await fetch_result(http, "tools/call", params))["requestState"]

    unused, used = [await fetch_state(deployment.DELETE_PARAMS) for _ in range(2)]
    await fetch_result(http, "tools/call", deployment.add_confirmation(deployment.DELETE_PARAMS, used))
    params = {"name": "confirm_and_request_input"}
    accepted = await fetch_state(deployment.add_confirmation(params, await fetch_state(params)))
    return {"unused": unused, "used": used, "accepted": accepted}


async def record_guard(store, token, *, has_secret):
    guard = deployment.create_guard(store, has_secret=has_secret, ttl_ms=600_000, label="release")
    values = {"dpop_headers": deployment.create_dpop_headers()}
    async with deployment.connect_guard(guard) as http:
        await fetch_result(http, "tools/call", {"name": "echo"}, headers=values["dpop_headers"])
        await record_cached_results(http, guard.invalidate, token)
        for name in deployment.RATE_LIMITED_TOOLS * deployment.RATE_LIMIT:
            await fetch_result(http, "tools/call", {"name": name})
        if has_secret:
            await fetch_result(http, "tools/call", {"name": "start_task"}, is_legacy=True)
            values["confirmations"] = await record_confirmations(http)
    return values


async def record_broker(http):
    metadata = {
        "client_name": "Released client",
        "redirect_uris": [deployment.CLIENT_REDIRECT_URI],
        "token_endpoint_auth_method": "client_secret_post",
    }
    client = BrokerClient(http, (await http.post("oauth/register", json=metadata)).json())
    values = {"registration": client.credentials, "jwks": (await http.get("oauth/jwks")).json()}
    values["consent_form"] = await client.fetch_consent_form()
    values["consent_page_cookies"] = dict(http.cookies)
    values["upstream_url"] = (await client.submit_consent(values["consent_form"])).headers["location"]
    values["login_cookies"] = dict(http.cookies)
    for user in "alice", "bob", "carol":
        values[user] = await client.redeem_code(await client.fetch_code(user))
    values["used_refresh_token"] = values["alice"]["refresh_token"]
    values["alice"] = await client.refresh_token(values["used_refresh_token"])
    values["code"] = await client.fetch_code("dave")
    return values


async def record_web_logins(logins):
    async with deployment.create_web_client(logins) as browser:
        for user in "alice", "carol":
            url = (await browser.get("/login", params={"user": user})).headers["location"]
            (await browser.get("/callback", params=deployment.create_callback_query(url, user))).raise_for_status()
        url = (await browser.get("/login", params={"user": "dave"})).headers["location"]
        return {"authorization_url": url, "cookies": dict(browser.cookies)}


async def record_logins(network, store):
    """Return the values and a snapshot, taken while carol's broker grant and web session are being refreshed."""
    async with (
        deployment.connect_guard(deployment.create_broker(store)) as http,
        aclosing(deployment.create_web_login(network, store)) as logins,
        asyncio.timeout(60),
        asyncio.TaskGroup() as tasks,
    ):
        broker = await record_broker(http)
        web = await record_web_logins(logins)
        network.requests.clear()
        network.rejected_tokens.add("access-carol")
        network.token_endpoint_enabled.clear()
        tasks.create_task(BrokerClient(http, broker["registration"]).refresh_token(broker["carol"]["refresh_token"]))
        tasks.create_task(deployment.fetch_accepted_token(network, logins.auth(deployment.REMOTE_RESOURCE, "carol")))
        while len(network.get_requests("/token")) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        snapshot = dump_store(store)
        network.token_endpoint_enabled.set()
    return {"broker": broker, "web": web}, snapshot


async def record_token_files(network, directory):
    lock_names = {}

    def record_lock_names():
        lock_names.update({path.name.partition("-")[0]: path.name for path in directory.glob("*.lock")})

    async def open_browser(url):
        record_lock_names()
        _, writer = await asyncio.open_connection("127.0.0.1", BROWSER_PORT)
        query = urlencode(deployment.create_callback_query(url, "alice"))
        writer.write(f"GET /callback?{query} HTTP/1.1\r\n\r\n".encode())
        writer.close()

    login = Browser(open=open_browser, redirect_uri=f"http://127.0.0.1:{BROWSER_PORT}/callback")
    await deployment.create_oauth(network, directory, login).login()
    [session_path] = directory.glob("session-*.json")
    lock_names["session"] = session_path.with_suffix(".lock").name
    dpop_jwk = jwt.get_unverified_header(network.get_requests("/token")[-1].headers["dpop"])["jwk"]
    await deployment.create_service_oauth(network, directory).login()
    for path in directory.glob("*.lock"):
        path.unlink()
    return {
        "redirect_uri": f"http://127.0.0.1:{BROWSER_PORT}/callback",
        "session_file": session_path.name,
        "lock_files": lock_names,
        "dpop_jwk": dpop_jwk,
    }


async def record_fixtures(output_directory):
    network = MockNetwork()
    token = deployment.create_access_token()
    values = {"time": int(time.time()), "access_token": token, "stores": {}}
    with network.patch_httpx():
        with mock.patch.dict(os.environ, deployment.create_environment()):
            values["sealed"] = await record_sealed_values()
            values["token_files"] = await record_token_files(network, output_directory / "tokens")
        for (backend, has_secret), name in SNAPSHOT_NAMES.items():
            environment = deployment.create_environment(has_secret=has_secret)
            with create_store(backend, name) as store, mock.patch.dict(os.environ, environment):
                store_values = await record_guard(store, token, has_secret=has_secret)
                await record_client_cache(store, token)
                login_values, snapshot = await record_logins(network, store) if has_secret else ({}, dump_store(store))
            values["stores"][name] = store_values | login_values
            (output_directory / name).write_text(snapshot)
    (output_directory / "values.json").write_text(format_json(values))


def main():
    if not Path(mcpguard.__file__).is_relative_to(Path.cwd()):
        sys.exit(f"mcpguard was imported from {mcpguard.__file__}, not from the release in {Path.cwd()}")
    output_directory = Path(sys.argv[1])
    output_directory.mkdir()
    # Redis keeps the real clock, and a DPoP proof is accepted only if it is dated well after the start of Redis.
    with time_machine.travel(int(time.time()) + 3600, tick=False):
        asyncio.run(record_fixtures(output_directory))


if __name__ == "__main__":
    main()
