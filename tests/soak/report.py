"""The outcomes and the measurements of one run."""

import collections
import statistics

from benchmarks.processes import Server

MAX_LATENCY_RATIO = 5


class Report:
    """`phase` labels what is recorded: "quiet", "hostile", or the name of the fault that is in progress."""

    def __init__(self, replicas):
        self.phase = "warm-up"
        self.violations = collections.Counter()
        self.counts = collections.Counter()
        self.latencies = collections.defaultdict(list)
        self._servers = [Server(replica.process.pid, replica.port) for replica in replicas]
        self._memory_samples = []

    def check_condition(self, condition, violation):
        """Record `violation` unless `condition` is true, and return `condition`."""
        if not condition:
            self.violations[f"{violation} (phase: {self.phase})"] += 1
        return condition

    def sample_memory(self):
        self._memory_samples.append(sum(server.read_resident_bytes() for server in self._servers) / 1e6)

    def format_outcomes(self):
        rows = [*sorted(self.counts.items()), ("violations", self.violations.total()), *self.violations.items()]
        return "\n".join(["| Outcome | Count |", "|---|---|", *(f"| {name} | {count} |" for name, count in rows)])

    def format_measurements(self):
        percentiles = {phase: statistics.quantiles(values, n=100) for phase, values in self.latencies.items()}
        lines = [f"| Phase | Requests | p50 | p99 | p99 / quiet p99 (target: {MAX_LATENCY_RATIO}) |", "|---" * 5 + "|"]
        for phase, values in percentiles.items():
            ratio = values[98] / percentiles["quiet"][98]
            outcome = "met" if ratio <= MAX_LATENCY_RATIO else "missed"
            cells = f"{values[49] * 1000:.0f} ms | {values[98] * 1000:.0f} ms | {ratio:.1f}: {outcome}"
            lines.append(f"| {phase} | {len(self.latencies[phase])} | {cells} |")
        samples = self._memory_samples
        lines += [
            "",
            f"Resident MB of replicas and workers, after each quiet phase: {', '.join(f'{mb:.0f}' for mb in samples)}",
            f"Growth in the whole run: {samples[-1] - samples[0]:+.0f} MB",
            f"Growth in the second half of the run: {samples[-1] - samples[(len(samples) - 1) // 2]:+.0f} MB",
        ]
        return "\n".join(lines)
