"""Third-party clients and servers with default settings, through `mcpguard serve`. Each pair is a row in the docs."""

import asyncio
import functools
import itertools
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import httpx2
import pytest

from tests.interop.matrix.clients import PACKAGES, run_inspector, run_python_client, run_typescript_client
from tests.support.node import INTEROP
from tests.support.ports import reserve_port
from tests.support.programs import ROOT, Program
from tests.support.servers import wait_until
from tests.support.serving import read_audit_records

CLIENTS = {
    "TypeScript SDK 1.x": functools.partial(run_typescript_client, "1"),
    "TypeScript SDK 2.x": functools.partial(run_typescript_client, "2"),
    "Inspector CLI": run_inspector,
    "Python SDK 2.x": run_python_client,
}
SDK_APPS = {"Python SDK 2.x": "app", "Python SDK 2.x, no sessions": "sessionless_app"}
SERVERS = ["server-everything", "server-filesystem", "fastapi-mcp", *SDK_APPS]

POLICY = """
resource = "{url}"
issuers = [{{url = "{issuer}"}}]
scopes = ["mcp"]
audit = true
unmatched = "deny"
rules = [{{tools = ["{tool}"]}}, {{tools = ["{confirmed_tool}"], confirm = "Proceed?"}}]
"""
POLICY_HINT = 'cache.hints."tools/list".ttl = "10m"'


@dataclass
class ToolCall:
    name: str
    arguments: dict
    expected_text: str

    @property
    def params(self):
        return {"name": self.name, "arguments": self.arguments}


@dataclass
class GuardedServer:
    """A server behind `mcpguard serve`. It has more tools than those of `call` and `confirmed_call`."""

    name: str
    program: Program
    call: ToolCall
    confirmed_call: ToolCall


def prepare_server(name, request, directory, programs):
    """Return the arguments for `mcpguard serve` that select the server `name`, and two calls for it."""
    node = request.getfixturevalue("node")
    if name == "server-everything":
        calls = ToolCall("echo", {"message": "hi"}, "Echo: hi"), ToolCall("get-sum", {"a": 2, "b": 3}, "is 5")
        return ["--", node, PACKAGES / name / "dist/index.js"], calls
    if name == "server-filesystem":
        (directory / "note.txt").write_text("A note")
        read_call = ToolCall("read_text_file", {"path": str(directory / "note.txt")}, "A note")
        write_call = ToolCall("write_file", {"path": str(directory / "new.txt"), "content": "x"}, "Successfully wrote")
        return ["--", node, PACKAGES / name / "dist/index.js", directory], (read_call, write_call)
    calls = ToolCall("read_note", {"title": "plan"}, "Read plan"), ToolCall("delete_note", {"title": "a"}, "Deleted a")
    if name in SDK_APPS:
        return [f"tests.interop.matrix.sdk_server:{SDK_APPS[name]}"], calls
    python, port = request.getfixturevalue("legacy_python"), reserve_port()
    upstream = programs.enter_context(Program(python, INTEROP / "matrix/fastapi_server.py", port, port=port))
    return ["--upstream", f"{upstream.url}/mcp"], calls


@pytest.fixture(scope="module", params=SERVERS)
def server(request, shared_oidc, tmp_path_factory):
    name, port, policy = request.param, reserve_port(), tmp_path_factory.mktemp("policy") / "policy.toml"
    with ExitStack() as programs:
        arguments, (call, confirmed_call) = prepare_server(name, request, tmp_path_factory.mktemp("files"), programs)
        url = f"http://127.0.0.1:{port}/mcp"
        text = POLICY.format(url=url, issuer=shared_oidc.url, tool=call.name, confirmed_tool=confirmed_call.name)
        policy.write_text(text if name in SDK_APPS else text + POLICY_HINT)
        command = sys.executable, "-m", "mcpguard", "serve", "--port", port, "--policy", policy, *arguments
        program = programs.enter_context(Program(*command, port=port))
        httpx2.get(f"{program.url}/healthz", timeout=60)
        yield GuardedServer(name, program, call, confirmed_call)


def read_documented_rows():
    section = (ROOT / "docs/compatibility.md").read_text().partition("## Results")[2].partition("\n## ")[0]
    return [line.replace("`", "").split(" | ") for line in re.findall(r"(?m)^\| (.*) \|$", section)[1:]]


@pytest.mark.parametrize("client_name", CLIENTS)
async def test_client_and_server_match_documented_row(server, client_name, oidc, node, tmp_path):
    subject = re.sub(r"\W", "", client_name)
    oidc.log_in_as(subject)
    job = {"url": f"{server.program.url}/mcp", "call": server.call.params}
    async with asyncio.timeout(120):
        report = await CLIENTS[client_name](job | {"confirmed_call": server.confirmed_call.params}, node, tmp_path)

    def find_records(method):
        records = read_audit_records(server.program)
        return [record for record in records if (record["subject"], record["method"]) == (subject, method)]

    call_text, *confirmation_outcomes = report["outcomes"]
    await wait_until(lambda: len(find_records("tools/call")) >= len(report["outcomes"]) and find_records("tools/list"))
    list_records = find_records("tools/list")
    grant_types = [request["params"]["grant_type"] for request in oidc.get_requests()]
    checks = [
        grant_types == ["authorization_code"],
        [sorted(names) for names in report["lists"]] == [sorted([server.call.name, server.confirmed_call.name])] * 2,
        list_records[1]["cache"] == "hit",
        server.call.expected_text in call_text,
    ]
    row = [server.name, client_name, list_records[1]["protocol_version"], *("yes" if ok else "no" for ok in checks)]
    row.append(describe_confirmation(server.confirmed_call, report["prompts"], confirmation_outcomes))
    assert row in read_documented_rows(), f"{row}\n{report}\n{list_records}"


def describe_confirmation(call, prompts, outcomes):
    if not prompts and "the client did not declare form elicitation" in outcomes[0]:
        return "client cannot elicit"
    has_prompts = [prompt.startswith("Proceed?") and call.name in prompt for prompt in prompts] == [True, True]
    return "yes" if has_prompts and "did not confirm" in outcomes[0] and call.expected_text in outcomes[1] else "no"


def test_documented_rows_cover_exactly_tested_pairs():
    assert [tuple(row[:2]) for row in read_documented_rows()] == [*itertools.product(SERVERS, CLIENTS)]
