"""The benchmark of recovery from a killed rank. Run it with `python -m benchmarks.recovery`."""
