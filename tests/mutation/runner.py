"""Run pytest in forks of this process, which imports the libraries once but never imports mcpguard."""

import asyncio
import contextlib
import gc
import importlib.util
import itertools
import json
import os
import resource
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import coverage
import pytest
import uvicorn.server

BASELINE_PATH, REPORTS_PATH = Path("baseline.json"), Path("reports.jsonl")
SLOW_PATHS = "conformance docs interop properties test_examples.py test_installed.py broker/test_chromium.py"
# The default core, sysmon, records each line only once, so it would credit a line to only the first test that runs it.
COVERAGE_CONFIG = """
[run]
core = ctrace
source_pkgs = mcpguard
parallel = true
sigterm = true
data_file = {}
context = ${{TEST}}
"""
PYTEST_OPTIONS = ["--tb=no", "--disable-plugin-autoload", "-panyio.pytest_plugin", "-ptime_machine"]
MAX_SECONDS_PER_MUTANT = 60  # Limits the total baseline duration of the selected tests.


class ReportRecorder:
    """A pytest plugin that records the outcome of each test."""

    def pytest_runtest_makereport(self, item, call):
        with REPORTS_PATH.open("a") as file:
            print(json.dumps([item.nodeid, call.duration, call.excinfo and call.excinfo.typename]), file=file)


def run_pytest(tests, *options, timeout=0, plugin=None):
    """Return pytest's exit status, and the test id, duration and exception name for each phase of each test."""
    REPORTS_PATH.write_text("")
    if not (child := os.fork()):
        try:
            os.setsid()
            signal.alarm(timeout)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
            resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
            os.dup2(os.open("pytest.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            os.dup2(1, 2)
            # uvicorn sleeps for 0.1 to 0.2 seconds at shutdown, which is most of a typical test's duration.
            uvicorn.server.asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": lambda _: asyncio.sleep(0.005)})
            os._exit(pytest.main([*tests, *PYTEST_OPTIONS, *options], [plugin or ReportRecorder()]))
        finally:
            os._exit(pytest.ExitCode.INTERNAL_ERROR)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    return status, [json.loads(line) for line in REPORTS_PATH.read_text().splitlines()]


class CoverageRecorder(ReportRecorder):
    """Also records the lines that each test covers, including those in its subprocesses."""

    def pytest_sessionstart(self):
        Path("coverage.ini").write_text(COVERAGE_CONFIG.format(Path(".coverage").resolve()))
        os.environ["COVERAGE_PROCESS_START"] = str(Path("coverage.ini").resolve())
        self.coverage = coverage.Coverage(config_file="coverage.ini")
        self.coverage.start()

    def pytest_runtest_logstart(self, nodeid):
        os.environ["TEST"] = nodeid
        self.coverage.switch_context(nodeid)

    def pytest_sessionfinish(self):
        self.coverage.stop()
        self.coverage.save()
        Path("modules.txt").write_text("\n".join(sys.modules))


class MutationRunner:
    def __init__(self, tests):
        if not BASELINE_PATH.exists():
            _, reports = run_pytest(
                tests,
                "-ppytest_timeout",
                *(f"--ignore=tests/{name}" for name in SLOW_PATHS.split()),
                plugin=CoverageRecorder(),
            )
            coverage.Coverage().combine()
            BASELINE_PATH.write_text(json.dumps(reports))
        reports = json.loads(BASELINE_PATH.read_text())
        failed = {test for test, _, error in reports if error}
        self.durations = {test: 0 for test, _, _ in reports if test not in failed}
        for test, duration, _ in reports:
            if test not in failed:
                self.durations[test] += duration
        self.data = coverage.CoverageData(".coverage")
        self.data.read()
        for name in Path("modules.txt").read_text().split():
            if not name.startswith(("mcpguard", "tests", "benchmarks", "examples")) and "__main__" not in name:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        assert "mcpguard" not in sys.modules
        gc.freeze()
        self.passing_tests = set()

    def select_tests(self, mutant):
        """Return the tests to run (the mutant's own package first, then by duration), and the number of candidates."""
        by_line = self.data.contexts_by_lineno(str(mutant.path.resolve()))
        # Finally, any test that covers the file: coverage credits few tests with an import-time or memoized line.
        groups = [*(by_line.get(line, []) for line in mutant.lines), set().union(*by_line.values())]
        package_parts = mutant.path.with_suffix("").parts[1:]

        def get_sort_key(test):
            return -sum(part in _get_test_file(test) for part in package_parts), self.durations[test], test

        tests = dict.fromkeys(
            test for group in groups for test in sorted(self.durations.keys() & group, key=get_sort_key)
        )
        elapsed = itertools.accumulate(map(self.durations.get, tests), initial=0)
        return [test for test, before in zip(tests, elapsed, strict=False) if before < MAX_SECONDS_PER_MUTANT], len(
            tests
        )

    def evaluate_mutant(self, mutant):
        """Return a status and its detail. A test kills `mutant` only if it fails alone with it and passes without."""
        (tests, covering_count), batch_size = self.select_tests(mutant), 1
        pending = list(tests)
        while pending:
            batch = sorted(pending[:batch_size], key=_get_test_file)  # Set up each module's fixtures once.
            with _apply_mutant(mutant):
                test, error = self.find_first_failure(batch)
                if test and len(batch) > 1:
                    _, error = self.find_first_failure([test])
            if error and (test in self.passing_tests or not self.find_first_failure([test])[0]):
                self.passing_tests.add(test)
                return "killed", f"{error} in {test}"
            completed = batch[: batch.index(test) + 1] if test else batch
            pending, batch_size = [test for test in pending if test not in completed], batch_size * 8
        return "survived", f"{len(tests)} of {covering_count} tests"

    def find_first_failure(self, tests):
        status, reports = run_pytest(tests, "-x", timeout=15 + int(3 * sum(map(self.durations.get, tests))))
        failures = [(test, error) for test, _, error in reports if error]
        if status and not failures:
            error = "timeout" if status == -signal.SIGALRM else f"pytest exit status {status}"
            return reports[-1][0] if reports else tests[0], error
        return failures[0] if failures else (None, None)


def _get_test_file(test):
    return test.partition("::")[0]


@contextlib.contextmanager
def _apply_mutant(mutant):
    def write_source(source):
        mutant.path.write_text(source)
        Path(importlib.util.cache_from_source(mutant.path)).unlink(missing_ok=True)

    original = mutant.path.read_text()
    write_source(mutant.source)
    try:
        yield
    finally:
        write_source(original)
