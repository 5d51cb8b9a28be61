import pytest
from click.testing import CliRunner

from mcpguard.cli import COMMANDS, main


@pytest.mark.parametrize("name", COMMANDS)
def test_main_listed_command_prints_help(name):
    assert f"  {name} " in CliRunner().invoke(main, ["--help"]).output
    assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0


@pytest.mark.parametrize("name", ["report", "terminal", "mcp_client"])
def test_main_helper_module_is_not_a_command(name):
    result = CliRunner().invoke(main, [name])
    assert result.exit_code == 2 and "No such command" in result.output
