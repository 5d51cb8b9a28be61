"""Benchmark definitions, their results, and selection by id."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import click


@dataclass(frozen=True)
class Result:
    """The cost of an operation with mcpguard and with a baseline. Lower is better for both."""

    measured: float
    baseline: float
    baseline_name: str
    unit: str = "µs"
    hit_rate: float | None = None


@dataclass(frozen=True)
class Benchmark:
    """One row of the results table.

    The "cost" metric is measured / baseline, and `target` is its maximum. The "speedup" metric is baseline / measured,
    and `target` is its minimum.
    """

    id: str
    description: str
    measure: Callable
    metric: Literal["cost", "speedup"]
    target: float | None

    def compute_ratio(self, result):
        return result.measured / result.baseline if self.metric == "cost" else result.baseline / result.measured

    def is_target_met(self, result):
        """Return whether `result` meets the target, or None if there is no target."""
        if self.target is None:
            return None
        ratio = self.compute_ratio(result)
        return ratio <= self.target if self.metric == "cost" else ratio >= self.target


BENCHMARKS: dict[str, Benchmark] = {}


def register_benchmark(benchmark_id, description, *, metric="cost", target=None):
    """Return a decorator that registers an async function from a `BenchmarkContext` to a `Result`."""

    def register(measure):
        BENCHMARKS[benchmark_id] = Benchmark(benchmark_id, description, measure, metric, target)
        return measure

    return register


def select_ids(ids, patterns):
    """Return the `ids` that match an id, group or glob in `patterns`, or all of them if `patterns` is empty."""
    selected = set()
    for pattern in patterns or ["*"]:
        matches = {name for name in ids if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")}
        if not matches:
            raise click.UsageError(f"ID {pattern!r} matches nothing; --list prints the ids.")
        selected |= matches
    return [name for name in ids if name in selected]
