"""The options of `mcpguard serve`, and their validation."""

import functools
import os
from pathlib import Path
from typing import Any, override

import click
from click.core import ParameterSource

from ...oauth.urls import split_url
from ...policy import PolicyError
from ...policy.base import require_extra
from ...policy.field_types import read_secret_from_env

# These need the `serve` extra.
lazy from .supervisor import run_server
lazy from .worker import ServeOptions

DEFAULT_PORT = 8000
UPSTREAM_TOKEN_ENV_VAR = "MCPGUARD_UPSTREAM_TOKEN"

_PORT_RANGE = click.IntRange(1, 65535)
_POSITIVE_SECONDS = click.FloatRange(0, min_open=True)
_TARGET_LABELS = {"app": "MODULE:APP", "upstream_url": "--upstream URL", "command": "-- COMMAND"}


class _EnvironmentOption(click.Option):
    """An option that defaults to an environment variable: `--log-level` to `MCPGUARD_LOG_LEVEL`."""

    def __init__(self, declarations: list[str], **attributes: Any) -> None:
        attributes.setdefault("envvar", f"MCPGUARD_{declarations[0].removeprefix('--').replace('-', '_').upper()}")
        super().__init__(declarations, show_envvar=True, **attributes)

    @override
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # For a Service named `mcpguard`, Kubernetes sets MCPGUARD_PORT to its address in every pod.
        return None if self.type is _PORT_RANGE and value and value.startswith("tcp://") else value


class _ServeCommand(click.Command):
    """A command that passes the arguments after `--` as the parameter `command`."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = args.index("--") if "--" in args else len(args)
        remaining_arguments = super().parse_args(ctx, args[:index])
        ctx.params["command"] = tuple(args[index + 1 :])
        return remaining_arguments


_option = functools.partial(click.option, cls=_EnvironmentOption)


def _validate_upstream_url(context: click.Context, option: click.Parameter, url: str | None) -> str | None:
    if url is not None:
        try:
            split_url(url)
        except ValueError as error:
            raise click.BadParameter(f"{error} (http:// is also allowed)") from None
    return url


def _validate_probe_path(context: click.Context, option: click.Parameter, path: str) -> str:
    if not path.startswith("/"):
        raise click.BadParameter(f"must begin with a slash, got {path!r}")
    return path


def read_upstream_credential() -> dict[str, str]:
    """Return the `Authorization` header for `MCPGUARD_UPSTREAM_TOKEN`, or no header if the variable is not set."""
    if UPSTREAM_TOKEN_ENV_VAR not in os.environ:
        return {}
    try:
        token = read_secret_from_env(UPSTREAM_TOKEN_ENV_VAR).strip()
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not (token.isascii() and token.isprintable()):  # An HTTP client's error would quote the token.
        raise click.UsageError(f"{UPSTREAM_TOKEN_ENV_VAR} must contain only printable ASCII characters")
    return {"authorization": f"Bearer {token}"}


def _read_upstream_headers(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    headers = read_upstream_credential()
    try:
        for pair in pairs:
            name, _, variable = pair.partition("=")
            if not variable.isidentifier():
                # The value is not echoed: the user may have passed the credential itself.
                raise click.BadParameter("expected NAME=VARIABLE: a header name and an environment variable name")
            headers[name.lower()] = read_secret_from_env(variable).strip()
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return headers


def read_server_environment(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> dict[str, str]:
    """Return the variables that `--stdio-env` names."""
    for name in names:
        if not name.isidentifier():  # The text is not echoed: the user may have passed NAME=VALUE.
            raise click.BadParameter("expected the name of an environment variable, without a value")
        if name.startswith("MCPGUARD_"):
            raise click.BadParameter(f"{name} belongs to mcpguard, and is never passed to a server")
        if name not in os.environ:
            raise click.BadParameter(f"the environment variable {name} is not set")
    return {name: os.environ[name] for name in names}


def _validate_target(context: click.Context, options: dict[str, Any]) -> None:
    """Raise `click.UsageError` unless there is one server, and every option on the command line applies to it."""
    targets = [name for name in _TARGET_LABELS if options[name]]
    if len(targets) != 1:
        raise click.UsageError("Pass either MODULE:APP or --upstream URL or -- COMMAND.")
    for parameter in context.command.params:
        name = parameter.name or ""
        if name == "is_factory":
            allowed_targets = ["app"]
        elif name.startswith("upstream_"):
            allowed_targets = ["upstream_url", "command"] if name == "upstream_timeout" else ["upstream_url"]
        else:
            allowed_targets = ["command"] if name.startswith("stdio_") else targets
        if targets[0] not in allowed_targets and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            labels = " or ".join(_TARGET_LABELS[target] for target in allowed_targets)
            raise click.UsageError(f"{parameter.opts[0]} needs {labels}.")
    if options["command"] and options["worker_count"] > 1:
        raise click.UsageError("A stdio server needs --workers 1, because one worker owns each session's process.")


@click.command(cls=_ServeCommand, context_settings={"show_default": True})
@click.argument("app", required=False, metavar="[MODULE:APP | -- COMMAND...]", envvar="MCPGUARD_APP")
@_option(
    "--policy",
    "policy_path",
    required=True,
    type=click.Path(path_type=Path),
    help="The policy file. SIGHUP reloads it.",
)
@_option("--factory", "is_factory", is_flag=True, help="APP is a function that returns the app.")
@_option(
    "--upstream",
    "upstream_url",
    metavar="URL",
    callback=_validate_upstream_url,
    help="The MCP endpoint to forward to, instead of APP.",
)
@_option(
    "--upstream-header",
    "upstream_headers",
    metavar="NAME=VARIABLE",
    multiple=True,
    callback=_read_upstream_headers,
    help=f"Send a header read from an environment variable. {UPSTREAM_TOKEN_ENV_VAR} is sent as a bearer token.",
)
@_option(
    "--upstream-token",
    "upstream_token_name",
    metavar="NAME",
    envvar=f"{UPSTREAM_TOKEN_ENV_VAR}_NAME",
    help="Send each user's token for the policy's [downstream.NAME] as the bearer token.",
)
@_option("--upstream-claim", "upstream_claims", metavar="NAME", multiple=True, help="Send this claim upstream.")
@_option(
    "--upstream-timeout",
    type=_POSITIVE_SECONDS,
    default=300,
    help="Read timeout for the upstream or COMMAND, in seconds.",
)
@_option(
    "--stdio-env",
    metavar="NAME",
    multiple=True,
    callback=read_server_environment,
    help="Pass this environment variable to COMMAND.",
)
@_option("--stdio-shared", is_flag=True, help="Let all users share one process of COMMAND.")
@_option("--stdio-forward-roots", is_flag=True, help="Let COMMAND ask for roots, which may widen its file access.")
@_option("--stdio-max-processes", type=click.IntRange(1), default=32, help="The limit on processes of COMMAND.")
@_option("--stdio-max-processes-per-user", type=click.IntRange(1), default=4, help="The same limit for one user.")
@_option("--stdio-idle-timeout", type=_POSITIVE_SECONDS, default=600, help="Seconds until an unused process stops.")
@_option("--host", default="127.0.0.1", help="The address to listen on.")
@_option("--port", type=_PORT_RANGE, default=DEFAULT_PORT, help="The port to listen on.")
@_option("--workers", "worker_count", type=click.IntRange(1), default=1, help="The number of worker processes.")
@_option("--health-path", default="/healthz", callback=_validate_probe_path, help="The liveness probe's path.")
@_option("--ready-path", default="/readyz", callback=_validate_probe_path, help="The readiness probe's path.")
@_option(
    "--drain",
    "drain_period",
    type=click.IntRange(0),
    default=0,
    help="Seconds to keep serving after SIGTERM, while the readiness probe fails.",
)
@_option(
    "--grace",
    "grace_period",
    type=click.IntRange(0),
    default=25,
    help="Seconds to wait for running requests after the drain period.",
)
@_option("--metrics-port", type=_PORT_RANGE, help="Serve Prometheus metrics on this port.")
@_option("--metrics-host", default="127.0.0.1", help="The address for --metrics-port.")
@_option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
def serve(**options: Any) -> None:
    """Serve an ASGI MCP app, the server at --upstream, or the stdio server COMMAND behind a policy.

    The exit status is 1 if the server cannot start.
    """
    _validate_target(click.get_current_context(), options)
    try:
        require_extra("serve", "uvicorn")
        require_extra("serve", "httptools")
        if options["metrics_port"]:
            require_extra("prometheus", "prometheus_client")
        run_server(ServeOptions(**options))
    except PolicyError as error:
        raise click.ClickException(str(error)) from None
