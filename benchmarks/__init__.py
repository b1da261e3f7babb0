"""Measurements. Each prints ratios or counts from one run: `python -m benchmarks --help`."""
