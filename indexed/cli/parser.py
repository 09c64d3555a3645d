"""An argument parser that takes every flag with dashes or with underscores."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

from indexed.cli.terminal import printable


def _dashed(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        return super().parse_known_args(None if args is None else list(map(_dashed, args)), namespace)

    def error(self, message: str) -> NoReturn:
        # The usage text is long enough to bury the message.
        self.exit(2, f"error: {printable(message)}\nSee `{self.prog} --help`.\n")
