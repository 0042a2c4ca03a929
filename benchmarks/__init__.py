"""Benchmark each stage against a peer implementation: `python -m benchmarks --help`."""
