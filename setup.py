"""For tools that still call setup.py. The metadata lives in pyproject.toml."""

from setuptools import setup

setup()
