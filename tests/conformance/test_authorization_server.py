"""The suite's authorization server scenarios. As a script, this module runs both the broker and the suite."""

import asyncio
import subprocess
import sys

from mcpguard import Guard
from mcpguard.testing import loopback_socket, serving
from tests.broker.fakes import Browser
from tests.conformance.runner import build_suite_command, read_checks, run_isolated
from tests.support.asgi import RecordingApp


def test_broker_passes_authorization_server_scenarios(node, tmp_path):
    run = run_isolated(sys.executable, "-m", "tests.conformance.test_authorization_server", node, tmp_path)
    assert {check["id"]: check["status"] for check in read_checks(tmp_path)} == {
        "authorization-server-metadata": "SUCCESS",
        "authorization-server-metadata-cimd": "SUCCESS",
        "authorization-code-grant": "SUCCESS",
    }, run.stdout
    assert run.returncode == 0, run.stdout


async def main(node, output_dir):
    listener = loopback_socket()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    clients = [{"id": "conformance", "redirect_uris": ["http://127.0.0.1/callback"]}]
    guard = Guard(RecordingApp(), resource=url, broker={"upstream": "development", "clients": clients})
    options = "--url", url, "--resource", url, "--client-id", "conformance", "--output-dir", output_dir
    async with serving(guard, listener, lifespan="off"), Browser(trust_env=False) as browser:
        process = await asyncio.create_subprocess_exec(
            *build_suite_command(node, "authorization", *options), stdout=subprocess.PIPE
        )
        async for raw in process.stdout:
            print(line := raw.decode().strip())
            if line.startswith(f"{url}/oauth/authorize?"):
                await browser.send((await browser.follow_login(await browser.get(line))).next_request)
        return await process.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
