"""Commands, run in process so that imports do not hide their growth, and the test sandbox."""

import asyncio

from click.testing import CliRunner
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.growth import register_check
from benchmarks.growth.stdio import STDIO_SERVER
from benchmarks.messages import RESOURCE, create_tool_list
from benchmarks.processes import run_app_server
from mcpguard.cli import main
from mcpguard.testing import sandbox

_RULE_TEMPLATES = (
    'tools = ["tool_{n}", "group_{n}_*"]\nscopes = ["scope_{n}"]',
    'resources = ["data://team-{n}/*"]\nscopes = ["scope_{n}"]',
    'tools = ["*_{n}"]\nwhen = \'"team-{n}" in claims.groups\'',
)


@register_check("command.explain", 100, "rules")
async def create_explain(context, rule_count):
    claims = '{"sub": "alice", "scope": "scope_0"}'
    return _create_command("explain", _write_policy(context, 0, rule_count), "--tool", "tool_0", "--claims", claims)


@register_check("command.check-rules", 20, "rules")
async def create_rule_check(context, rule_count):
    return _create_command("check", "--offline", _write_policy(context, 0, rule_count))


@register_check("command.check-policies", 10, "policies")
async def create_policy_check(context, policy_count):
    return _create_command("check", "--offline", *(_write_policy(context, index, 20) for index in range(policy_count)))


@register_check("command.doctor", 50, "tools")
async def create_doctor(context, tool_count):
    server = await context.enter_context(run_app_server(create_unprotected_app, tool_count=tool_count))
    return _create_command("doctor", server.url)


@register_check("command.init", 50, "tools")
async def create_init(context, tool_count):
    path = context.directory / f"policy-{tool_count}.toml"
    run_init = _create_command("init", "--output", str(path), "--", *STDIO_SERVER, str(tool_count))

    async def write_new_policy():
        path.unlink(missing_ok=True)
        await run_init()

    return write_new_policy


@register_check("command.check-server", 50, "tools and rules")
async def create_server_check(context, count):
    path = context.directory / f"policy-{count}.toml"
    rules = "".join(f'[[rules]]\ntools = ["search_{n}"]\n' for n in range(count))
    path.write_text(_format_preamble(context, 0) + rules)
    return _create_command("check", "--offline", str(path), "--", *STDIO_SERVER, str(count))


@register_check("sandbox.clients", 1, "clients")
async def create_sandbox_test(context, client_count):
    guard = context.create_guard()

    async def run_test():
        async with sandbox(guard) as test_sandbox:
            for index in range(client_count):
                async with test_sandbox.http(test_sandbox.token(sub=str(index))) as http:
                    response = await http.post(RESOURCE, json={"jsonrpc": "2.0", "id": 1, "method": "ping"})
                    response.raise_for_status()

    return run_test


def create_unprotected_app(tool_count):
    """Return a server whose one result is valid for both `server/discover` and `tools/list`."""
    result = create_tool_list(tool_count, capabilities={"tools": {}}, ttlMs=1000, cacheScope="public")
    response = JSONResponse({"jsonrpc": "2.0", "id": 1, "result": result})
    return Starlette(routes=[Route("/mcp", response, methods=["POST"])])


def _format_preamble(context, index):
    return f'resource = "{RESOURCE}/{index}"\nunmatched = "deny"\n[[issuers]]\nurl = "{context.issuer.url}"\n'


def _write_policy(context, index, rule_count):
    rules = "".join(f"[[rules]]\n{_RULE_TEMPLATES[n % 3].format(n=n)}\n" for n in range(rule_count))
    path = context.directory / f"policy-{index}-{rule_count}.toml"
    path.write_text(_format_preamble(context, index) + rules)
    return str(path)


def _create_command(*arguments):
    async def run_command():
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments)  # Commands start their own event loop.
        assert result.exit_code == 0, (result.output, result.exception)

    return run_command
