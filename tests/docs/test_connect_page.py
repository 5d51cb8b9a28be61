"""The host configuration in docs/connect.md."""

import json
import os
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from mcpguard.client import Browser, OAuth
from tests.docs.snippets import use_snippets


@pytest.mark.usefixtures("token_directory")
@use_snippets("connect", configuration="mcpServers")
async def test_host_configuration_reaches_remote_server(
    configuration, start_guarded_server, oidc, fake_browser, tmp_path
):
    url = await start_guarded_server(oidc.url)
    await OAuth(url, login=Browser(fake_browser)).login()
    entry = json.loads(configuration.get_text({"https://mcp.example.com/mcp": url}))["mcpServers"]["notes"]
    environment = os.environ | {"PATH": str(Path(sys.executable).parent), "XDG_CACHE_HOME": str(tmp_path)}
    async with Client(StdioServerParameters(**entry, env=environment)) as client:
        assert (await client.call_tool("whoami")).content[0].text == "alice mcp"
