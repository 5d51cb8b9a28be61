"""Run a copy of HEAD in a network namespace, so that a request that a mutant fails to reject reaches only loopback."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_in_copy(directory, *arguments):
    """Run Python in the copy under `directory`, with a separate home. Its subprocesses end when it exits."""
    directory.mkdir(exist_ok=True)
    copy, home = directory / "copy", directory / "home"
    if not copy.exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, copy], check=True)
        for installed in (".tools", ".venv-legacy", "tests/interop/node_modules"):
            (copy / installed).symlink_to(ROOT / installed)
    subprocess.run(["git", "checkout", "--quiet", "mcpguard"], cwd=copy, check=True)  # Undo any leftover mutant.
    home.mkdir(mode=0o700, exist_ok=True)
    home_variables = [
        "HOME",
        "TMPDIR",
        "XDG_RUNTIME_DIR",
        *(f"XDG_{name}_HOME" for name in ("CACHE", "CONFIG", "DATA", "STATE")),
    ]
    env = dict.fromkeys(home_variables, home) | {"PATH": f"{os.environ['PATH']}:/usr/sbin", "PYTHONPATH": copy}
    env["MUTATION_SANDBOX"] = "1"
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    command = [*unshare, "sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable, *arguments]
    return subprocess.run(command, cwd=copy, env=env, stdin=subprocess.DEVNULL).returncode
