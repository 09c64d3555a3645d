"""Looking inside datasets and training runs: what they hold, and whether they are sound."""
