"""Measurements and checks that people run by hand. Each is `python -m benchmarks.<name>`."""
