import asyncio
import os
import re
import signal
import subprocess
import sys

from click.testing import CliRunner

from mcpguard.cli import main
from tests.broker.fakes import Browser, Client
from tests.interop.calls import build_modern_request
from tests.support.ports import reserve_port

DEMO_COMMAND = sys.executable, "-m", "mcpguard", "demo"


def test_demo_needs_no_secret_and_writes_no_files(tmp_path):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    process = subprocess.run(DEMO_COMMAND, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    outcomes = [" ".join(line[32:].split()) for line in process.stdout.splitlines() if line.startswith("  ")]
    assert [re.sub(r":.*| [\d.]+ ms", "", outcome) for outcome in outcomes] == [
        "401 missing_token",
        "401 wrong_audience",
        '200 "alice"',
        '200 "the report for alice" cache miss',
        '200 "the report for alice" cache hit',
        '200 "bob"',
        '200 "the report for bob" cache miss',
    ]
    assert not process.stderr
    assert not list(tmp_path.iterdir())


async def test_demo_serve_runs_until_interrupted():
    port = reserve_port()
    url = f"http://127.0.0.1:{port}/mcp"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*DEMO_COMMAND, "--serve", "--port", str(port), **pipes)
    try:
        await process.stdout.readuntil(f"\n  {url}\n".encode())
        issuer = re.search(r"issuer's URL, use (\S+)", (await process.stdout.readuntil(b" too.")).decode())[1]
        async with Browser() as browser:
            assert (await browser.get(f"{issuer}/.well-known/openid-configuration")).json()["issuer"] == issuer
            tokens = await (await Client(browser, url).register()).login()
            response = await browser.post(
                url, **build_modern_request("tools/call", tokens["access_token"], name="whoami")
            )
        assert '"text":"alice"' in response.text
    finally:
        process.send_signal(signal.SIGINT)
        _, stderr = await process.communicate()
    assert (process.returncode, stderr) == (0, b"")


async def test_demo_port_in_use_reports_port(live_server, app):
    await live_server.serve(app, lifespan="off")
    result = CliRunner().invoke(main, ["demo", "--port", str(live_server.port)])
    assert (result.exit_code, f"Cannot listen on port {live_server.port}" in result.output) == (1, True)


def test_demo_missing_extra_reports_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    result = CliRunner().invoke(main, ["demo"])
    assert (result.exit_code, "pip install '.[demo]'" in result.stderr) == (1, True)
    assert "'mcpguard-asgi[demo] @ git+URL'" in result.stderr
