"""Ways to corrupt a sample. The random generator is always an argument."""
