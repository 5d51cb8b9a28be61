"""Validation of tool arguments against a JSON Schema, at a bounded cost. This requires the `schemas` extra."""

from .schema import InvalidArguments, ToolSchema

__all__ = ["InvalidArguments", "ToolSchema"]
