"""`python -m benchmarks.regression REVISION`: compare the working tree with a git revision in one process."""

import importlib
import io
import json
import subprocess
import sys
import tarfile
from functools import partial

import click

import mcpguard
from benchmarks.apps import create_upstream_app
from benchmarks.context import FIVE_RULES, run_with_context
from benchmarks.messages import MCPRequest, create_tool_call, is_cache_hit
from benchmarks.processes import PROJECT_ROOT
from benchmarks.timing import measure_cpu_times

BASELINE_PACKAGE = "mcpguard_baseline"


@click.command()
@click.argument("revision")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--quick", is_flag=True, help="Run only a few rounds.")
@click.option("--max-ratio", type=click.FloatRange(0), help="Exit with status 1 if a ratio exceeds this value.")
def main(revision, as_json, quick, max_ratio):
    """Time in-process cache hits and uncached calls in the working tree and in REVISION, interleaved."""
    rows = run_with_context(compare_with_revision, revision, quick=quick)
    if as_json:
        print(json.dumps({"revision": revision, "quick": quick, "results": rows}, indent=2))
    else:
        print(f"| ID | Working tree | {revision} | Ratio |\n|---|---|---|---|")
        for row in rows:
            print(f"| `{row['id']}` | {row['measured']:.1f} µs | {row['baseline']:.1f} µs | {row['ratio']:.2f} |")
    if max_ratio is not None and (slow_ids := [row["id"] for row in rows if row["ratio"] > max_ratio]):
        raise click.ClickException(f"These ratios exceed --max-ratio {max_ratio:g}: {', '.join(slow_ids)}")


async def compare_with_revision(context, revision):
    packages = {"measured": mcpguard, "baseline": import_revision(revision, context.directory)}
    # Guards pass the identity to the SDK only if it has been imported, as it has in a real server.
    importlib.import_module("mcp.server.auth.middleware.auth_context")
    list_request, call_request = MCPRequest("tools/list", context.token), create_tool_call(context.token)
    cases = {
        "hit.list": (list_request, {}),
        "hit.list-rules": (list_request, {"rules": FIVE_RULES}),
        "call.known-token": (call_request, {}),
        "call.rules": (call_request, {"rules": FIVE_RULES}),
    }
    operations = {}
    for case_id, (request, settings) in cases.items():
        for role, package in packages.items():
            guard = context.create_guard(create_upstream_app(), package=package, **settings)
            await request.fetch_result(guard)
            cache_status = await request.fetch_cache_status(guard)
            assert is_cache_hit(cache_status) == (request is list_request), (case_id, role, cache_status)
            operations[case_id, role] = partial(request.send_to, guard)
    # Many short samples resolve a small difference better than a few long ones.
    times = await measure_cpu_times(operations, round_count=5 if context.quick else 200, sample_seconds=0.005)
    rows = [{"id": case_id, "unit": "µs"} | {role: times[case_id, role] for role in packages} for case_id in cases]
    return [row | {"ratio": row["measured"] / row["baseline"]} for row in rows]


def import_revision(revision, directory):
    """Extract the package at `revision` into `directory`, and import it as `BASELINE_PACKAGE`.

    The copy is independent of the working tree because the package uses only relative imports.
    """
    command = "git", "archive", f"--prefix={BASELINE_PACKAGE}/", "--end-of-options", f"{revision}:mcpguard"
    process = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True)
    if process.returncode != 0:
        raise click.UsageError(f"Cannot read mcpguard/ at REVISION {revision!r}: {process.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(directory, filter="data")
    sys.path.append(str(directory))
    return importlib.import_module(BASELINE_PACKAGE)


if __name__ == "__main__":
    main()
