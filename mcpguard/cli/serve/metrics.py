"""Prometheus metrics for the duration of operations, aggregated over all workers and served on a separate port.

OpenTelemetry's exporter supports only one process, so this module uses prometheus_client with the same metric names.
"""

import click
from prometheus_client import CollectorRegistry, Histogram, multiprocess, start_http_server
from starlette.types import ASGIApp

from ...middleware.observability.base import Observer
from ...middleware.observability.metric_labels import (
    DURATION_BUCKETS,
    DURATION_DESCRIPTION,
    DURATION_METRIC_NAME,
    LABEL_NAMES,
    MetricLabels,
    OperationObservation,
)


class Prometheus(Observer[OperationObservation]):
    """ASGI middleware that records the duration of each MCP operation in a histogram."""

    observation_class = OperationObservation

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app)
        self._labels = MetricLabels()
        name, *label_names = (otel_name.replace(".", "_") for otel_name in (DURATION_METRIC_NAME, *LABEL_NAMES))
        self._duration = Histogram(
            name, DURATION_DESCRIPTION, label_names, unit="seconds", buckets=DURATION_BUCKETS, registry=None
        )

    def report_observation(self, observation: OperationObservation) -> None:
        if observation.is_operation:
            labels = self._labels.build_labels(observation)
            self._duration.labels(*(labels.get(name, "") for name in LABEL_NAMES)).observe(observation.duration)


def start_metrics_server(host: str, port: int) -> None:
    """Serve the metrics of all workers from a thread. Raise `click.ClickException` if the port cannot be bound."""
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise click.ClickException(f"Cannot serve metrics on {host} port {port}: {error.strerror}.") from None
