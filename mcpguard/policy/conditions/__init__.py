"""Conditions in the Common Expression Language. They require the `cel` extra."""

from .condition import Condition, build_worker_error

__all__ = ["Condition", "build_worker_error"]
