"""Create Python environments with uv, which installs packages about ten times faster than pip."""

import shlex
import subprocess
import sys

import pytest

from tests.support.programs import find_program

UV = sys.executable, "-m", "uv", "--quiet"


def create_environment(directory, version):
    python = sys.executable if sys.version.startswith(f"{version}.") else find_program(f"python{version}")
    if subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"python{version} does not run")
    subprocess.run([*UV, "venv", "--python", python, directory], check=True)
    return directory


def build_install_command(environment):
    """Return the command that replaces `pip install` for `environment`."""
    return shlex.join([*UV, "pip", "install", "--python", str(environment)])
