"""A training run seen from its data: what it will draw, and what each step reads."""
