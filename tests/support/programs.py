"""Run external programs as subprocesses. A test that requires a missing program is skipped."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.ports import reserve_port

ROOT = Path(__file__).parents[2]


def find_program(*names):
    path = os.pathsep.join([*map(str, sorted(ROOT.glob(".tools/*/bin"))), *os.get_exec_path(), "/usr/sbin"])
    for name in names:
        if executable := shutil.which(name, path=path):
            return executable
    pytest.skip(f"{names[0]} is not installed")


class Program:
    """A server subprocess. `start()` returns once `port` is open. `env` extends this process's environment."""

    def __init__(self, *command, port, env=None, cwd=ROOT):
        self.command = [str(part) for part in command]
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._options = {"env": os.environ | (env or {}), "cwd": cwd}
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115

    @property
    def output(self):
        """The text that the process has written to stdout and stderr."""
        return Path(self._log.name).read_text()

    def start(self):
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.process = subprocess.Popen(self.command, **streams, **self._options)
        deadline = time.monotonic() + 60
        while not self._is_listening():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(f"{self.command} did not open port {self.port}:\n{self.output}")
            time.sleep(0.02)

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.output)  # pytest includes it in the report of a failed test.
        self._log.close()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def run_program():
    """A factory of `Program` instances that run until the test ends."""
    with ExitStack() as programs:
        yield lambda *command, **options: programs.enter_context(Program(*command, **options))


@pytest.fixture
def redis_server(run_program, tmp_path):
    """An empty Redis server at `.url`. After `stop()`, `start()` restarts it without data on the same port."""
    port = reserve_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path]
    server = run_program(find_program("redis-server"), *options, port=port)
    server.url = f"redis://127.0.0.1:{port}"
    return server


@pytest.fixture
def nginx(run_program, tmp_path_factory):
    """`nginx(config, port=...)` starts nginx with `config` as the content of its `http` block."""
    executable = find_program("nginx")

    def start(config, *, port):
        directory = tmp_path_factory.mktemp("nginx")
        buffers = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{buffer}_temp_path {buffer};" for buffer in buffers)
        (directory / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}\n"
            f"http {{ access_log off; {paths}\n{config}\n}}"
        )
        return run_program(executable, "-p", directory, "-c", "nginx.conf", port=port)

    return start


@pytest.fixture(scope="session")
def chromium():
    """The path of Chromium, for Playwright's `executable_path`."""
    return find_program("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def legacy_python():
    """The path of an interpreter that has `mcp` 1.x, uvicorn and mcpguard installed."""
    python = ROOT / ".venv-legacy/bin/python"
    if not python.exists():
        pytest.skip("the mcp 1.x environment is missing: run `make test`")
    return str(python)
