import asyncio
import os
import re
import signal
import socket
import subprocess
import sys

import anyio
import httpx2
import pytest
import websockets
from click.testing import CliRunner
from mcp.server import MCPServer
from mcp.server.caching import CacheHint
from mcp.server.subscriptions import InMemorySubscriptionBus, ToolsListChanged
from prometheus_client.parser import text_string_to_metric_families

from mcpguard.cli import main
from mcpguard.cli.serve.worker import _UpstreamMonitor
from tests.support.ports import reserve_port
from tests.support.programs import ROOT
from tests.support.servers import wait_until
from tests.support.serving import fetch_status, open_rpc_stream, post_rpc, read_audit_records

APP = "tests.cli.served_app:app"
WHOAMI = "tools/call", {"name": "whoami"}
LISTEN = "subscriptions/listen", {"notifications": {"toolsListChanged": True}}
ADMIN_SCOPE_POLICY = 'scopes = ["admin"]'


def get_result_text(response):
    return response.result["content"][0]["text"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def run_failing_serve(*arguments, cwd=ROOT):
    command = [sys.executable, "-m", "mcpguard", "serve", *arguments]
    process = await anyio.run_process(command, check=False, cwd=cwd, stderr=subprocess.STDOUT)
    assert process.returncode == 1
    return process.stdout.decode()


async def wait_for_workers(server, worker_count):
    """Wait until `worker_count` workers have started, and return the process ids of all started workers."""
    await wait_until(lambda: server.output.count("Application startup complete") >= worker_count, timeout=60)
    return [int(pid) for pid in re.findall(r"\[(\d+)\] Application startup complete", server.output)]


async def isolate_each_worker(workers):
    """Yield each worker while the others are suspended, so that it accepts every connection."""
    for worker in workers:
        others = set(workers) - {worker}
        for other in others:
            os.kill(other, signal.SIGSTOP)
        try:
            yield worker
        finally:
            for other in others:
                os.kill(other, signal.SIGCONT)


async def test_serve_app_listens_on_loopback_and_audits_to_stdout(run_serve, policy_file, issuer):
    server = await run_serve("tests.cli.served_app:create_app", "--factory", "--policy", policy_file("audit = true"))
    assert (await post_rpc(server.url, *WHOAMI)).status_and_reason == (401, "missing_token")
    public_headers = {"host": "mcp.example.com", "origin": "https://mcp.example.com"}
    assert get_result_text(
        await post_rpc(server.url, *WHOAMI, token=issuer.create_token(), headers=public_headers)
    ).startswith("alice ")
    assert [await fetch_status(server.url + path) for path in ("/healthz", "/readyz", "/a?key=hunter2")] == [
        200,
        200,
        401,
    ]
    assert (await post_rpc(server.url, *WHOAMI, path="/healthz")).status_and_reason == (401, "missing_token")
    # This raises EADDRINUSE if the server listens on all addresses.
    socket.create_server(("127.0.0.2", server.port)).close()
    await wait_until(lambda: len(read_audit_records(server)) == 4)
    assert [record["subject"] for record in read_audit_records(server)] == [None, "alice", None, None]
    assert "hunter2" not in server.output


async def test_serve_upstream_receives_credentials_and_determines_readiness(
    run_serve, policy_file, issuer, live_server, app
):
    options = (
        "--upstream",
        f"{live_server.url}/inner",
        "--upstream-header",
        "X-Api-Key=KEY",
        "--upstream-claim",
        "email",
    )
    env = {"MCPGUARD_UPSTREAM_TOKEN": "upstream-token", "KEY": "key"}
    server = await run_serve(*options, "--policy", policy_file('public_paths = ["/healthz"]'), env=env)
    assert await fetch_status(f"{server.url}/readyz") == 503
    assert await fetch_status(f"{server.url}/healthz") == 502  # `public_paths` forwards it to the upstream.

    await live_server.serve(app, lifespan="off")
    assert (await post_rpc(server.url, *WHOAMI, token=issuer.create_token(email="a@example.com"))).status == 200
    headers = app.calls[-1].headers
    assert (headers["authorization"], headers["x-api-key"]) == ("Bearer upstream-token", "key")
    assert headers["mcpguard-claims"] == '{"email":"a@example.com"}'
    await asyncio.sleep(1.1)
    assert await fetch_status(f"{server.url}/readyz") == 200


async def test_serve_concurrent_readiness_probes_share_one_upstream_check(monkeypatch):
    class SlowProxy:
        check_count = 0

        async def is_reachable(self):
            self.check_count += 1
            await asyncio.sleep(0.01)
            return True

    monkeypatch.setattr("mcpguard.cli.serve.worker.REACHABILITY_TTL", 60)
    proxy = SlowProxy()
    monitor = _UpstreamMonitor(proxy)
    assert await asyncio.gather(*(monitor.is_reachable() for _ in range(5))) == [True] * 5
    assert await monitor.is_reachable()
    assert proxy.check_count == 1


@pytest.mark.parametrize("worker_count", [1, 2])
async def test_serve_sighup_reloads_every_worker_and_keeps_streams(run_serve, policy_file, issuer, worker_count):
    server = await run_serve(APP, "--policy", policy_file(), "--workers", worker_count)
    workers, token = await wait_for_workers(server, worker_count), issuer.create_token()
    async with open_rpc_stream(server.url, *LISTEN, token=issuer.create_token(scope="admin")) as stream:
        read_task = asyncio.create_task(stream.aread())

        policy_file("scopse = []")
        server.process.send_signal(signal.SIGHUP)
        await wait_until(lambda: "Kept the old policy" in server.output)
        assert "Did you mean 'scopes'?" in server.output
        async for worker in isolate_each_worker(workers):
            assert get_result_text(await post_rpc(server.url, *WHOAMI, token=token)) == f"alice {worker}"

        policy_file(resource="https://moved.example.com/mcp")
        server.process.send_signal(signal.SIGHUP)
        await wait_until(lambda: "only with a restart" in server.output)
        assert server.output.count("Kept the old policy") == 2

        policy_file("scopes = " + "[" * 5000)
        server.process.send_signal(signal.SIGHUP)
        await wait_until(lambda: server.output.count("Kept the old policy") == 3)

        policy_file(ADMIN_SCOPE_POLICY)
        server.process.send_signal(signal.SIGHUP)
        await wait_until(lambda: server.output.count("Reloaded the policy") == worker_count)
        async for worker in isolate_each_worker(workers):
            assert (await post_rpc(server.url, *WHOAMI, token=token)).status_and_reason == (403, "insufficient_scope")
            assert (
                get_result_text(await post_rpc(server.url, *WHOAMI, token=issuer.create_token(scope="admin")))
                == f"alice {worker}"
            )
        assert not read_task.done()
        read_task.cancel()


async def test_serve_workers_share_secret_policy_and_metrics_after_restart(
    run_serve, policy_file, issuer, live_server, app
):
    await live_server.serve(app, lifespan="off")
    metrics_port, token = reserve_port(), issuer.create_token()
    options = "--upstream", live_server.url, "--workers", 2, "--metrics-port", metrics_port
    server = await run_serve(*options, "--policy", policy_file())
    app.headers = {"mcp-session-id": "raw"}
    session = (await post_rpc(server.url, "initialize", legacy=True, token=token)).headers["mcp-session-id"]
    assert session != "raw"

    async def call_each_worker(workers):
        async for _ in isolate_each_worker(workers):
            response = await post_rpc(
                server.url, *WHOAMI, legacy=True, token=token, headers={"mcp-session-id": session}
            )
            assert response.status == 200 and app.calls[-1].headers["mcp-session-id"] == "raw"
            await fetch_status(f"{server.url}/healthz")  # The worker records the call's metrics before it responds.

    first, second = await wait_for_workers(server, 2)
    await call_each_worker([first, second])
    policy_file("not TOML")
    os.kill(first, signal.SIGKILL)
    await call_each_worker([second, (await wait_for_workers(server, 3))[2]])

    async with httpx2.AsyncClient() as client:
        text = (await client.get(f"http://127.0.0.1:{metrics_port}/metrics")).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    counts = [sample for sample in samples if sample.name == "mcp_server_operation_duration_seconds_count"]
    assert [sample.value for sample in counts if sample.labels["gen_ai_tool_name"] == "whoami"] == [4]


@pytest.mark.parametrize("worker_count", [1, 2])
async def test_serve_sigterm_finishes_calls_and_closes_subscriptions(
    run_serve, policy_file, issuer, tmp_path, worker_count
):
    (temp_directory := tmp_path / "tmp").mkdir()
    options = "--policy", policy_file(), "--workers", worker_count, "--drain", 2, "--grace", 60
    server = await run_serve(APP, *options, env={"TMPDIR": str(temp_directory)})
    await wait_for_workers(server, worker_count)
    async with open_rpc_stream(server.url, *LISTEN, token=issuer.create_token()) as stream:
        slow_call = "tools/call", {"name": "whoami", "arguments": {"delay": 5}}
        call_task = asyncio.create_task(post_rpc(server.url, *slow_call, token=issuer.create_token()))
        await wait_until(lambda: "whoami started" in server.output)
        server.process.terminate()
        await wait_until(lambda: server.output.count("Shutting down") == worker_count)
        assert await fetch_status(f"{server.url}/readyz") == 503
        assert b"acknowledged" in await stream.aread()
    await wait_until(lambda: not is_listening(server.port))
    assert not call_task.done()
    assert get_result_text(await call_task).startswith("alice ")
    assert await asyncio.to_thread(server.process.wait, 30) == 0
    assert "ERROR" not in server.output and "Traceback" not in server.output
    assert server.output.count("exit handlers ran") == worker_count
    assert list(temp_directory.iterdir()) == []


async def test_serve_upstream_notification_invalidates_cache_and_shutdown_is_clean(
    run_serve, policy_file, issuer, live_server
):
    bus = InMemorySubscriptionBus()
    upstream = MCPServer("upstream", subscriptions=bus, cache_hints={"tools/list": CacheHint(ttl_ms=600_000)})
    upstream.tool(name="first")(lambda: "")
    await live_server.serve(upstream.streamable_http_app())
    server, token = (
        await run_serve("--upstream", f"{live_server.url}/mcp", "--policy", policy_file()),
        issuer.create_token(),
    )

    async def wait_until_cached(tool_count):
        async with asyncio.timeout(20):
            while True:
                response = await post_rpc(server.url, "tools/list", token=token)
                if len(response.result["tools"]) == tool_count and "; hit" in response.headers["cache-status"]:
                    return

    await wait_until_cached(tool_count=1)
    upstream.tool(name="second")(lambda: "")
    await bus.publish(ToolsListChanged())
    await wait_until_cached(tool_count=2)
    await asyncio.to_thread(server.stop)
    assert not re.search("WARNING|ERROR|Unclosed", server.output)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "Pass either MODULE:APP or --upstream"),
        ([APP, "--upstream", "http://127.0.0.1:1"], "Pass either"),
        (["--upstream", "localhost:3000"], "it must begin with"),
        (["--upstream", "http://me:secret@127.0.0.1:1"], "must not have a user name"),
        (["--upstream", "http://127.0.0.1:1", "--upstream-header", "X-Key=NO_SUCH_VARIABLE"], "NO_SUCH_VARIABLE"),
        (["--upstream", "http://127.0.0.1:1", "--upstream-header", "X-Key: secret"], "NAME=VARIABLE"),
        (["--upstream", "http://127.0.0.1:1", "--upstream-header", "X-Key=a-secret"], "NAME=VARIABLE"),
        ([APP, "--upstream-claim", "email"], "--upstream-claim needs --upstream"),
        ([APP, "--", "sh"], "Pass either"),
        ([APP, "--stdio-shared"], "--stdio-shared needs -- COMMAND"),
        (["--workers", "2", "--", "sh"], "needs --workers 1"),
        (["--stdio-env", "KEY=secret", "--", "sh"], "without a value"),
        (["--stdio-env", "NO_SUCH_VARIABLE", "--", "sh"], "NO_SUCH_VARIABLE is not set"),
        (["--stdio-env", "MCPGUARD_SECRET", "--", "sh"], "never passed to a server"),
        (["--upstream", "http://127.0.0.1:1", "--factory"], "--factory needs"),
        ([APP, "--health-path", "healthz"], "must begin with a slash"),
    ],
)
def test_serve_invalid_arguments_are_usage_errors(arguments, expected_text):
    result = CliRunner().invoke(main, ["serve", "--policy", "policy.toml", *arguments])
    assert result.exit_code == 2
    assert expected_text in result.output and "secret" not in result.output


@pytest.mark.parametrize("variable", ["MCPGUARD_UPSTREAM_TOKEN", "KEY"])
def test_serve_blank_credential_is_usage_error(variable):
    arguments = "--policy", "missing.toml", "--upstream", "http://127.0.0.1:1", "--upstream-header", "X-Key=KEY"
    result = CliRunner().invoke(main, ["serve", *arguments], env={"KEY": "key", variable: " \n"})
    assert result.exit_code == 2 and f"{variable} is not set, or is blank" in result.output


@pytest.mark.parametrize(
    ("arguments", "policy", "expected_text"),
    [
        ([APP], "scopse = []", "policy.toml: unknown key 'scopse'"),
        ([APP, "--workers", "2"], "scopse = []", "policy.toml: unknown key 'scopse'"),
        ([APP, "--workers", "2", "--policy", "missing.toml"], "", "missing.toml: cannot be read"),
        (["no_such_module:app", "--workers", "2"], "", 'Could not import module "no_such_module"'),
        (["tests.cli.served_app:server"], "", "streamable_http_app()"),
        (["tests.cli.served_app:create_app"], "", "Add --factory"),
        ([APP, "--factory"], "", "Omit --factory"),
        (["--upstream", "http://127.0.0.1:1", "--upstream-token", "api"], "", "has no [downstream.api]"),
        (["--", "no-such-server"], "", "'no-such-server' was not found"),
        (["tests.cli.served_app:guarded_app"], "", "already a Guard"),
        (["--upstream", "http://127.0.0.1:1", "--upstream-header", "X Key=PATH"], "", "a header's name has"),
    ],
)
async def test_serve_startup_failure_reports_cause(policy_file, arguments, policy, expected_text):
    output = await run_failing_serve("--port", str(reserve_port()), "--policy", policy_file(policy), *arguments)
    assert expected_text in output and "Traceback" not in output


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize("source", ["raise KeyError('no database')", "raise SystemExit('no database')"])
async def test_serve_import_error_is_not_retried(policy_file, tmp_path, source, workers):
    (tmp_path / "broken.py").write_text(source)
    options = "--port", str(reserve_port()), "--policy", policy_file(), "--workers", workers
    assert "no database" in await run_failing_serve("broken:app", *options, cwd=tmp_path)


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_serve_port_in_use_exits_with_1(policy_file, workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = "--port", str(listener.getsockname()[1]), "--policy", policy_file(), "--workers", workers
        assert "already in use" in await run_failing_serve("--upstream", "http://127.0.0.1:1", *options)


async def test_serve_metrics_port_in_use_exits_with_1(policy_file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = "--port", str(reserve_port()), "--metrics-port", str(listener.getsockname()[1])
        assert "Cannot serve metrics" in await run_failing_serve(APP, "--policy", policy_file(), *options)


async def test_serve_app_timeout_is_not_treated_as_shutdown(run_serve, policy_file):
    server = await run_serve("tests.cli.served_app:timeout_app", "--policy", policy_file('public_paths = ["/a"]'))
    assert await fetch_status(f"{server.url}/a") == 500
    await wait_until(lambda: "TimeoutError" in server.output)
    assert "RuntimeError" not in server.output


async def test_serve_reads_options_from_environment(run_serve, policy_file):
    env = {
        "MCPGUARD_APP": APP,
        "MCPGUARD_POLICY": str(policy_file()),
        "MCPGUARD_READY_PATH": "/up",
        "MCPGUARD_PORT": "1",  # The command line has precedence.
        "MCPGUARD_METRICS_PORT": "tcp://127.0.0.1:9090",  # The form that Kubernetes sets for a Service.
    }
    assert await fetch_status(f"{(await run_serve(env=env)).url}/up") == 200


def test_serve_invalid_environment_variable_is_named():
    result = CliRunner().invoke(main, ["serve", APP, "--policy", "policy.toml"], env={"MCPGUARD_WORKERS": "many"})
    assert result.exit_code == 2 and "MCPGUARD_WORKERS" in result.output


@pytest.mark.parametrize(
    ("size", "is_complete", "expected_status"), [(30_000, True, 200), (70_000, True, 431), (70_000, False, 431)]
)
async def test_serve_rejects_large_head_early(run_serve, policy_file, size, is_complete, expected_status):
    server = await run_serve(APP, "--policy", policy_file())
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"GET /healthz HTTP/1.1\r\nhost: a\r\nx-large: " + b"a" * size + b"\r\n\r\n" * is_complete)
    assert (await reader.readline()).startswith(b"HTTP/1.1 %d" % expected_status)
    writer.close()


async def test_serve_workers_exit_after_supervisor_is_killed(run_serve, policy_file):
    server = await run_serve(APP, "--policy", policy_file(), "--workers", "2")
    server.process.kill()

    def is_port_closed():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", server.port)) != 0

    await wait_until(is_port_closed, timeout=60)


async def test_serve_sse_upstream_fails_with_fix(policy_file, live_server):
    await live_server.serve(MCPServer("old").sse_app())
    options = "--port", str(reserve_port()), "--policy", policy_file(), "--upstream", f"{live_server.url}/sse"
    output = await run_failing_serve(*options)
    assert "HTTP+SSE endpoint" in output and "/mcp" in output


async def test_serve_upgrades_public_websocket(run_serve, policy_file):
    server = await run_serve("tests.cli.served_app:websocket_app", "--policy", policy_file('public_paths = ["/echo"]'))
    async with websockets.connect(f"ws://127.0.0.1:{server.port}/echo", proxy=None) as connection:
        await connection.send("text")
        assert await connection.recv() == "text"
