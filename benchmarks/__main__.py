"""`python -m benchmarks`: run the benchmarks and print the results."""

import json
import sys

import click

from benchmarks.context import run_isolated
from benchmarks.registry import BENCHMARKS, select_ids
from benchmarks.report import TABLE_HEADER, describe_environment, format_row, serialize_result, update_docs
from benchmarks.suites import import_suites


@click.command()
@click.argument("patterns", metavar="[ID]...", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="Print the ids and exit.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of a table.")
@click.option("--quick", is_flag=True, help="Run one short round, to check that the benchmarks work.")
@click.option("--update-docs", "write_docs", is_flag=True, help="Rewrite the results in docs/performance.md.")
def main(patterns, list_only, as_json, quick, write_docs):
    """Run all benchmarks, or those that match an ID (`hit.list`), a group (`gateway`) or a glob (`*rules`).

    The exit status is 1 if a benchmark raises an exception. A missed target does not change it.
    """
    if write_docs and (patterns or quick):
        raise click.UsageError("--update-docs needs a full run; omit ID and --quick.")
    import_suites()
    selected = [BENCHMARKS[benchmark_id] for benchmark_id in select_ids(BENCHMARKS, patterns)]
    if list_only:
        for benchmark in selected:
            print(f"{benchmark.id:28}{benchmark.description}")
        return

    table_stream = sys.stderr if as_json else sys.stdout
    print(TABLE_HEADER, file=table_stream, flush=True)
    results, failed_ids = [], []
    for benchmark in selected:
        result = run_isolated(benchmark.id, benchmark.measure, quick=quick)
        if result is None:
            failed_ids.append(benchmark.id)
            continue
        results.append((benchmark, result))
        print(format_row(benchmark, result), file=table_stream, flush=True)

    if as_json:
        rows = [serialize_result(*pair) for pair in results]
        document = {"environment": describe_environment(), "quick": quick, "results": rows, "failed": failed_ids}
        print(json.dumps(document, indent=2))
    if failed_ids:
        raise click.ClickException(f"These benchmarks failed: {', '.join(failed_ids)}")
    if write_docs:
        update_docs(results)


if __name__ == "__main__":
    main()
