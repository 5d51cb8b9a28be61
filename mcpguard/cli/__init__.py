"""The `mcpguard` command."""

import pkgutil

import click

COMMANDS = frozendict(
    cache="mcpguard.cli.cache:cache",
    call="mcpguard.cli.call:call",
    check="mcpguard.cli.check:check",
    connect="mcpguard.cli.connect:connect",
    demo="mcpguard.cli.demo:demo",
    doctor="mcpguard.cli.doctor:doctor",
    explain="mcpguard.cli.explain:explain",
    grants="mcpguard.cli.grants:grants",
    init="mcpguard.cli.init:init",
    login="mcpguard.cli.login:login",
    logout="mcpguard.cli.logout:logout",
    revoke="mcpguard.cli.revoke:revoke",
    serve="mcpguard.cli.serve:serve",
    status="mcpguard.cli.status:status",
    token="mcpguard.cli.token:token",
)
"""The import path of each subcommand."""


class _LazyGroup(click.Group):
    """A group that imports a subcommand on first use, so that it loads no other subcommand's dependencies."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(COMMANDS[cmd_name])
        return command


@click.group(cls=_LazyGroup)
@click.version_option(package_name="mcpguard-asgi")
def main() -> None:
    """Protect MCP servers, and call protected servers."""
