"""Fixtures that simulate a user's machine: an empty directory, a home, a browser, a shell and only loopback."""

import ast
import asyncio
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from tests.docs import browser


@pytest.fixture
def user_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("XDG_", "MCPGUARD_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("BROWSER", shlex.join([sys.executable, browser.__file__, "%s"]))
    monkeypatch.setattr("webbrowser.open", browser.browse)


@pytest.fixture(autouse=True)
def restrict_to_loopback(monkeypatch):
    """Fail the test if it resolves any host except 127.0.0.1. A snippet may still mention other hosts."""
    getaddrinfo, blocked_hosts = socket.getaddrinfo, []

    def resolve_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            blocked_hosts.append(host)
            raise socket.gaierror(f"{host!r} is not loopback")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    yield
    assert blocked_hosts == []


@pytest.fixture
def run_python():
    """`run_python(text)` executes `text` and returns its globals. The test must call every function it defines."""
    uncalled = set()

    def run(text):
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                uncalled.add(node.name)
                node.body[:0] = ast.parse(f"_called({node.name!r})").body
        namespace = {"_called": uncalled.discard}
        exec(compile(tree, "<snippet>", "exec"), namespace)
        return namespace

    yield run
    assert uncalled == set()


def build_bash_command(script):
    assert "example.com" not in script, "script must use loopback addresses instead of example.com hosts"
    return "bash", "-e", "-o", "pipefail", "-c", script


@pytest.fixture
def run_shell():
    """`await run_shell(script)` asserts that the exit status equals `status`, and returns stdout."""

    async def run(script, *, status=0, **options):
        process = await anyio.run_process(
            build_bash_command(script), check=False, **{"stdin": subprocess.DEVNULL} | options
        )
        assert process.returncode == status, (script, process.stdout, process.stderr)
        return process.stdout.decode()

    return run


@pytest.fixture
def start_command(run_program):
    """`await start_command(command, port=)` starts a server that runs in the background until the test ends."""
    return lambda command, **options: asyncio.to_thread(
        run_program, *build_bash_command(f"exec {command}"), cwd=".", **options
    )
