"""Benchmarks, growth checks, a regression check and a load test. docs/performance.md describes them."""
