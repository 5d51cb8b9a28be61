"""The benchmarks, one module per group of ids. Ids are stable, so results can be compared across revisions."""

import importlib


def import_suites():
    """Register all benchmarks, in the order of the results table."""
    for name in "hit", "call", "store", "gateway", "stdio", "client", "broker", "startup":
        importlib.import_module(f"{__name__}.{name}")
