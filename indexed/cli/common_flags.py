"""Flags that several commands have, so that they read the same in each."""

import argparse
import textwrap
from collections.abc import Mapping
from typing import Any

SWITCH = {"action": "store_true"}


def add_executor_flags(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--workers", type=int, metavar="N", help="how many to run (default and local limit: the usable CPUs)")
    add("--executor", choices=["local", "ray"], default="local", help="where workers run (default: local)")
    add("--ray-address", metavar="ADDRESS", help="a Ray cluster to use (default: start a local one)")


def add_needless_flags(
    parser: argparse.ArgumentParser, flags: Mapping[str, Mapping[str, Any]]
) -> argparse._ArgumentGroup:
    """Accept each name of `flags`, with its options for argparse. The help lists them in one paragraph."""
    listed = ", ".join(f"--{name}" for name in flags)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter  # The usual one breaks flags at hyphens.
    paragraph = textwrap.fill(f"These have no effect: {listed}.", 76, break_on_hyphens=False)
    group = parser.add_argument_group("accepted for Megatron's sake", paragraph)
    for name, options in flags.items():
        group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)
    return group
