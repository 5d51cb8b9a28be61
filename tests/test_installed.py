"""Test the distribution as users install it: in a clean environment, outside the checkout."""

import shutil
import subprocess

import pytest

from tests.docs.installs import UV, create_environment
from tests.docs.snippets import Snippet
from tests.support.programs import ROOT

pytestmark = pytest.mark.timeout(600)

SMOKE_TEST_SCRIPT = """
import asyncio, importlib.resources, importlib.util, sys
import httpx2, mcpguard.client
from starlette.responses import JSONResponse
from mcpguard import Guard, PolicyError

print("{}.{}".format(*sys.version_info))
assert mcpguard.__file__.startswith(sys.prefix), mcpguard.__file__
assert importlib.resources.files("mcpguard").joinpath("py.typed").is_file()
for package in "uvicorn", "httptools", "mcp", "redis", "cel", "jsonschema_rs", "limits", "prometheus_client":
    assert importlib.util.find_spec(package) is None, package

class Key:
    prefix = "key"
    async def verify(self, token):
        return mcpguard.Principal(issuer="keys", subject="alice")

keys = {"resource": "https://mcp.example.com/mcp", "verifiers": [Key()]}
http = httpx2.AsyncClient(transport=httpx2.ASGITransport(Guard(JSONResponse({}), **keys)))
for headers in {}, {"authorization": "Bearer key"}:
    ping = http.post(keys["resource"], headers=headers, json={"jsonrpc": "2.0", "id": 1, "method": "ping"})
    print(asyncio.run(ping).status_code)

for extra, settings in {
    "redis": {"store": "redis://localhost"},
    "limits": {"limits": [{"rate": "1/minute"}]},
    "schemas": {"validate_arguments": True},
    "cel": {"unmatched": "deny", "rules": [{"tools": ["a"], "when": "claims.admin"}]},
    "otel": {"telemetry": True},
}.items():
    try:
        Guard(None, **keys, **settings)
    except PolicyError as error:
        print(extra, f"'{extra}' extra" in str(error))
"""


def run_command(*command, cwd, status=0):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == status, process.stdout + process.stderr
    return process.stderr if status else process.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.15"])
def test_installed_package_guards_app_and_runs_demo(tmp_path, monkeypatch, version, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = create_environment(tmp_path / "env", version)
    if source == "wheel":
        run_command(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
        url = next(tmp_path.glob("*.whl")).as_uri()
    elif (ROOT / ".git").exists() and shutil.which("git"):
        url = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    install = *UV, "pip", "install", "--python", environment

    run_command(*install, f"mcpguard-asgi @ {url}", cwd=tmp_path)
    output_lines = run_command("env/bin/python", "-c", SMOKE_TEST_SCRIPT, cwd=tmp_path).splitlines()
    assert output_lines == [version, "401", "200", "redis True", "limits True", "schemas True", "cel True", "otel True"]
    commands = run_command("env/bin/mcpguard", "--help", cwd=tmp_path)
    assert all(f"  {name} " in commands for name in ("call", "check", "doctor", "explain", "login", "serve"))
    assert "'demo' extra" in run_command("env/bin/mcpguard", "demo", cwd=tmp_path, status=1)
    serve = "serve", "--upstream", "http://127.0.0.1/mcp", "--policy", "policy.toml"
    assert "'serve' extra" in run_command("env/bin/mcpguard", *serve, cwd=tmp_path, status=1)

    run_command(*install, f"mcpguard-asgi[demo] @ {url}", cwd=tmp_path)
    assert "cache hit" in run_command("env/bin/mcpguard", "demo", cwd=tmp_path)
    run_command(
        "env/bin/python", "-c", Snippet("testing", "sandbox(guard)").get_text(), cwd=tmp_path
    )  # Covers an SDK app and JWTs.
