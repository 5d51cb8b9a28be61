"""Check that each policy in the docs guards an app, and that the documented output is the actual output."""

import re
from pathlib import Path

import pytest

from mcpguard import Guard
from mcpguard.testing import sandbox
from tests.docs.snippets import use_all_snippets, use_snippets
from tests.interop.calls import build_modern_request
from tests.support.asgi import CAPABILITIES_KEY, send_rpc
from tests.support.issuer import RESOURCE

pytestmark = pytest.mark.usefixtures("user_environment", "with_secret")

POLICY_HEADER = f'resource = "{RESOURCE}"\nissuers = [{{url = "https://id.example.com"}}]\n'


@use_all_snippets("toml")
async def test_documented_policy_guards_app(page, text, app, monkeypatch):
    """The guard is created from the unmodified text. The sandbox then replaces its issuer and its store."""
    for variable in re.findall(r'_env = "(\w+)"', text):
        monkeypatch.setenv(variable, "any value")
    Path("policy.toml").write_text(POLICY_HEADER + text if text.startswith("[") else text)

    async with sandbox(Guard(app, "policy.toml")) as box, box.http() as http:
        # One policy identifies access tokens by their `kind` claim.
        wrong_audience_token, valid_token = (
            box.token(kind="api", aud="https://other.example.com"),
            box.token(kind="api"),
        )
        rejected = await http.post("/mcp", **build_modern_request("server/discover", wrong_audience_token))
        assert rejected.json()["error"]["data"]["reason"] == "wrong_audience"
        assert not [call for call in app.calls if call.scope["type"] == "http"]
        assert (await http.post("/mcp", **build_modern_request("server/discover", valid_token))).status_code == 200
        assert app.calls[-1].principal.subject == "test-user"


@use_snippets("confirmation", policy="[[rules]]", expected='"arguments"')
async def test_confirmation_prompt_matches_docs(policy, expected, app, issuer):
    Path("policy.toml").write_text(policy.get_text({"https://id.example.com": issuer.url}))
    call = {"name": "delete_file", "arguments": {"path": "/notes.txt"}}
    meta = {CAPABILITIES_KEY: {"elicitation": {}}}
    response = await send_rpc(Guard(app, "policy.toml"), "tools/call", call, meta=meta, token=issuer.create_token())
    [prompt] = response.result["inputRequests"].values()
    assert prompt["params"]["message"].splitlines() == expected.get_text().splitlines()


@use_snippets("rules", policy="[implies]", session="$ mcpguard explain")
async def test_explain_output_matches_docs(policy, session, run_shell, issuer):
    replacements = {"https://id.example.com": issuer.url}
    Path("policy.toml").write_text(policy.get_text(replacements))
    command, expected = session.get_text(replacements).removeprefix("$ ").split("\n", 1)
    assert await run_shell(command, status=1) == expected
