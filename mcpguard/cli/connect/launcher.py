"""The entry point of `mcpguard connect`. It starts to serve the host before it imports the rest of the command."""

from typing import override

import click

from .host import Host
from .snapshot import Snapshot
lazy from .command import run_connect


class _Launcher(click.Command):
    """A command that leaves its arguments, including `--help`, to `run_connect`."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return args

    @override
    def invoke(self, ctx: click.Context) -> None:
        host = Host(Snapshot(ctx.args))
        if host.snapshot.load():  # These arguments have been valid before.
            host.start()
        with run_connect.make_context(ctx.info_name, ctx.args, parent=ctx.parent, obj=host) as command_context:
            run_connect.invoke(command_context)


connect = _Launcher("connect", help="Serve the MCP server at URL to a desktop host over stdio.")
