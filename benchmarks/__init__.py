"""Speed targets. Run them with `python -m benchmarks`."""
