"""The official client suite, on the SDK's client over `OAuth`."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.conformance.runner import REVISION, build_suite_command, get_required_scenarios, read_checks, run_isolated
from tests.support.programs import find_program

EXTENSIONS = [
    "auth/client-credentials-basic",
    "auth/client-credentials-jwt",
    "auth/enterprise-managed-authorization",
    "auth/dpop",
    "auth/dpop-nonce",
]
# The suite sees only requests, so it passes a client that crashes, or that stops for the wrong reason.
# These are the lines that the client must print, for scenarios where they differ from `done`.
EXPECTED_OUTPUT = {
    "auth/resource-mismatch": ["resource_mismatch"],
    "auth/metadata-issuer-mismatch": ["issuer_mismatch"],
    "auth/iss-supported-missing": ["iss_missing"],
    "auth/iss-wrong-issuer": ["iss_mismatch"],
    "auth/iss-unexpected": ["iss_mismatch"],
    "auth/iss-normalized": ["iss_mismatch"],
    "auth/scope-retry-limit": ["rejected by the server"],
    # This server lists a tool, and has no tools/call.
    "json-schema-ref-no-deref": ["lookup_user raised MCPError", "done"],
    # The SDK rejects a result without resultType, which the suite expects to be treated as complete.
    "sep-2322-client-request-state": ["test_mrtr_no_result_type raised ValidationError", "done"],
}
SUITE_TIMEOUT = 600


def run_suite(node, output_dir, *selection):
    # The suite starts all its clients at once. flock serializes them, or they would time out on a small machine.
    client = [find_program("flock"), output_dir / "lock", sys.executable, Path(__file__).with_name("client.py")]
    options = [*selection, "--timeout", SUITE_TIMEOUT * 1000, "--output-dir", output_dir]
    run = run_isolated(
        *build_suite_command(node, "client", "--command", shlex.join(map(str, client)), *options), timeout=SUITE_TIMEOUT
    )
    assert run.returncode == 0, run.stdout


def assert_passed(output_dir, scenarios):
    actual = {}
    for scenario in scenarios:
        [directory] = output_dir.glob(f"{scenario}-[0-9]*")
        statuses = {check["status"] for check in read_checks(directory)} - {"INFO", "SKIPPED"}
        actual[scenario] = statuses, (directory / "stdout.txt").read_text().splitlines()
    assert actual == {scenario: ({"SUCCESS"}, EXPECTED_OUTPUT.get(scenario, ["done"])) for scenario in scenarios}, (
        output_dir
    )


@pytest.mark.timeout(SUITE_TIMEOUT + 30)
def test_client_passes_required_and_extension_scenarios(node, tmp_path):
    assert len(get_required_scenarios("client")) == 32
    run_suite(node, tmp_path, "--requirements", REVISION)
    assert_passed(tmp_path, get_required_scenarios("client") + EXTENSIONS)


def test_client_passes_workload_identity_scenario(node, tmp_path):
    """This scenario runs separately, because its JWT could expire while the client waits for the lock."""
    run_suite(node, tmp_path, "--scenario", "auth/wif-jwt-bearer", "--spec-version", REVISION, "--force")
    assert_passed(tmp_path, ["auth/wif-jwt-bearer"])
