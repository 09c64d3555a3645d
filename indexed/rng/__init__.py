"""Exact, compiled twins of the random streams that Megatron draws from."""
