"""Run units of work on worker processes."""
