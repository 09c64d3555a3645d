"""Text to dataset: plan units of work, run them on an executor, publish."""
