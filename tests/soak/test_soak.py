"""Three replicas under load, while their store fails in an order that `SOAK_SEED` selects.

The test runs one cycle of all faults. With `SOAK_SECONDS`, it repeats the cycle for that long, and also reports latency
and memory. The seed determines the faults and each user's actions, but not how they interleave.
"""

import asyncio
import contextlib
import functools
import os
import random
import sys
import time

import pytest

from tests.broker.fakes import PROVIDER_SECRET, SECRET, Browser
from tests.soak.deployment import RATE_LIMIT, LoadBalancer, Upstream, build_policy, encode_request, post_request
from tests.soak.faults import RECOVERY_TIMEOUT, FaultyRedis, FaultySQLite
from tests.soak.hostile_user import HostileUser
from tests.soak.report import Report
from tests.soak.users import User
from tests.support.ports import reserve_port
from tests.support.redis_nodes import PASSWORD, start_redis_node
from tests.support.servers import wait_until

SEED = os.environ.get("SOAK_SEED", "0")
DURATION = float(os.environ.get("SOAK_SECONDS", "0"))
HEALTHY_PHASE_DURATION = 10 if DURATION else 1
REPLICA_COUNT = 3
USER_COUNT = 10


def create_rng(purpose):
    return random.Random(f"{SEED} {purpose}")


class Scenario:
    def __init__(self, store, replicas, port, issuer):
        self.report = Report(replicas)
        self._store, self._replicas, self._port, self._issuer = store, replicas, port, issuer
        self._resource = f"http://127.0.0.1:{port}/mcp"
        self._rng = create_rng("faults")
        self._browsers = contextlib.AsyncExitStack()

    async def run(self):
        async with self._browsers, asyncio.TaskGroup() as tasks:
            names = [f"user{index}" for index in range(USER_COUNT)]
            users = [User(name, *self._connect_user(name), self.report, create_rng(name)) for name in names]
            for user in users:
                await user.start()
            (http, _), token, rng = self._connect_user("hostile"), self._create_token("hostile"), create_rng("hostile")
            hostile_user = HostileUser(http, self._resource, self._replicas[0].port, token, self.report, rng)
            hostile_task, stop_event = tasks.create_task(hostile_user.run()), asyncio.Event()
            user_tasks = [tasks.create_task(user.run_until(stop_event)) for user in users]
            await self._run_cycles(hostile_user)
            await hostile_user.has_sent_all_inputs.wait()
            stop_event.set()
            await asyncio.wait(user_tasks)
            hostile_task.cancel()
            self.report.phase = "final refresh"
            async with asyncio.timeout(RECOVERY_TIMEOUT):
                for user in users:
                    while not await user.refresh_tokens():  # noqa: ASYNC110
                        await asyncio.sleep(0.5)

    async def _run_cycles(self, hostile_user):
        http, _ = self._connect_user("burst")
        if DURATION:
            await hostile_user.fill_caches(REPLICA_COUNT)
            hostile_user.is_active.set()
        await asyncio.sleep(HEALTHY_PHASE_DURATION)
        deadline = time.monotonic() + DURATION
        while True:
            # Quiet phases alternate with the others, so that a change in the machine's speed affects all of them.
            await self._run_quiet_phase(hostile_user)
            await self._run_healthy_phase("hostile")
            for inject_fault in self._rng.sample(self._store.faults, len(self._store.faults)):
                self.report.phase = inject_fault.__name__
                await inject_fault()
                await wait_until(self._are_limits_shared, RECOVERY_TIMEOUT)
                await asyncio.sleep(1)
                self.report.counts["faults"] += 1
                self.report.phase = "burst"
                await self._check_rate_limit(http)
            if time.monotonic() >= deadline:
                break
        if DURATION:
            await self._run_quiet_phase(hostile_user)

    async def _run_quiet_phase(self, hostile_user):
        hostile_user.is_active.clear()
        await self._run_healthy_phase("quiet")
        self.report.sample_memory()
        hostile_user.is_active.set()

    async def _run_healthy_phase(self, phase):
        self.report.phase = phase
        await asyncio.sleep(HEALTHY_PHASE_DURATION)

    def _are_limits_shared(self):
        outputs = [replica.output for replica in self._replicas]
        return all(text.count("Rate limits fall back") == text.count("Rate limits are shared") for text in outputs)

    async def _check_rate_limit(self, http):
        token = self._create_token(f"burst{self.report.counts['faults']}")
        request = encode_request("tools/call", name="limited")
        burst = [post_request(http, self._resource, token, request) for _ in range(3 * RATE_LIMIT)]
        admitted_count = [response.status for response in await asyncio.gather(*burst)].count(200)
        self.report.check_condition(admitted_count == RATE_LIMIT, f"limit of {RATE_LIMIT} admitted {admitted_count}")

    def _connect_user(self, name):
        """Return an HTTP client with its own connections and cookies, and the URL of the MCP endpoint."""
        transport = LoadBalancer(self._port, [replica.port for replica in self._replicas], create_rng(f"{name} routes"))
        browser = Browser(transport=transport, timeout=RECOVERY_TIMEOUT)
        self._browsers.push_async_callback(browser.aclose)
        return browser, self._resource

    def _create_token(self, subject):
        return self._issuer.create_token(aud=self._resource, sub=subject, exp=int(time.time() + DURATION) + 3600)


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and prlimit")
@pytest.mark.parametrize("store_type", ["redis", "sqlite"])
@pytest.mark.timeout(DURATION + 300)
async def test_replicas_under_store_faults_and_hostile_input_stay_correct(
    run_program, run_serve, start_oidc, issuer, live_server, tmp_path, capsys, store_type
):
    replicas = []
    if store_type == "sqlite":
        store = FaultySQLite(tmp_path / "store.db", replicas)
    else:
        store = await FaultyRedis.start(functools.partial(start_redis_node, run_program, tmp_path))
    upstream, provider, port = Upstream(), start_oidc(), reserve_port()
    await live_server.serve(upstream, lifespan="off")
    resource = f"http://127.0.0.1:{port}/mcp"
    provider.add_client("broker", secret=PROVIDER_SECRET, redirect_uris=[f"{resource}/oauth/callback"])
    policy = tmp_path / "policy.toml"
    urls = {"resource": resource, "issuer": issuer.url, "provider": provider.url}
    policy.write_text(build_policy(store_settings=store.policy_settings, **urls))
    env = {"MCPGUARD_SECRET": SECRET, "PROVIDER_SECRET": PROVIDER_SECRET, "REDIS_PASSWORD": PASSWORD}
    replicas += await asyncio.gather(
        *(run_serve("--upstream", live_server.url, "--policy", policy, env=env) for _ in range(REPLICA_COUNT))
    )

    scenario = Scenario(store, replicas, port, issuer)
    await scenario.run()

    report = scenario.report
    report.counts["confirmed deletions"] = len(upstream.deletion_counts)
    report.counts["unread downloads"] = upstream.download_count
    for count in upstream.deletion_counts.values():
        report.check_condition(count == 1, "confirmation accepted twice")
    if DURATION:
        with capsys.disabled():
            print(f"\nSeed: {SEED}", report.format_outcomes(), report.format_measurements(), sep="\n\n")
    assert not report.violations, report.format_outcomes()
    required_outcomes = "cache hits", "edits", "confirmed deletions", "codes sent twice", "unread downloads"
    assert all(report.counts[name] for name in required_outcomes), report.format_outcomes()
    assert not any("Traceback" in replica.output for replica in replicas)
