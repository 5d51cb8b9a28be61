"""Follow docs/tutorial.md from its first block to its last."""

import asyncio
import os
import shlex
from pathlib import Path

import pytest

from tests.docs.snippets import use_snippets
from tests.support.node import INTEROP
from tests.support.ports import reserve_port
from tests.support.serving import post_rpc

pytestmark = pytest.mark.usefixtures("user_environment")


@pytest.fixture
def filesystem_server_command(user_environment, node, tmp_path, monkeypatch):
    """Put `mcp-server-filesystem` on PATH, as `npm install --global` does."""
    script = INTEROP / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
    executable = tmp_path / "bin/mcp-server-filesystem"
    executable.parent.mkdir()
    executable.write_text(f'#!/bin/sh\nexec {shlex.join([str(node), str(script)])} "$@"\n')
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(executable.parent), prepend=os.pathsep)


def split_session(text):
    """Return the commands and the output of a console block."""
    lines = text.splitlines(keepends=True)
    script = "".join(line.removeprefix("$ ") for line in lines if line.startswith("$ "))
    return script, "".join(line for line in lines if not line.startswith("$ "))


@pytest.mark.usefixtures("filesystem_server_command")
@use_snippets(
    "tutorial",
    init="mcpguard init",
    serve="mcpguard serve",
    login="mcpguard login",
    policy="[[rules]]",
    denied_call="grep '\"text\":'",
    cached_list="--no-cache",
    client="asyncio.run",
    client_output="['read_text_file'",
)
async def test_tutorial_steps_produce_documented_output(
    init, serve, login, policy, denied_call, cached_list, client, client_output, run_shell, start_command, tmp_path
):
    port = reserve_port()

    def localize(snippet):
        return snippet.get_text().replace("/tmp/notes", str(tmp_path / "notes")).replace(":8000", f":{port}")

    serve_command = localize(serve).replace("serve --policy", f"serve --port {port} --policy")
    await run_shell(localize(init).replace("init --", f"init --resource http://127.0.0.1:{port}/mcp --"))
    server = await start_command(serve_command, port=port)
    assert (await post_rpc(server.url, "tools/list")).status == 401
    assert "Confidential" in await run_shell(localize(login))

    Path("policy.toml").write_text(localize(policy))
    await asyncio.to_thread(server.stop)
    await start_command(serve_command, port=port)
    script, expected = split_session(localize(denied_call))
    assert await run_shell(script, status=1) == expected
    script, expected = split_session(localize(cached_list))
    assert await run_shell(script) == expected

    Path("client.py").write_text(localize(client))
    assert (await run_shell("python client.py")).strip() == client_output.get_text().strip()
