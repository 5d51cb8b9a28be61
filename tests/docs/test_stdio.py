"""The snippets that guard a stdio server."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.docs.snippets import use_snippets
from tests.support.node import INTEROP
from tests.support.ports import reserve_port
from tests.support.programs import ROOT
from tests.support.serving import post_rpc

pytestmark = pytest.mark.usefixtures("user_environment")


@use_snippets("stdio", script="mcpguard serve")
async def test_serve_command_guards_filesystem_server(
    script, start_command, policy_file, issuer, node, typescript_client, tmp_path
):
    policy_file()
    port, package = reserve_port(), "@modelcontextprotocol/server-filesystem"
    installed_command = shlex.join([node, f"{INTEROP}/node_modules/{package}/dist/index.js"])
    replacements = {f"npx -y {package}": installed_command, "/srv/files": tmp_path, " -- ": f" --port {port} -- "}
    [command] = script.get_commands(replacements)
    server = await start_command(command, port=port)

    assert (await post_rpc(server.url, "tools/list")).status == 401
    report = await typescript_client(f"{server.url}/mcp", ["listTools"], era="legacy", token=issuer.create_token())
    assert "read_text_file" in [tool["name"] for tool in report["results"][0]["tools"]]


@use_snippets("stdio", code="StdioProxy(")
async def test_stdio_proxy_snippet_serves_tools(code, run_python, live_server, issuer):
    shutil.copy(ROOT / "tests/proxy/stdio_server.py", Path("server.py"))
    await live_server.serve(run_python(code.get_text({"https://id.example.com": issuer.url}))["app"])
    assert (await post_rpc(live_server.url, "tools/list", token=issuer.create_token())).result["tools"]
