"""The recipes for agent frameworks and for pytest, which run in the environment that has those packages."""

import json
import os
import subprocess
from pathlib import Path

import anyio
import pytest

from tests.docs.snippets import TESTED_SNIPPETS, Snippet, use_snippets
from tests.support.programs import ROOT

pytestmark = pytest.mark.usefixtures("user_environment")

RECIPES = [
    Snippet("frameworks", phrase)
    for phrase in (
        "from mcp import Client\n",
        "from langchain",
        "from agents",
        "from pydantic_ai",
        "from strands",
        "from google.adk",
        "from llama_index",
    )
]
TESTED_SNIPPETS.extend(RECIPES)

TELEMETRY_OFF = {
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}
RESTRICT_TO_LOOPBACK = """
import sys

def reject_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"{arguments[0]!r} is not loopback")

sys.addaudithook(reject_other_hosts)
"""
RUN_TWICE = """
import asyncio, inspect, json

for _ in range(2):
    result = get_tool_names()
    print(json.dumps(asyncio.run(result) if inspect.iscoroutine(result) else result))
"""


@pytest.fixture(scope="session")
def frameworks_python():
    python = ROOT / ".venv-frameworks/bin/python"
    if not python.exists():
        pytest.skip("the environment with the agent frameworks is missing: run `make test`")
    return python


@pytest.fixture
async def url(start_guarded_server, oidc):
    return await start_guarded_server(oidc.url)


async def run_interpreter(python, *arguments):
    environment = os.environ | TELEMETRY_OFF
    process = await anyio.run_process([python, *arguments], check=False, stdin=subprocess.DEVNULL, env=environment)
    assert process.returncode == 0, (process.stdout + process.stderr).decode()[-5000:]
    return process.stdout.decode()


async def assert_recipe_logs_in_once(python, recipe, url, oidc):
    code = recipe.get_text({"https://mcp.example.com/mcp": url})
    output = await run_interpreter(python, "-c", RESTRICT_TO_LOOPBACK + code + RUN_TWICE)
    assert [sorted(json.loads(line)) for line in output.splitlines()] == [["read", "whoami", "write"]] * 2
    assert len(oidc.get_requests("token")) == 1


@pytest.mark.timeout(300)  # The first import of a framework compiles thousands of modules.
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.phrase.split()[1])
async def test_framework_recipe_logs_in_once_and_lists_tools(frameworks_python, recipe, url, oidc):
    await assert_recipe_logs_in_once(frameworks_python, recipe, url, oidc)
    is_legacy_client = recipe.phrase in ("from google.adk", "from llama_index")
    assert Path(".cache/mcpguard/results.db").exists() or is_legacy_client


@use_snippets("frameworks", recipe="import httpx\n")
async def test_mcp_1_recipe_logs_in_once_and_lists_tools(legacy_python, recipe, url, oidc):
    await assert_recipe_logs_in_once(legacy_python, recipe, url, oidc)


@use_snippets(
    "testing", server="def team()", fixture="create_sandbox_fixture", login="ScriptedBrowser", mock="httpx2_mock"
)
@pytest.mark.parametrize(("plugin", "disabled_plugin"), [("asyncio", "anyio"), ("anyio", "asyncio")])
async def test_pytest_recipes_pass_under_plugin(
    frameworks_python, server, fixture, login, mock, plugin, disabled_plugin
):
    Path("conftest.py").write_text(RESTRICT_TO_LOOPBACK)
    Path("orders.py").write_text(server.get_text({"asyncio.run(test_team())": ""}))
    second_test = "test_again = test_team_claim_is_returned\n"
    Path("test_recipes.py").write_text(fixture.get_text() + second_test + login.get_text() + mock.get_text())
    options = "-o", f"{plugin}_mode=auto", "-p", f"no:{disabled_plugin}", "-k", "not trio"
    assert "4 passed" in await run_interpreter(frameworks_python, "-m", "pytest", *options)


@pytest.mark.timeout(300)
async def test_strands_without_stored_login_logs_how_to_log_in(frameworks_python, url):
    code = f"""
import logging, sys
from strands.tools.mcp import MCPClient
from mcpguard.client import Browser, OAuth

logging.basicConfig(stream=sys.stdout)
auth = OAuth({url!r}, login=Browser(lambda url: None, timeout=1))
try:
    MCPClient(url={url!r}, auth_provider=auth).start()
except Exception:
    print("failed")
"""
    output = await run_interpreter(frameworks_python, "-c", RESTRICT_TO_LOOPBACK + code)
    assert f"mcpguard login {url}" in output and output.endswith("failed\n")
