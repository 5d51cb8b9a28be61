"""Binding and confirmation between real SDK servers and clients."""

import json
from typing import Annotated

import anyio
import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.server.mcpserver import Elicit, Resolve
from mcp.shared.exceptions import SessionNotFoundError
from mcp_types import ElicitResult
from pydantic import BaseModel

from mcpguard import Guard
from tests.interop.calls import RecordingAuth, connect
from tests.support.node import INTEROP
from tests.support.ports import reserve_port

pytestmark = pytest.mark.usefixtures("with_secret")


class DeletionReason(BaseModel):
    reason: str


class FileServer:
    """A server whose tool sends its own elicitation, behind a rule that first requires confirmation."""

    def __init__(self, live_server, issuer):
        self.url, self.deleted = f"{live_server.url}/mcp", []
        self.token = issuer.create_token(aud=self.url)
        server = MCPServer("files")

        @server.tool()
        def delete_file(
            path: str, why: Annotated[DeletionReason, Resolve(lambda: Elicit("Why?", DeletionReason))]
        ) -> str:
            self.deleted.append((path, why.reason))
            return "Deleted."

        rules = [{"tools": ["delete_file"], "confirm": "Delete this file?"}]
        self.guard = Guard(
            server.streamable_http_app(), resource=self.url, issuer=issuer.url, unmatched="deny", rules=rules
        )


@pytest.fixture
async def files(live_server, issuer):
    files = FileServer(live_server, issuer)
    await live_server.serve(files.guard)
    return files


def create_elicitation_callback(action, prompts):
    async def handle_elicitation(context, params):
        prompts.append(params.message)
        return ElicitResult(action=action, content={"reason": "old"} if params.message == "Why?" else None)

    return handle_elicitation


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_confirmation_with_python_client_precedes_app_elicitation(files, era):
    prompts = []
    callback = create_elicitation_callback("accept", prompts)
    async with connect(files.url, RecordingAuth(files.token), era=era, elicitation_callback=callback) as client:
        assert (await client.call_tool("delete_file", {"path": "/notes.txt"})).content[0].text == "Deleted."
    assert [prompt.splitlines()[0] for prompt in prompts] == ["Delete this file?", "Why?"]
    assert files.deleted == [("/notes.txt", "old")]


@pytest.mark.parametrize(
    ("era", "callback", "reason"),
    [
        ("modern", create_elicitation_callback("decline", []), "not_confirmed"),
        ("modern", None, "missing_capability"),
        ("legacy", create_elicitation_callback("decline", []), "not_confirmed"),
        ("legacy", None, "cannot_confirm"),
    ],
)
async def test_unconfirmed_call_reports_reason_and_keeps_client_usable(files, era, callback, reason):
    async with connect(files.url, RecordingAuth(files.token), era=era, elicitation_callback=callback) as client:
        with pytest.raises(MCPError) as raised:
            await client.call_tool("delete_file", {"path": "/notes.txt"})
        assert raised.value.data["reason"] == reason
        assert (await client.list_tools()).tools
    assert not files.deleted


@pytest.mark.parametrize("action", ["accept", "decline"])
async def test_confirmation_with_typescript_client_follows_user_action(files, node, action):
    command = [node, INTEROP / "confirming-client.mjs", files.url, action]
    report = json.loads((await anyio.run_process(command, env={"TOKEN": files.token}, stderr=None)).stdout)
    assert '"path": "/notes.txt"' in report["prompts"][0]
    if action == "accept":
        assert report["prompts"][1:] == ["Why?"]
        assert files.deleted == [("/notes.txt", "old")]
    else:
        assert report["error"] == {"reason": "not_confirmed"}
        assert not files.deleted


async def test_sealed_session_works_with_typescript_client(files, typescript_client):
    report = await typescript_client(files.url, ["listTools"], era="legacy", token=files.token)
    assert [tool["name"] for tool in report["results"][0]["tools"]] == ["delete_file"]


async def test_legacy_client_login_during_session_starts_new_session(live_server, issuer):
    url, server = f"{live_server.url}/mcp", MCPServer("public")
    server.add_tool(lambda: "up", name="status")
    rules = [{"tools": ["status"], "anonymous": True}]
    await live_server.serve(
        Guard(server.streamable_http_app(), resource=url, issuer=issuer.url, unmatched="deny", rules=rules)
    )
    async with httpx2.AsyncClient() as http:
        async with Client(streamable_http_client(url, http_client=http), mode="legacy") as client:
            assert (await client.call_tool("status")).content[0].text == "up"
            http.headers["authorization"] = f"Bearer {issuer.create_token(aud=url)}"
            with pytest.raises(SessionNotFoundError):
                await client.call_tool("status")
        async with Client(streamable_http_client(url, http_client=http), mode="legacy") as client:
            assert (await client.call_tool("status")).content[0].text == "up"


async def test_http_sse_session_rejects_other_user(live_server, issuer):
    url, server, sessions = f"{live_server.url}/sse", MCPServer("old"), []
    server.add_tool(lambda: "up", name="status")
    await live_server.serve(Guard(server.sse_app(), resource=url, issuer=issuer.url))
    alice, bob = ({"authorization": f"Bearer {issuer.create_token(aud=url, sub=sub)}"} for sub in ("alice", "bob"))
    transport = sse_client(url, headers=alice, on_session_created=sessions.append)
    async with Client(transport, mode="legacy") as client, httpx2.AsyncClient(headers=bob) as http:
        assert (await client.call_tool("status")).content[0].text == "up"
        ping = {"jsonrpc": "2.0", "id": 9, "method": "ping"}
        rejected = await http.post(f"{live_server.url}/messages/?session_id={sessions[0]}", json=ping)
        assert (rejected.status_code, rejected.json()["error"]["data"]["reason"]) == (404, "unknown_session")


async def test_mcp_1_tasks_and_sessions_are_bound_to_owner(legacy_python, run_program, issuer):
    script, port = INTEROP / "legacy_tasks.py", reserve_port()
    url = run_program(legacy_python, script, "serve", port, issuer.url, port=port).url + "/mcp"
    tokens = issuer.create_token(aud=url), issuer.create_token(aud=url, sub="bob")
    report = json.loads((await anyio.run_process([legacy_python, script, "call", url, *tokens], stderr=None)).stdout)
    id = report["task_ids"]["creation"]
    assert ":" not in id  # The SDK's unsealed task ids contain a colon.
    assert report["task_ids"] == dict.fromkeys(
        ["creation", "poll", "list", "elicitation", "notification", "result"], id
    )
    assert report["other"] == {"listed": [], "cancel": "unknown_task", "delete": {"reason": "unknown_session"}}
    assert report["text"] == "Hello, Alice"
