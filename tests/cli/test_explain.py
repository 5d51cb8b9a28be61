import asyncio

import pytest
from click.testing import CliRunner

from mcpguard.cli import main
from tests.support.issuer import RESOURCE
from tests.support.programs import ROOT

RULES = """
[implies]
admin = ["write"]

[[rules]]
tools = ["delete"]
scopes = ["write"]
when = "args.owner == claims.sub"
confirm = "Sure?"

[[rules]]
tools = ["del*"]
deny = true
enforce = false

[[rules]]
resources = ["docs://*"]
anonymous = true

[[limits]]
tools = ["delete"]
rate = "5/minute"
"""
DELETE_OPTIONS = "--tool", "delete", "--args", '{"owner": "alice"}'


@pytest.fixture
def run_explain(issuer, tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text(
        f'resource = "{RESOURCE}"\nscopes = ["mcp"]\nunmatched = "deny"\n[[issuers]]\nurl = "{issuer.url}"\n{RULES}'
    )

    def invoke_command(*arguments, token=None, policy=path):
        return asyncio.to_thread(CliRunner().invoke, main, ["explain", str(policy), *arguments], input=token)

    return invoke_command


async def test_explain_allowed_call_prints_checks_rules_and_outcome(run_explain, issuer):
    result = await run_explain(*DELETE_OPTIONS, token=issuer.create_token(scope="mcp admin") + "\n")
    assert result.exit_code == 0
    assert result.output.splitlines() == [
        "token      verified: issuer, audience, lifetime",
        f"principal  subject 'alice', client 'app', issuer {issuer.url}",
        "scopes     has admin mcp write; every token needs mcp",
        "request    tools/call delete",
        'limit #1   tools = ["delete"]: 5 per 1 minute, per subject',
        'rule #1    met: tools = ["delete"], scopes = ["write"], '
        "when = 'args.owner == claims.sub', "
        'confirm = "Sure?"',
        'rule #2    NOT MET (denied), dry run: tools = ["del*"], deny = true',
        "listed     yes",
        "arguments  must also match the tool's schema, which only the running app can provide",
        "confirm    the user must first confirm 'Sure?'",
        "outcome    allowed",
    ]


async def test_explain_invalid_token_prints_reason_but_not_token(run_explain, issuer):
    token = issuer.create_token(aud="https://other.example.com")
    result = await run_explain(*DELETE_OPTIONS, token=token)
    assert result.exit_code == 1
    assert "rejected with 401. wrong_audience" in result.output
    assert "https://other.example.com" in result.output
    assert token not in result.output


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        ((*DELETE_OPTIONS, "--claims", '{"sub": "alice", "scope": "mcp"}'), 1, "challenge  scopes: mcp write"),
        ((*DELETE_OPTIONS, "--claims", '{"sub": "alice", "scope": "write"}'), 1, "403. insufficient_scope"),
        ((*DELETE_OPTIONS, "--claims", '{"sub": "bob", "scope": "mcp write"}'), 1, "condition_failed: it gave false"),
        (("--tool", "delete", "--claims", '{"sub": "bob", "scope": "mcp write"}'), 1, "it found no 'owner'"),
        ((*DELETE_OPTIONS, "--claims", '{"sub": "a", "iss": "https://other.example.com"}'), 1, "unknown_issuer"),
        ((*DELETE_OPTIONS, "--anonymous"), 1, "401. missing_token"),
        (("--prompt", "p", "--anonymous"), 1, "no rule or role grants this"),
        (("--resource", "docs://a", "--anonymous"), 0, "rule #3    met"),
        (("--resource", "docs://../a", "--anonymous"), 1, "ambiguous_uri"),
        (("--method", "resources/subscribe", "--params", '{"uri": "docs://a"}', "--anonymous"), 0, "rule #3"),
        (("--tool", "\x1b[2J", "--anonymous"), 1, "\\x1b[2J"),
        (("--method", "notifications/initialized", "--anonymous"), 0, "allowed"),
        ((*DELETE_OPTIONS, "--claims", r'{"sub": "\ud800"}'), 2, "not JSON"),
        (("--resource", "docs://a", "--args", "{}", "--anonymous"), 2, "Only --tool and --prompt"),
        ((*DELETE_OPTIONS, "--claims", '{"sub": "a", "iss": []}'), 1, "unknown_issuer"),
        ((*DELETE_OPTIONS, "--claims", "{}", "--anonymous"), 2, "not both"),
        (DELETE_OPTIONS, 2, "Pipe a token"),
        (("--anonymous",), 2, "Pass exactly one of"),
        ((*DELETE_OPTIONS, "--claims", "{"), 2, "not JSON"),
        ((*DELETE_OPTIONS, "--claims", "[]"), 2, "a JSON object"),
    ],
)
async def test_explain_arguments_determine_output_and_exit_status(run_explain, arguments, exit_code, expected_text):
    result = await run_explain(*arguments)
    assert expected_text in result.output
    assert result.exit_code == exit_code


async def test_explain_unreadable_policy_is_usage_error(run_explain):
    result = await run_explain(*DELETE_OPTIONS, "--anonymous", policy="missing.toml")
    assert result.exit_code == 2
    assert "missing.toml: cannot be read" in result.output


async def test_explain_challenge_uses_scope_prefix_of_issuer(run_explain):
    result = await run_explain("--tool", "a", "--claims", '{"sub": "a"}', policy=ROOT / "policies/entra.toml")
    assert "challenge  scopes: https://mcp.example.com/mcp/mcp" in result.output


async def test_explain_without_anonymous_rule_requires_token(run_explain):
    result = await run_explain("--tool", "search", "--anonymous", policy=ROOT / "policies/read-only.toml")
    assert "rejected with 401. missing_token: No rule is anonymous" in result.output


async def test_explain_claims_with_broker_need_no_secrets(run_explain):
    result = await run_explain("--tool", "a", "--claims", '{"sub": "a"}', policy=ROOT / "policies/broker-github.toml")
    assert "principal  subject 'a'" in result.output


@pytest.mark.parametrize(
    ("group", "arguments", "expected_status", "expected_text"),
    [
        ("staff", ["--tool", "get_order"], 0, "role       'staff' held"),
        ("staff", ["--tool", "cancel_order"], 1, "role       'admin' NOT HELD"),
        ("admin", ["--tool", "call_tool", "--args", '{"name": "delete_order"}'], 1, "dispatch   tools/call"),
        ("admin", ["--tool", "delete_order"], 1, "rejected with a tool error"),
    ],
)
def test_explain_shows_roles_and_dispatched_targets(group, arguments, expected_status, expected_text):
    claims = f'{{"sub": "ann", "scope": "mcp", "groups": ["{group}"]}}'
    result = CliRunner().invoke(main, ["explain", str(ROOT / "policies/roles.toml"), "--claims", claims, *arguments])
    assert (result.exit_code, expected_text in result.output) == (expected_status, True)
