"""Benchmarks on emulated clusters. Run `python -m benchmarks --help` in the checkout."""
