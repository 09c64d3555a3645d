"""Atomic publishing and the content-keyed cache."""
