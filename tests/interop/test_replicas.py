"""Three `mcpguard serve` replicas behind round-robin nginx, with one Redis and a real identity provider."""

import asyncio
import collections
import itertools
import re
from types import SimpleNamespace

import httpx2
import pytest
from starlette.responses import JSONResponse

from mcpguard.stores.base import MAX_GENERATION_LAG
from tests.broker.fakes import SECRET, Browser, Client, parse_redirect_params, parse_success_response
from tests.support.asgi import CAPABILITIES_KEY, build_event_stream, build_notification, encode_event
from tests.support.ports import reserve_port
from tests.support.programs import ROOT
from tests.support.servers import wait_until
from tests.support.serving import post_rpc

POLICY = """
resource = "{resource}"
store = "{store}"
unmatched = "allow"
scopes = ["mcp"]
issuers = [{{url = "{issuer}"}}]
rules = [{{tools = ["admin"], scopes = ["admin"]}}, {{tools = ["delete"], confirm = "Delete it?"}}]
limits = [{{tools = ["limited"], rate = "4/hour"}}, {{tools = ["echo"], rate = "100000/minute"}}]

[broker]
upstream = "{provider}"
client_id = "broker"
client_secret_env = "PROVIDER_SECRET"
allow = true
scopes = {{mcp = true, admin = false}}
"""
ELICITATION_META = {CAPABILITIES_KEY: {"elicitation": {"form": {}}}}
NOTES = {"uri": "notes://mine"}


class UpstreamHandler:
    """The server behind the replicas. It trusts the identity headers and performs no checks."""

    def __init__(self):
        self.revision = 0
        self.call_counts = collections.Counter()

    def __call__(self, call):
        subject, name = call.headers.get("mcpguard-subject"), call.params.get("name")
        self.call_counts[name or call.method] += 1
        if call.method == "tools/list":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "admin")]
            return {"tools": tools, "ttlMs": 600_000, "cacheScope": "public"}
        if call.method == "resources/read":
            return {"contents": [NOTES | {"text": f"{subject} {self.revision}"}], "ttlMs": 600_000}
        if call.method == "tasks/get":
            return {"taskId": call.params["taskId"], "status": "working", "statusMessage": call.params["taskId"]}
        if name == "start":
            return {"resultType": "task", "taskId": f"task of {subject}", "status": "working"}
        if name == "edit":
            self.revision += 1
            completed = {"jsonrpc": "2.0", "id": call.id, "result": {}}
            return build_event_stream(
                [encode_event(build_notification("notifications/resources/updated", **NOTES)), encode_event(completed)]
            )
        if call.method == "tools/call":
            return {"subject": subject, "arguments": call.params.get("arguments")}
        return JSONResponse({"jsonrpc": "2.0", "id": call.id, "error": {"code": -32601, "message": "Unknown"}}, 404)


@pytest.fixture
async def cluster(run_serve, nginx, redis_server, oidc, issuer, live_server, app, tmp_path):
    server = app.handler = UpstreamHandler()
    await live_server.serve(app, lifespan="off")
    port = reserve_port()
    url = f"http://127.0.0.1:{port}"
    oidc.add_client("broker", secret="provider secret", redirect_uris=[f"{url}/mcp/oauth/callback"])
    policy = tmp_path / "policy.toml"
    policy.write_text(
        POLICY.format(resource=f"{url}/mcp", store=redis_server.url, issuer=issuer.url, provider=oidc.url)
    )
    env = {"MCPGUARD_SECRET": SECRET, "PROVIDER_SECRET": "provider secret"}
    replicas = await asyncio.gather(
        *(run_serve("--upstream", live_server.url, "--policy", policy, env=env) for _ in range(3))
    )
    ports = [port, *(replica.port for replica in replicas)]
    config = re.sub(r":800(\d)", lambda match: f":{ports[int(match[1])]}", (ROOT / "examples/nginx.conf").read_text())
    nginx(f"add_header X-Replica $upstream_addr always; {config}", port=port)

    def create_token(subject, scope="mcp"):
        return issuer.create_token(aud=f"{url}/mcp", sub=subject, scope=scope)

    return SimpleNamespace(url=url, replicas=replicas, server=server, create_token=create_token)


def get_replica_port(response):
    return int(response.headers["x-replica"].rpartition(":")[2])


def call_tool(cluster, token, name, **params):
    return post_rpc(cluster.url, "tools/call", {"name": name, **params}, token=token, meta=ELICITATION_META)


def build_acceptance(prompt):
    input_responses = {key: {"action": "accept"} for key in prompt.result["inputRequests"]}
    return {"requestState": prompt.result["requestState"], "inputResponses": input_responses}


async def read_notes(url, token):
    return (await post_rpc(url, "resources/read", NOTES, token=token)).result["contents"][0]["text"]


async def test_replicas_share_login_confirmation_task_limit_and_cache(cluster, oidc):
    replica_ports = []

    async def record_replica(response):
        if "x-replica" in response.headers:
            replica_ports.append(get_replica_port(response))

    oidc.log_in_as("alice")
    async with Browser(event_hooks={"response": [record_replica]}) as browser:
        client = await Client(browser, f"{cluster.url}/mcp").register()
        code = parse_redirect_params(await browser.follow_login(await client.request_authorization()))["code"]
        tokens = parse_success_response(await client.refresh(parse_success_response(await client.redeem_code(code))))
        alice, bob = tokens["access_token"], cluster.create_token("bob")
        assert len(set(replica_ports)) == 3 and all(
            previous != current for previous, current in itertools.pairwise(replica_ports)
        )

        prompt = await call_tool(cluster, alice, "delete")
        completed, replayed = [await call_tool(cluster, alice, "delete", **build_acceptance(prompt)) for _ in range(2)]
        assert len({get_replica_port(response) for response in (prompt, completed, replayed)}) == 3
        assert "alice" in completed.result["subject"] and replayed.status_and_reason == (200, "confirmation_used")
        assert cluster.server.call_counts["delete"] == 1

        task = {"taskId": (await call_tool(cluster, alice, "start")).result["taskId"]}
        polls = [await post_rpc(cluster.url, "tasks/get", task, token=alice) for _ in range(3)]
        assert len(set(map(get_replica_port, polls))) == 3
        assert {poll.result["statusMessage"] for poll in polls} == {f"task of {completed.result['subject']}"}
        for _ in range(3):
            assert (await post_rpc(cluster.url, "tasks/get", task, token=bob)).error["data"]["reason"] == "unknown_task"

        assert [(await call_tool(cluster, bob, "limited")).status for _ in range(6)] == [200] * 4 + [429] * 2

        # The earlier calls were not published, so each replica stores results only some time after its first one.
        for _ in range(3):
            await read_notes(cluster.url, alice)
        await asyncio.sleep(MAX_GENERATION_LAG)
        cluster.server.call_counts.clear()
        assert [await read_notes(cluster.url, bob) for _ in range(3)] == ["bob 0"] * 3
        assert cluster.server.call_counts["resources/read"] == 1
        await call_tool(cluster, bob, "edit")
        assert [await read_notes(cluster.url, bob) for _ in range(3)] == ["bob 1"] * 3

        assert (await client.redeem_code(code)).json()["error"] == "invalid_grant"


class LoadGenerator:
    """Sends requests continuously and checks every response. Requests without one are added to `lost_requests`."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.request_count = 0
        self.lost_requests = []
        self.min_revision = 0

    async def wait_for_requests(self, requests=150):
        target_count = self.request_count + requests
        await wait_until(lambda: self.request_count >= target_count, timeout=60)

    async def run_user(self, name, is_admin):
        token = self.cluster.create_token(name, "mcp admin" if is_admin else "mcp")
        other_token = self.cluster.create_token(f"not {name}")
        task = {"taskId": (await call_tool(self.cluster, token, "start")).result["taskId"]}
        for index in itertools.count():
            min_revision, arguments = self.min_revision, {"marker": f"{name} {index}"}
            if response := await self._send_request(token, "resources/read", NOTES):
                subject, revision = response.result["contents"][0]["text"].split()
                assert subject == name and int(revision) >= min_revision
            if response := await self._send_request(token, "tools/call", {"name": "echo", "arguments": arguments}):
                assert response.result == {"subject": name, "arguments": arguments}
            if response := await self._send_request(token, "tools/list"):
                assert [tool["name"] for tool in response.result["tools"]] == ["echo", "admin"][: 1 + is_admin]
            if response := await self._send_request(token, "tools/call", {"name": "admin"}):
                assert response.status == (200 if is_admin else 403)
            if response := await self._send_request(token, "tasks/get", task):
                assert response.result["statusMessage"] == f"task of {name}"
            if response := await self._send_request(other_token, "tasks/get", task):
                assert response.error["data"]["reason"] == "unknown_task"

    async def _send_request(self, token, method, params=None):
        request_id = self.request_count = self.request_count + 1
        try:
            response = await post_rpc(self.cluster.url, method, params, id=request_id, token=token)
        except httpx2.RemoteProtocolError:  # The connection closed after the response headers were sent.
            self.lost_requests.append((request_id, None))
            return None
        if response.status == 502:
            self.lost_requests.append((request_id, get_replica_port(response)))
            return None
        assert response.messages[-1]["id"] == request_id
        return response


async def test_cluster_under_load_survives_replica_kill_and_redis_restart(cluster, redis_server, app):
    load, user_count, killed_replica, editor_token = (
        LoadGenerator(cluster),
        6,
        cluster.replicas[0],
        cluster.create_token("editor"),
    )

    async def can_confirm():
        prompt = await call_tool(cluster, editor_token, "delete")
        return (await call_tool(cluster, editor_token, "delete", **build_acceptance(prompt))).status == 200

    async with asyncio.TaskGroup() as group:
        user_tasks = [
            group.create_task(load.run_user(f"user{index}", is_admin=index % 2)) for index in range(user_count)
        ]
        await load.wait_for_requests()
        killed_replica.process.kill()
        killed_replica.process.wait()
        count_before_kill = load.request_count
        await load.wait_for_requests()

        await asyncio.to_thread(redis_server.stop)
        await load.wait_for_requests()
        assert not await can_confirm() and cluster.server.call_counts["delete"] == 0
        await call_tool(cluster, editor_token, "edit")  # Only one of the two remaining replicas sees the notification.
        await asyncio.to_thread(redis_server.start)
        async with asyncio.timeout(30):
            while not await can_confirm():  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        await asyncio.sleep(2)
        load.min_revision = 1
        await load.wait_for_requests()

        for task in user_tasks:
            task.cancel()

    await asyncio.sleep(0.2)  # The app finishes the cancelled requests.
    read_count = cluster.server.call_counts["resources/read"]
    for _ in range(10):
        await post_rpc(cluster.url, "resources/read", NOTES, token=editor_token)
    assert cluster.server.call_counts["resources/read"] - read_count <= 4  # Caching has resumed.
    assert len(load.lost_requests) <= user_count
    assert all(
        request_id <= count_before_kill and replica in (killed_replica.port, None)
        for request_id, replica in load.lost_requests
    )
    markers = [call.params["arguments"]["marker"] for call in app.calls if (call.params or {}).get("name") == "echo"]
    assert len(markers) == len(set(markers)) > 100
    assert not any("Traceback" in replica.output for replica in cluster.replicas)
