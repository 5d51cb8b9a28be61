"""Remove each check in turn and report whether a test fails: `python -m tests.mutation [PATH...]`."""

import argparse
import collections
import json
import os
import sys
import tempfile
from pathlib import Path

from tests.mutation.mutants import iter_mutants
from tests.mutation.runner import MutationRunner
from tests.mutation.sandbox import run_in_copy

parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
parser.add_argument("paths", nargs="*", type=Path, default=[Path("mcpguard")], help="files or directories to mutate")
parser.add_argument("--tests", nargs="+", default=["tests"], help="the tests to choose from")
parser.add_argument(
    "--keep", type=Path, help="a directory for the copy and the results, from which a later run resumes"
)
options = parser.parse_args()

if "MUTATION_SANDBOX" not in os.environ:
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(run_in_copy((options.keep or Path(directory)).resolve(), "-u", "-m", "tests.mutation", *sys.argv[1:]))

runner, results_path = MutationRunner(options.tests), Path("results.json")
results = json.loads(results_path.read_text()) if results_path.exists() else {}
counts = collections.Counter()
for path in options.paths:
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
        for mutant in iter_mutants(file):
            if mutant.name not in results:
                results[mutant.name] = runner.evaluate_mutant(mutant)
                results_path.write_text(json.dumps(results))
            status, detail = results[mutant.name]
            counts[status] += 1
            if status != "killed":
                print(f"{status} ({detail}): {mutant.name}")
print(dict(counts))
sys.exit(counts.total() > counts["killed"])
