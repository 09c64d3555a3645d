"""What a dataset holds: `indexed info` and `indexed show`."""
