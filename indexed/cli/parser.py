"""An argument parser that takes every flag with dashes or with underscores."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from indexed.cli.config import words_from_config
from indexed.cli.terminal import printable


def _dashed(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(map(_dashed, sys.argv[1:] if args is None else args))
        if "--config" in self._option_string_actions:
            finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            finder.add_argument("--config", nargs="?")
            if path := finder.parse_known_args(words)[0].config:
                words += words_from_config(path, self._option_string_actions, words)
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        # The usage text is long enough to bury the message.
        self.exit(2, f"error: {printable(message)}\nSee `{self.prog} --help`.\n")
