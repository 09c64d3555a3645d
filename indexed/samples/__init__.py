"""Datasets of training samples, and samplers."""
