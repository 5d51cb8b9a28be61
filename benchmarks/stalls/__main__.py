"""`python -m benchmarks.stalls`: print the longest time for which each of a set of requests blocks the event loop."""

import asyncio
import gc
import itertools
import sys
import time

import click

from benchmarks.context import run_isolated
from benchmarks.messages import MCPRequest
from benchmarks.registry import select_ids
from benchmarks.stalls.scenarios import SCENARIOS

MAX_MILLISECONDS = 50
MAX_ATTEMPTS = 3


@click.command()
@click.argument("patterns", metavar="[ID]...", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="Print the ids and exit.")
def main(patterns, list_only):
    """Run all stall checks, or those that match an ID, a group or a glob.

    Each line has the CPU time of the longest event loop iteration, and the response's status. The exit status is 1 if
    any is over 50 ms, or if a check raises an exception.
    """
    check_ids = select_ids(SCENARIOS, patterns)
    if list_only:
        print("\n".join(check_ids))
        return
    outcomes = [run_check(check_id) for check_id in check_ids]
    sys.exit(0 if all(outcomes) else 1)


def run_check(check_id):
    """Return True if the check passes. A check over `MAX_MILLISECONDS` is repeated, since the cause may be noise."""
    for _ in range(MAX_ATTEMPTS):
        measurement = run_isolated(check_id, measure_longest_iteration, check_id, quick=False)
        if measurement is None:
            return False
        milliseconds, status = measurement
        if is_passed := milliseconds <= MAX_MILLISECONDS:
            break
    print(f"{check_id:36} {milliseconds:6.1f} ms  {status}{'' if is_passed else '  over the limit'}", flush=True)
    return is_passed


async def measure_longest_iteration(context, check_id):
    """Return the longest event loop iteration, in milliseconds of this thread's CPU time, and the response's status."""
    guard, request = SCENARIOS[check_id](context)
    await context.start_app(guard)
    await MCPRequest("ping", context.token).send_to(guard)  # This fetches the issuer's keys.
    gc.collect()
    gc.freeze()  # As `mcpguard serve` does.
    loop, samples = asyncio.get_running_loop(), []

    def take_sample():
        samples.append(time.thread_time())
        loop.call_later(0.001, take_sample)

    take_sample()
    status = await request.fetch_status(guard)
    samples.append(time.thread_time())
    return 1000 * max(end - start for start, end in itertools.pairwise(samples)), status


if __name__ == "__main__":
    main()
