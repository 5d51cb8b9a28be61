"""Audit records, tracing and metrics. `telemetry` is not imported here, because it requires OpenTelemetry."""

from .audit import Audit
from .log_handler import NonBlockingHandler

__all__ = ["Audit", "NonBlockingHandler"]
