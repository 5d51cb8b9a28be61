"""Write the fixtures of a release to `data/VERSION/`, by running that release's code. See README.md."""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent
REPOSITORY = DIRECTORY.parents[1]


def export_package(source, output_directory):
    """Copy the `mcpguard` package from `source`, a directory or a git revision, into `output_directory`."""
    if Path(source, "mcpguard").is_dir():
        shutil.copytree(Path(source, "mcpguard"), output_directory / "mcpguard")
        return
    archive = subprocess.check_output(["git", "archive", source, "mcpguard"], cwd=REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(output_directory, filter="data")


def patch_sqlite_timeout(release_directory):
    """Let 0.2.0 run on Python 3.15, where `timeout` is keyword-only. This affects no stored data."""
    path = release_directory / "mcpguard/stores/sqlite/file.py"
    path.write_text(path.read_text().replace("connect(self._path, self.", "connect(self._path, timeout=self."))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="the name of the new directory under data/")
    parser.add_argument("source", help="a git revision, or a directory that contains the mcpguard package")
    arguments = parser.parse_args()
    output_directory = DIRECTORY / "data" / arguments.version
    if output_directory.exists():
        parser.error(f"{output_directory} exists; the fixtures of a release are written once")
    with tempfile.TemporaryDirectory() as temporary_directory:
        release_directory = Path(temporary_directory)
        export_package(arguments.source, release_directory)
        if arguments.version == "0.2.0":
            patch_sqlite_timeout(release_directory)
        # The child's working directory is first in sys.path, so it imports the release's package.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MCPGUARD_")}
        environment["PYTHONPATH"] = str(REPOSITORY)
        command = [sys.executable, "-m", "tests.compatibility.recording", "output"]
        subprocess.run(command, cwd=release_directory, env=environment, check=True)
        shutil.copytree(release_directory / "output", output_directory)


if __name__ == "__main__":
    main()
