"""The official server suite, through a guard with rules, binding and caching on."""

import json
import sys

import pytest

from tests.conformance.runner import REVISION, build_suite_command, get_required_scenarios, read_checks, run_isolated


@pytest.mark.parametrize("deployment", ["in-process", "upstream"])
def test_guarded_server_passes_required_scenarios(node, deployment, tmp_path):
    command = build_suite_command(node, "server", "--requirements", REVISION, "--output-dir", tmp_path)
    run = run_isolated(sys.executable, "-m", "tests.conformance.guarded", deployment, tmp_path, *command)
    assert run.returncode == 0, run.stdout
    probes = json.loads((tmp_path / "probes.json").read_text())
    assert probes == {"cached": True, "forbidden": 403, "task": "unknown_task"}
    assert len(get_required_scenarios("server")) == 37
    for scenario in get_required_scenarios("server"):
        [directory] = tmp_path.glob(f"server-{scenario}-[0-9]*")
        checks = read_checks(directory)
        assert any(check["status"] == "SUCCESS" for check in checks), scenario
        assert [check for check in checks if check["status"] not in ("SUCCESS", "INFO")] == []
