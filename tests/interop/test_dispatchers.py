"""Rules on targets that are reached through FastMCP's dispatcher tools, and on the Skills extension."""

import json

import pytest
from fastmcp import FastMCP
from fastmcp.contrib.bulk_tool_caller import BulkToolCaller
from fastmcp.server.transforms import PromptsAsTools, ResourcesAsTools
from fastmcp.server.transforms.search import BM25SearchTransform, RegexSearchTransform
from fastmcp.server.transforms.search.base import serialize_tools_for_output_markdown
from mcp import Client, MCPError
from mcp.client.oauth import BearerAuth
from mcp.client.sse import sse_client
from mcp.extensions.skills import types as skill_types
from mcp.extensions.skills.server import Skills
from mcp.server import MCPServer

from mcpguard import Guard
from tests.support.serving import post_rpc

DENY_RULES = [
    {"tools": ["delete_file"], "prompts": ["internal"], "resources": ["file:///etc/*"], "deny": True},
    {"tools": ["write_file"], "scopes": ["files:write"]},
]
parametrize_era = pytest.mark.parametrize("era", ["auto", "legacy"])


@pytest.fixture
def invocations():
    return []


@pytest.fixture
def server(invocations):
    server = FastMCP("files")
    for name in "read_file", "write_file", "delete_file":
        server.tool(create_tool(name, invocations), name=name, description="Use a file.\n\n### Notes\n\nNone.")
    for name in "greeting", "internal":
        server.prompt(create_reader(name, invocations), name=name)
    for uri in "file:///etc/passwd", "file:///srv/readme":
        server.resource(uri, name=uri)(create_reader(uri, invocations))

    @server.resource("file:///etc/cron/{job}")
    def read_job(job: str) -> str:
        invocations.append(job)
        return job

    server.add_transform(ResourcesAsTools(server))
    server.add_transform(PromptsAsTools(server))
    return server


def create_tool(name, invocations):
    def run_tool(path: str = "", force: bool = False) -> str:
        invocations.append(name)
        return name

    return run_tool


def create_reader(name, invocations):
    def read_text() -> str:
        invocations.append(name)
        return name

    return read_text


@pytest.fixture
def connect(live_server, issuer):
    """`await connect(app, **policy)` serves `app` behind a guard, and returns a client that is not connected yet."""

    async def serve_app(app, era="auto", scope="", **settings):
        url = f"{live_server.url}/mcp"
        settings = {"rules": DENY_RULES, "unmatched": "allow"} | settings
        await live_server.serve(Guard(app, resource=url, issuer=issuer.url, **settings))
        return Client(url, auth=BearerAuth(issuer.create_token(aud=url, scope=scope)), mode=era)

    return serve_app


async def call_for_text(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


async def test_dispatchers_do_not_reach_restricted_targets(server, connect, live_server, issuer, invocations):
    BulkToolCaller().register_tools(server)
    server.add_transform(RegexSearchTransform())
    client = await connect(server.http_app())
    token = issuer.create_token(aud=f"{live_server.url}/mcp")
    for name, arguments, expected_reason in [
        ("call_tool", {"name": "delete_file"}, "denied"),
        ("call_tool", {"name": "write_file"}, "insufficient_scope"),
        ("read_resource", {"uri": "file:///etc/passwd"}, "denied"),
        ("read_resource", {"uri": "file:///etc/cron/backup"}, "denied"),
        ("get_prompt", {"name": "internal"}, "denied"),
        ("call_tool", {"name": "read_resource", "arguments": {"uri": "file:///etc/passwd"}}, "denied"),
        ("call_tool_bulk", {"tool": "delete_file", "tool_arguments": [{}]}, "denied"),
        (
            "call_tools_bulk",
            {"tool_calls": [{"tool": t, "arguments": {}} for t in ("read_file", "delete_file")]},
            "denied",
        ),
    ]:
        reply = await post_rpc(live_server.url, "tools/call", {"name": name, "arguments": arguments}, token=token)
        assert reply.status_and_reason == (403, expected_reason), arguments
    assert invocations == []
    async with client:
        assert await call_for_text(client, "call_tool", name="read_file") == "read_file"
        assert await call_for_text(client, "read_resource", uri="file:///srv/readme") == "file:///srv/readme"
        assert "greeting" in await call_for_text(client, "get_prompt", name="greeting")


@parametrize_era
async def test_list_tools_omit_restricted_entries(server, connect, era):
    async with await connect(server.http_app(), era) as client:
        for tool, key, expected in (
            ("list_resources", "uri", "file:///srv/readme"),
            ("list_prompts", "name", "greeting"),
        ):
            result = await client.call_tool(tool)
            for text in result.content[0].text, result.structured_content["result"]:
                assert [entry.get(key) for entry in json.loads(text)] == [expected]


@parametrize_era
@pytest.mark.parametrize("serializer", [None, serialize_tools_for_output_markdown])
@pytest.mark.parametrize(
    ("transform", "parameter"), [(RegexSearchTransform, "pattern"), (BM25SearchTransform, "query")]
)
async def test_search_tool_omits_restricted_tools(server, connect, transform, parameter, serializer, era):
    server.add_transform(transform(search_result_serializer=serializer, max_results=10))
    async with await connect(server.http_app(), era) as client:
        text = (await client.call_tool("search_tools", {parameter: "file"})).model_dump_json()
    assert [name for name in ("read_file", "write_file", "delete_file") if name in text] == ["read_file"]


async def test_list_tool_is_filtered_on_http_sse_stream(server, live_server, issuer):
    url = f"{live_server.url}/sse"
    app = server.http_app(transport="sse")
    await live_server.serve(Guard(app, resource=url, issuer=issuer.url, rules=DENY_RULES, unmatched="allow"))
    headers = {"authorization": f"Bearer {issuer.create_token(aud=url)}"}
    async with Client(sse_client(url, headers=headers), mode="legacy") as client:
        entries = json.loads(await call_for_text(client, "list_prompts"))
    assert [entry["name"] for entry in entries] == ["greeting"]


async def test_mounted_dispatcher_is_authorized_by_public_names(server, connect, invocations):
    server.add_transform(RegexSearchTransform())
    parent = FastMCP("parent")
    parent.mount(server, namespace="team")
    rules = [{"tools": ["team_delete_file"], "deny": True}]
    async with await connect(parent.http_app(), rules=rules) as client:
        assert "delete_file" not in await call_for_text(client, "team_search_tools", pattern="file")
        with pytest.raises(MCPError):
            await client.call_tool("team_call_tool", {"name": "delete_file"})
    assert invocations == []


@parametrize_era
@pytest.mark.parametrize("transform", [RegexSearchTransform, BM25SearchTransform])
@pytest.mark.parametrize("prefix", ["", "team_"])
async def test_hidden_tool_is_validated_with_schema_from_search(server, connect, invocations, transform, prefix, era):
    server.add_transform(transform())
    if prefix:
        child, server = server, FastMCP("parent")
        server.mount(child, namespace="team")
    rules = [{"tools": [f"{prefix}delete_file"], "when": "args.force != true", "message": "Omit force."}]
    async with await connect(server.http_app(), era, rules=rules) as client:
        for force, expected_text in (True, "Omit force."), ("yes", "schema"), (False, "delete_file"):
            call = {"name": "delete_file", "arguments": {"force": force}}
            assert expected_text in await call_for_text(client, f"{prefix}call_tool", **call)
    assert invocations == ["delete_file"]


@pytest.fixture
def skills_app(tmp_path):
    for skill, files in {"pdf": ["forms.md", "private/keys.md"], "payroll": []}.items():
        (tmp_path / skill / "private").mkdir(parents=True)
        (tmp_path / skill / "SKILL.md").write_text(f"---\nname: {skill}\ndescription: A skill.\n---\nText.\n")
        for file in files:
            (tmp_path / skill / file).write_text("Text.")
    return MCPServer("skills", extensions=[Skills(tmp_path)]).streamable_http_app()


@parametrize_era
@pytest.mark.parametrize(
    ("unmatched", "rule"),
    [("deny", {"resources": ["skill://pdf/*"]}), ("allow", {"resources": ["skill://payroll/*"], "deny": True})],
)
async def test_skills_follow_resource_rules(skills_app, connect, unmatched, rule, era):
    rules = [rule, {"resources": ["skill://pdf/private/*"], "deny": True}]
    expected_uris = {"skill://pdf/SKILL.md", "skill://pdf/forms.md"}
    async with await connect(skills_app, era, rules=rules, unmatched=unmatched) as client:

        async def get_skill(uri):
            return (await client.request(skill_types.GET_SKILL, skill_types.GetSkillRequestParams(uri=uri))).skill

        async def read_directory(uri):
            params = skill_types.ReadResourceDirectoryRequestParams(uri=uri)
            return await client.request(skill_types.READ_RESOURCE_DIRECTORY, params)

        [listed_skill] = (await client.request(skill_types.LIST_SKILLS, skill_types.ListSkillsRequestParams())).skills
        for listing in listed_skill, await get_skill("skill://pdf/SKILL.md"), await read_directory("skill://pdf"):
            assert {str(entry.uri) for entry in listing.resources} == expected_uris
        if era == "auto":
            for send_request, uri in (get_skill, "skill://payroll/SKILL.md"), (read_directory, "skill://pdf/private"):
                with pytest.raises(MCPError, match="policy does not allow"):
                    await send_request(uri)
