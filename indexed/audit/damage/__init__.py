"""Finding damage in a dataset, and mending it."""
