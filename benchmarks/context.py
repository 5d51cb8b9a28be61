"""The resources of one benchmark, and the child process in which it runs."""

import gc
import logging
import multiprocessing
import os
import secrets
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from unittest import mock

import uvloop

import mcpguard
from benchmarks.apps import noop_app
from benchmarks.issuer import MockIssuer
from benchmarks.messages import RESOURCE
from benchmarks.processes import find_free_port, run_server
from benchmarks.timing import measure_cpu_times
from mcpguard.testing import serving

FIVE_RULES = [
    {"tools": ["search_*"], "scopes": ["mcp"]},
    {"tools": ["search_4*"], "scopes": ["admin"]},
    {"tools": ["delete_*"], "scopes": ["write"], "when": "args.owner == claims.sub"},
    {"prompts": ["*"], "resources": ["data://*"]},
    {"resources": ["file:///etc/*"], "deny": True},
]


class BenchmarkContext:
    """An issuer, a valid token and a temporary directory. All that it starts is stopped when the benchmark ends."""

    def __init__(self, exit_stack, issuer, *, quick):
        self.issuer = issuer
        self.quick = quick
        self.token = issuer.create_token()
        self.secret = secrets.token_urlsafe(32)
        self.directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        self.enter_context = exit_stack.enter_async_context

    def create_guard(self, app=noop_app, *, with_secret=False, package=mcpguard, **settings):
        """Return a `package.Guard` that trusts the issuer.

        `rules` imply `unmatched="deny"`. `rules` and `store` imply `with_secret`, which enables binding.
        """
        defaults = {"resource": RESOURCE}
        if "broker" not in settings and "issuers" not in settings:
            defaults["issuer"] = self.issuer.url
        if "rules" in settings:
            defaults["unmatched"] = "deny"
        needs_secret = with_secret or "rules" in settings or "store" in settings
        with mock.patch.dict(os.environ, {"MCPGUARD_SECRET": self.secret} if needs_secret else {}):
            return package.Guard(app, **defaults | settings)

    async def start_app(self, app):
        """Run the lifespan of `app` until the benchmark ends, and return `app`."""
        await self.enter_context(serving(app))
        return app

    async def create_store_url(self, kind):
        """Return the URL of a new, empty store. `kind` is "redis" or "sqlite"."""
        if kind == "sqlite":
            return f"sqlite:///{self.directory}/{secrets.token_hex(4)}.db"
        port = find_free_port()
        options = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", self.directory
        await self.enter_context(run_server("redis-server", *options, port=port))
        return f"redis://127.0.0.1:{port}"

    async def measure_cpu_times(self, **operations):
        """Return the CPU time in microseconds for one call of each async function."""
        round_count, sample_seconds = (1, 0.01) if self.quick else (9, 0.1)
        return await measure_cpu_times(operations, round_count=round_count, sample_seconds=sample_seconds)


def run_with_context(measure, *arguments, quick):
    """Return the result of `await measure(context, *arguments)`, in a new event loop."""

    async def run():
        async with MockIssuer() as issuer, AsyncExitStack() as exit_stack:
            return await measure(BenchmarkContext(exit_stack, issuer, quick=quick), *arguments)

    logging.disable(logging.WARNING)
    for name in [name for name in os.environ if name.startswith("MCPGUARD_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as state_directory:
        os.environ["MCPGUARD_STATE_DIR"] = state_directory
        return uvloop.run(run())


def run_isolated(name, measure, *arguments, quick):
    """Call `run_with_context` in a forked process, so that no heap or global state carries over between benchmarks.

    If `measure` raises an exception, print it under `name` and return None.
    """
    gc.freeze()  # Otherwise the child's first full collection copies every inherited page during a measurement.
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as executor:
        future = executor.submit(run_with_context, measure, *arguments, quick=quick)
        if error := future.exception():
            print(f"{name} failed:", file=sys.stderr)
            traceback.print_exception(error)
            return None
        return future.result()
