"""Third-party clients, each with its own OAuth implementation and default settings.

Each one logs in and lists the tools. In a second session it lists them again and sends `job["call"]`. It then sends
`job["confirmed_call"]` twice, and declines the first prompt and accepts the second. A client without elicitation sends
it once. The report has the tool names of both `lists`, the `prompts`, and each call's text or error in `outcomes`.
"""

import asyncio
import json
import os
import pty
import re
from subprocess import PIPE

import anyio
from mcp import Client, MCPError
from mcp.client.oauth import BrowserAuth
from mcp_types import ElicitResult

from tests.support.logins import FakeBrowser
from tests.support.node import INTEROP
from tests.support.ports import reserve_port

PACKAGES = INTEROP / "node_modules/@modelcontextprotocol"


async def run_typescript_client(major_version, job, node, directory):
    command = [node, INTEROP / "matrix/client.mjs", major_version, json.dumps(job)]
    return json.loads((await anyio.run_process(command, stderr=None)).stdout)


async def run_python_client(job, node, directory):
    report, actions = {"lists": [], "prompts": [], "outcomes": []}, ["decline", "accept"]

    async def handle_elicitation(context, params):
        report["prompts"].append(params.message)
        return ElicitResult(action=actions.pop(0))

    auth = BrowserAuth("Python", open_url=FakeBrowser())
    for calls in [], [job["call"], job["confirmed_call"], job["confirmed_call"]]:
        async with Client(job["url"], auth=auth, elicitation_callback=handle_elicitation) as client:
            report["lists"].append([tool.name for tool in (await client.list_tools()).tools])
            for call in calls:
                try:
                    report["outcomes"].append((await client.call_tool(**call)).content[0].text)
                except MCPError as error:
                    report["outcomes"].append(str(error))
    return report


async def run_inspector(job, node, directory):
    """Run Inspector CLI once for each request. It keeps its tokens in `directory`."""
    command = [node, PACKAGES / "inspector/clients/launcher/build/index.js", "--cli", job["url"], "--method"]
    environment = {
        "HOME": str(directory),
        "MCP_AUTO_OPEN_ENABLED": "false",
        "MCP_INSPECTOR_SECRET_STORE": "file",
        "MCP_OAUTH_CALLBACK_URL": f"http://127.0.0.1:{reserve_port()}/oauth/callback",
    }
    report = {"lists": [], "prompts": [], "outcomes": []}
    for _ in range(2):
        output, errors = await run_with_login([*command, "tools/list"], environment)
        assert output, errors
        report["lists"].append([tool["name"] for tool in json.loads(output)["tools"]])
    for call in job["call"], job["confirmed_call"]:
        options = "--tool-name", call["name"], "--tool-args-json", json.dumps(call["arguments"])
        output, errors = await run_with_login([*command, "tools/call", *options], environment)
        report["outcomes"].append(json.loads(output)["content"][0]["text"] if output else errors)
    return report


async def run_with_login(command, environment):
    """Return the stdout and stderr of Inspector, and open the login URL that it prints. A login needs a terminal."""
    controller, terminal = pty.openpty()
    process = await asyncio.create_subprocess_exec(*command, stdin=terminal, stdout=PIPE, stderr=PIPE, env=environment)
    try:
        output, errors = asyncio.create_task(process.stdout.read()), ""
        async for line in process.stderr:
            errors += line.decode()
            if match := re.match(r"Please navigate to: (\S+)", line.decode()):
                await FakeBrowser()(match[1])
        await process.wait()
        return await output, errors
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
        os.close(controller)
        os.close(terminal)
