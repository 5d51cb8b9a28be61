"""`mcpguard init`, and the checks of rules in `mcpguard check`."""

import sys
from urllib.parse import urlsplit

import pytest
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

from mcpguard import Guard, Policy
from mcpguard.testing import sandbox
from tests.support.findings import collect_findings, run_command
from tests.support.issuer import RESOURCE
from tests.support.node import INTEROP
from tests.support.ports import reserve_port

POLICY_HEADER = f'resource = "{RESOURCE}"\nunmatched = "deny"\nissuers = [{{ url = "https://id.example.com" }}]\n'


def create_server():
    server = MCPServer("files")
    for name, annotations in [
        ("read_file", ToolAnnotations(read_only_hint=True)),
        ("append_file", ToolAnnotations(destructive_hint=False)),
        ("delete_file", ToolAnnotations(destructive_hint=True)),
        ("run", None),
    ]:
        server.tool(name=name, annotations=annotations)(lambda: "done")
    server.prompt(name="review")(lambda: "Review it.")
    server.resource("docs://index", name="index")(lambda: "Index.")
    server.resource("users://{user}/profile", name="profile")(lambda user: user)
    return server


@pytest.fixture
async def upstream(live_server):
    await live_server.serve(create_server().streamable_http_app())
    return f"{live_server.url}/mcp"


@pytest.fixture
def policy_path(tmp_path):
    return tmp_path / "policy.toml"


@pytest.mark.usefixtures("with_secret")
async def test_init_policy_serves_listed_targets_and_denies_new_ones(upstream, policy_path):
    assert (await run_command("init", "--upstream", upstream, "--output", policy_path)).exit_code == 0
    policy = Policy.load(policy_path)
    assert [(rule.tools, bool(rule.confirm)) for rule in policy.rules if rule.tools] == [
        (("read_file",), False),
        (("append_file",), False),
        (("delete_file", "run"), True),
    ]
    assert (policy.broker.is_development, len(policy.cache.hints)) == (True, 4)
    assert (await run_command("check", "--offline", "--strict", policy_path, "--upstream", upstream)).exit_code == 0

    server = create_server()
    server.tool(name="added_later")(lambda: "done")
    async with sandbox(Guard(server.streamable_http_app(), policy)) as box, box.client(box.token()) as client:
        assert "added_later" not in [tool.name for tool in (await client.list_tools()).tools]
        assert (await client.call_tool("read_file")).content[0].text == "done"
        assert (await client.read_resource("users://ann/profile")).contents[0].text == "ann"
        assert (await client.get_prompt("review")).messages


@pytest.mark.parametrize("resource", [None, RESOURCE])
async def test_init_upstream_on_default_port_selects_next_port(upstream, policy_path, monkeypatch, resource):
    upstream_port = urlsplit(upstream).port
    monkeypatch.setattr("mcpguard.cli.init.command.DEFAULT_PORT", upstream_port)
    options = ["--resource", resource, "--issuer", "https://id.example.com"] if resource else []
    result = await run_command("init", "--upstream", upstream, "--output", policy_path, *options)
    assert f"--port {upstream_port + 1} --upstream {upstream}" in result.output
    assert Policy.load(policy_path).resource == (resource or f"http://127.0.0.1:{upstream_port + 1}/mcp")


async def test_init_loopback_resource_prints_its_port(upstream, policy_path):
    resource = "http://localhost:9100/mcp"
    result = await run_command("init", "--upstream", upstream, "--output", policy_path, "--resource", resource)
    assert "--port 9100 --upstream" in result.output


async def test_init_and_check_read_stdio_server(node, policy_path, tmp_path):
    command = "--", node, INTEROP / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js", tmp_path
    assert (await run_command("init", "--output", policy_path, *command)).exit_code == 0
    read_only_rule, _, destructive_rule = Policy.load(policy_path).rules
    assert "read_text_file" in read_only_rule.tools and "write_file" in destructive_rule.tools
    result = await run_command("check", "--strict", "--offline", policy_path, *command)
    assert (result.exit_code, "The server sent its lists" in result.output) == (0, True)


async def test_init_with_issuer_omits_development_issuer(upstream, policy_path):
    issuer_options = "--provider", "keycloak", "--issuer", "https://id.example.com/realms/main"
    await run_command("init", "--upstream", upstream, "--output", policy_path, "--resource", RESOURCE, *issuer_options)
    policy = Policy.load(policy_path)
    assert (policy.resource, policy.broker, policy.issuers[0].provider) == (RESOURCE, None, "keycloak")


async def test_init_keeps_server_text_as_text(app, live_server, policy_path):
    names = ["*", 'a"b', "x\n[[rules]]\ntools = ['*']", "${HOME}", "\x1b[2J", "größe"]
    results = {
        "server/discover": {"supportedVersions": ["2026-07-28"]},
        "tools/list": {"tools": [{"name": name, "inputSchema": {}} for name in names]},
        "prompts/list": {"prompts": []},
        "resources/list": {"resources": [{"uri": f"docs://pages/{number}"} for number in range(30)] + [{"uri": "*"}]},
        "resources/templates/list": {"resourceTemplates": [{"uriTemplate": "db://orders{?limit}"}]},
    }
    app.handler = lambda call: results[call.method]
    await live_server.serve(app, lifespan="off")
    await run_command("init", "--upstream", live_server.url, "--output", policy_path)
    assert [rule.tools + rule.resources for rule in Policy.load(policy_path).rules] == [
        ('a"b', "größe"),
        ("db://orders", "db://orders?*", "docs://pages/*"),
    ]
    assert "\x1b" not in policy_path.read_text()


async def test_init_does_not_overwrite_file(upstream, policy_path):
    policy_path.write_text("mine")
    result = await run_command("init", "--upstream", upstream, "--output", policy_path)
    assert (result.exit_code, policy_path.read_text(), "already exists" in result.output) == (1, "mine", True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Pass --upstream URL"),
        (["--upstream", "{url}", "--", "server"], "not both"),
        (["--upstream", "{url}", "--provider", "okta"], "require --issuer"),
        (["--upstream", "{url}", "--resource", RESOURCE], "invalid policy"),
        (["--upstream", "{url}"], "cannot be reached"),
        (["--", "no-such-program"], "was not found"),
        (["--", sys.executable, "-c", "raise SystemExit('no API key')"], "exited"),
        (["--stdio-env", "TEST_UNSET", "--", sys.executable], "TEST_UNSET is not set"),
    ],
)
async def test_init_with_invalid_options_writes_nothing(policy_path, arguments, expected_message):
    url = f"http://127.0.0.1:{reserve_port()}/mcp"
    result = await run_command("init", "--output", policy_path, *(argument.format(url=url) for argument in arguments))
    assert (expected_message in result.output, result.exit_code > 0, policy_path.exists()) == (True, True, False)


async def test_check_upstream_reports_unmatched_patterns_and_unreachable_tools(upstream, policy_path):
    policy_path.write_text(f"""{POLICY_HEADER}
        roles = [{{ name = "staff", tools = ["read_*"], when = "'staff' in claims.groups" }}]
        rules = [{{ tools = ["delete_flie"], resources = ["users://ann/*"] }}, {{ tools = ["run"], deny = true }}]
    """)
    findings = await collect_findings("check", "--offline", policy_path, "--upstream", upstream)
    assert findings.get_text("unmatched_pattern") == (
        "rules #1: 'delete_flie' matches none of the server's tools. Did you mean 'delete_file'?"
    )
    unreachable_text = findings.get_text("unreachable_tool")
    tool_names = ["read_file", "append_file", "delete_file", "run"]
    assert [name for name in tool_names if repr(name) in unreachable_text] == ["append_file", "delete_file"]
    assert "'run'" in findings.get_text("denied_tool")


async def test_check_unreachable_upstream_is_error(policy_path):
    policy_path.write_text(POLICY_HEADER + 'rules = [{ tools = ["*"] }]')
    findings = await collect_findings(
        "check", "--offline", policy_path, "--upstream", f"http://127.0.0.1:{reserve_port()}"
    )
    assert (findings.status, findings.get_codes("error")) == (1, {"no_upstream"})


@pytest.mark.parametrize(
    ("text", "expected_codes"),
    [
        ("rules = [{{tools = ['read_*'], {staff}}}, {{tools = ['*'], {admin}}}]", {"overlapping_conditions"}),
        ("rules = [{{tools = ['read_*'], {staff}}}, {{tools = ['write_*'], {admin}}}]", set()),
        ("{role}\nrules = [{{tools = ['delete'], confirm = 'Sure?'}}]", {"rule_bypasses_role"}),
        ("{role}\nrules = [{{tools = ['delete'], confirm = 'Sure?', grants = false}}]", set()),
    ],
)
async def test_check_warns_about_overlapping_rules_and_roles(policy_path, text, expected_codes):
    staff, admin = (f"""when = '"{group}" in claims.groups'""" for group in ("staff", "admin"))
    role = f"roles = [{{name = 'admin', tools = ['*'], {admin}}}]"
    policy_path.write_text(POLICY_HEADER + text.format(staff=staff, admin=admin, role=role))
    assert (await collect_findings("check", "--offline", policy_path)).get_codes("warning") == expected_codes


async def test_init_and_check_with_protected_upstream_send_upstream_token(
    live_server, issuer, policy_path, monkeypatch
):
    await live_server.serve(Guard(create_server().streamable_http_app(), resource=RESOURCE, issuer=issuer.url))
    upstream_options = "--upstream", f"{live_server.url}/mcp"
    init_arguments = "init", *upstream_options, "--output", policy_path
    result = await run_command(*init_arguments)
    assert result.exit_code == 1 and "(HTTP 401). Set MCPGUARD_UPSTREAM_TOKEN" in result.output

    monkeypatch.setenv("MCPGUARD_UPSTREAM_TOKEN", token := issuer.create_token())
    assert (await run_command(*init_arguments)).exit_code == 0
    assert "read_file" in policy_path.read_text() and token not in policy_path.read_text()
    assert (await run_command("check", "--offline", policy_path, *upstream_options)).exit_code == 0

    for invalid_token, expected_status in ("s3cret", 1), ("s3cret\nline", 2):
        monkeypatch.setenv("MCPGUARD_UPSTREAM_TOKEN", invalid_token)
        result = await run_command("check", "--offline", policy_path, *upstream_options)
        assert result.exit_code == expected_status
        assert "MCPGUARD_UPSTREAM_TOKEN" in result.output and "s3cret" not in result.output
