"""Benchmarks whose figures carry their witnesses. docs/bench.md specifies them."""
