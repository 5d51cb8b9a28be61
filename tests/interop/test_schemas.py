"""Argument validation, compared with zod and Pydantic, and in front of real servers."""

import json
import subprocess
from decimal import Decimal
from typing import Annotated

import pytest
from fastmcp import FastMCP
from mcp.server import MCPServer
from pydantic import AnyUrl, Field, ValidationError, create_model

from mcpguard import Guard, Policy
from mcpguard.testing import sandbox
from tests.support.asgi import build_message, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.node import INTEROP


@pytest.fixture
def is_forwarded(new_guard, app, issuer):
    guard, token = new_guard(validate_arguments=True), issuer.create_token()

    async def call_tool(schema, value):
        name = f"tool{hash(json.dumps(schema))}"
        app.handler = lambda call: {"tools": [{"name": name, "inputSchema": schema}]}
        app.calls.clear()
        response = await send_rpc(guard, "tools/call", {"name": name, "arguments": {"value": value}}, token=token)
        assert response.status == 200, schema
        return any(call.method == "tools/call" for call in app.calls)

    return call_tool


async def test_values_that_zod_accepts_are_forwarded(node, is_forwarded):
    cases = json.loads(subprocess.check_output([node, INTEROP / "zod-cases.mjs"]))  # noqa: ASYNC221
    mismatches = []
    for case in cases:
        for value, is_accepted in case["results"]:
            # A pattern may also accept non-ASCII text in Pydantic's dialect.
            is_comparable = is_accepted or str(value).isascii()
            if is_comparable and await is_forwarded(case["schema"], value) != is_accepted:
                mismatches.append((case["schema"]["properties"]["value"], str(value)[:20], is_accepted))
    assert len(cases) > 50
    assert mismatches == []


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (Annotated[str, Field(pattern=r"^\w+$")], ["Müller", "a b"]),
        (Annotated[str, Field(pattern=r"^[\w ]{1,100}$")], ["Jürgen Müller", "Müller!"]),
        (Annotated[str, Field(pattern=r"(?i)\A\d+[[:alpha:]]\z")], ["٣A", "AA"]),
        (Annotated[str, Field(pattern=r"(?x) ^ \p{Greek}+ $ # letters")], ["λ", "l"]),
        (Annotated[float, Field(multiple_of=0.1)], [0.1 + 0.2, 0.35]),
        (dict[Annotated[str, Field(pattern=r"^\w+$")], int], [{"Müller": 1}, {"Müller": "one"}]),
        (AnyUrl, ["https://de.wikipedia.org/wiki/Müller", ""]),
        (Decimal, ["1.50", []]),
        (set[int], [[10**30, 10**30 + 1], ["one"]]),
    ],
)
async def test_validation_agrees_with_pydantic(is_forwarded, annotation, values):
    model, (valid, invalid) = create_model("Arguments", value=annotation), values
    model(value=valid)
    with pytest.raises(ValidationError):
        model(value=invalid)
    assert not await is_forwarded(model.model_json_schema(), invalid)
    assert await is_forwarded(model.model_json_schema(), valid)


def build_guard(app, when):
    policy = {"resource": RESOURCE, "issuers": [{"url": "https://id.example.com"}], "unmatched": "deny"}
    return Guard(app, Policy(**policy, rules=[{"tools": ["delete"], "when": when}]))


async def call_delete(box, arguments, meta=None):
    body, headers = build_message("tools/call", {"name": "delete", "arguments": arguments}, meta=meta)
    headers |= {"authorization": f"Bearer {box.token()}", "content-type": "application/json"}
    async with box.http() as http:
        await http.post("/mcp", content=body, headers=headers | {"accept": "application/json, text/event-stream"})


async def test_only_arguments_without_condition_may_be_coerced():
    server, calls = MCPServer("files"), []

    @server.tool()
    def delete(force: bool, limit: int) -> None:
        calls.append((force, limit))

    async with sandbox(build_guard(server.streamable_http_app(host="mcp.example.com"), "args.force != true")) as box:
        await call_delete(box, {"force": "yes", "limit": 1})
        await call_delete(box, {"force": "yes", "limit": "2"})
        await call_delete(box, {"force": False, "limit": "3"})
    assert calls == [(False, 3)]


async def test_unlisted_fastmcp_version_is_rejected():
    server, calls = FastMCP("files"), []

    @server.tool(name="delete", version="1")
    def delete_v1(force: bool) -> None:
        calls.append(("1", force))

    @server.tool(name="delete", version="2")
    def delete_v2(force: str) -> None:
        calls.append(("2", force))

    async with sandbox(build_guard(server.http_app(), "args.force != true")) as box:
        for version in None, "1", "2":
            await call_delete(box, {"force": "yes"}, {"fastmcp": {"version": version}})
    assert calls == [("2", "yes")] * 2
