import os
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")
pytest_plugins = [
    "tests.support.asgi",
    "tests.support.issuer",
    "tests.support.logins",
    "tests.support.mock_oauth",
    "tests.support.node",
    "tests.support.oidc",
    "tests.support.programs",
    "tests.support.properties",
    "tests.support.secret",
    "tests.support.servers",
    "tests.support.serving",
    "tests.support.stores",
    "tests.support.streams",
    "tests.support.tls",
]

INTEGRATION_PATHS = [
    Path(__file__).parent / name
    for name in ("conformance", "docs", "interop", "cli", "proxy", "test_examples.py", "test_installed.py")
]
# Every other fixture that starts a server or a subprocess, such as `issuer` or `oidc`, depends on one of these.
INTEGRATION_FIXTURES = {"new_live_server", "run_program", "node", "chromium", "legacy_python"}


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def session_state_directory(tmp_path_factory):
    """Keep guards that outlive a test out of the user's state directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MCPGUARD_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_directory(monkeypatch):
    """The value of `MCPGUARD_STATE_DIR`: a new directory that the test's guards and subprocesses share."""
    with tempfile.TemporaryDirectory(prefix="mcpguard-state-", ignore_cleanup_errors=True) as path:
        monkeypatch.setenv("MCPGUARD_STATE_DIR", path)
        yield Path(path)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if any test is skipped")


def pytest_configure():
    # A shell's background job ignores SIGINT. Subprocesses would inherit that, and tests could not interrupt them.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # `filterwarnings` in pyproject.toml covers only this process, so pass equivalent filters to subprocesses.
    categories = "DeprecationWarning", "PendingDeprecationWarning", "FutureWarning"
    filters = ",".join(rf"error::{category}:/mcpguard(\.|$)/" for category in categories)
    os.environ.setdefault("PYTHONWARNINGS", filters)


def is_integration_test(item):
    if any(item.path.is_relative_to(path) for path in INTEGRATION_PATHS):
        return True
    if INTEGRATION_FIXTURES.intersection(item.fixturenames):
        return True
    # A fixture that is parametrized by store type requests `redis_server` at run time, which `fixturenames` omits.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and "redis" in value.split() for value in parameters)


@pytest.hookimpl(tryfirst=True)  # The marker must be set before `-m` deselects tests.
def pytest_collection_modifyitems(items):
    for item in filter(is_integration_test, items):
        item.add_marker(pytest.mark.integration)


def pytest_sessionfinish(session):
    is_xdist_worker = hasattr(session.config, "workerinput")
    if is_xdist_worker or not session.config.getoption("--no-skips"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter.stats.get("skipped"):
        reporter.write_line("\n--no-skips: each skipped test counts as a failure", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
