"""Megatron's names for our datasets. Adapters rename, convert and synchronise ranks, and no more."""

from indexed.compat.imports import install

__all__ = ["install"]
