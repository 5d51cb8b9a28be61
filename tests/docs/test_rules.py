"""Run the commands of docs/rules.md."""

import pytest
from mcp.server import MCPServer

from mcpguard import Policy
from tests.docs.snippets import use_snippets

pytestmark = pytest.mark.usefixtures("user_environment")


@use_snippets("rules", script="mcpguard init --upstream")
async def test_init_writes_policy_that_passes_check(script, run_shell, live_server):
    server = MCPServer("files")
    server.tool(name="delete_file")(lambda: "done")
    await live_server.serve(server.streamable_http_app())
    init_command, check_command = script.get_commands({"http://127.0.0.1:3000": live_server.url})
    await run_shell(init_command)
    assert Policy.load("policy.toml").rules[0].tools == ("delete_file",)
    assert "Errors: 0. Warnings: 0." in await run_shell(check_command)
