"""Megatron's .bin/.idx files and samples."""
