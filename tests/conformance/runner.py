"""Run the official conformance suite in a network namespace, because its mock servers listen on every interface.

A server under test must be in the same namespace: pass `run_isolated` a script that starts both.
"""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.node import INTEROP
from tests.support.programs import ROOT, find_program

PACKAGE = INTEROP / "node_modules/@modelcontextprotocol/conformance"
REVISION = "2026-07-28"


def build_suite_command(node, *arguments):
    """Return the suite's command line, as in `build_suite_command(node, "server", "--url", url)`."""
    return [node, str(PACKAGE / "dist/index.js"), *map(str, arguments)]


@functools.cache
def _get_namespace_command():
    setup = f'{find_program("ip")} link set lo up && exec "$@"'
    prefix = [find_program("unshare"), "--map-root-user", "--net", "sh", "-c", setup, "sh"]
    probe = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"cannot create a network namespace: {probe.stderr}")
    return prefix


def run_isolated(*command, timeout=100):
    """Run `command` from the project's root in a new network namespace. `stdout` has both streams."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [*_get_namespace_command(), *map(str, command)], cwd=ROOT, env=env, text=True, timeout=timeout, **streams
    )


def get_required_scenarios(role):
    """Return the scenarios that `REVISION` requires of `role` ("client" or "server"), or [] without the suite."""
    path = PACKAGE / f"requirements/{REVISION}.yaml"
    section = path.read_text().partition(f"\n{role}:\n")[2].partition("\n\n")[0] if path.exists() else ""
    return [line.split()[1] for line in section.splitlines() if line.startswith("  - ")]


def read_checks(output_dir):
    """Return the checks that a run saved in `output_dir`. Each has an `id` and a `status`."""
    return [check for path in Path(output_dir).rglob("checks.json") for check in json.loads(path.read_text())]
