"""`python -m benchmarks.growth`: time operations at two input sizes, and flag superlinear growth."""

import ctypes
import importlib
import sys

import click

from benchmarks.context import run_isolated
from benchmarks.growth import GROWTH_CHECKS
from benchmarks.registry import select_ids

SIZE_FACTOR = 10
MAX_RATIO = 12  # Linear growth, plus 20% for noise.
MAX_ATTEMPTS = 3
MODULE_NAMES = "cache", "rules", "dispatch", "binding", "tokens", "proxy", "stdio", "client", "commands"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # The parameters of mallopt(3).


@click.command()
@click.argument("patterns", metavar="[ID]...", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="Print the ids and exit.")
@click.option("--quick", is_flag=True, help="Run one short round, to check that the operations work.")
def main(patterns, list_only, quick):
    """Run all growth checks, or those that match an ID, a group or a glob.

    Each line has the CPU time at both sizes. The exit status is 1 if a check grows faster than linearly, or raises an
    exception.
    """
    for name in MODULE_NAMES:
        importlib.import_module(f"benchmarks.growth.{name}")
    check_ids = select_ids(GROWTH_CHECKS, patterns)
    if list_only:
        print("\n".join(check_ids))
        return
    outcomes = [run_check(check_id, quick=quick) for check_id in check_ids]
    sys.exit(0 if all(outcomes) else 1)


def run_check(check_id, *, quick):
    """Return True if the check passes. A check over `MAX_RATIO` is repeated, since the cause may be noise."""
    check = GROWTH_CHECKS[check_id]
    for _ in range(MAX_ATTEMPTS):
        times = run_isolated(check_id, measure_both_sizes, check_id, quick=quick)
        if times is None:
            return False
        ratio = times["large"] / times["base"]
        if is_passed := ratio <= MAX_RATIO:
            break
    print(
        f"{check_id:32} {ratio:5.1f} times: {times['base']:,.0f} µs for {check.base_size:,} {check.unit}, "
        f"{times['large']:,.0f} µs for {SIZE_FACTOR * check.base_size:,}{'' if is_passed else '  over the limit'}",
        flush=True,
    )
    return is_passed


def retain_freed_memory():
    """Make glibc reuse large blocks as it does small ones. Otherwise only the larger size has page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    mallopt(_M_TRIM_THRESHOLD, 2**30)


async def measure_both_sizes(context, check_id):
    retain_freed_memory()
    check = GROWTH_CHECKS[check_id]
    base = await check.create_operation(context, check.base_size)
    large = await check.create_operation(context, SIZE_FACTOR * check.base_size)
    return await context.measure_cpu_times(base=base, large=large)


if __name__ == "__main__":
    main()
