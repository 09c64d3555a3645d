"""Respells the Python arguments in a library message as the flags of the command that is running.

The library writes an option in backticks, as `on_error='skip'`. Its flag is its name with dashes, unless the
command's `FLAG_ALIASES` give another. An argument for which the command has no flag stays as it is.
"""

import argparse
import ast
import re
import shlex
from collections.abc import Mapping

from indexed.errors import with_flags

# Messages quote the user's own text with repr(). Backticks inside such quotes are data, and must not change.
_QUOTED = r"""(?<![^\s(\[=])(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_OPTION_OR_QUOTED = re.compile(rf"(`[^`\n]+`)|{_QUOTED}")


class FlagSpelling:
    """`aliases` maps an argument, or an exact "argument=value", to its flag."""

    def __init__(self, parser: argparse.ArgumentParser, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        # Flags that the help leaves out are ignored or refused, so no message should suggest them.
        self._actions = {
            flag: action
            for flag, action in parser._option_string_actions.items()
            if action.help != argparse.SUPPRESS
        }
        self._positionals = {action.metavar for action in parser._actions if not action.option_strings}

    def has(self, flag: str) -> bool:
        """Whether the command has this flag, or a positional argument of this name."""
        return flag.replace("_", "-") in self._actions or flag in self._positionals

    def __call__(self, name: str, value: str | None) -> str | None:
        if (exact := self._aliases.get(f"{name}={value}")) is not None:
            return exact
        flag = self._aliases.get(name, "--" + name.replace("_", "-"))
        if value == "False":
            flag = flag.replace("--", "--no-", 1)
        if not self.has(flag) or value == "None":
            return None
        if value is None or value in ("True", "False"):
            return flag
        return f"{flag} {_shell_words(value)}"


def _shell_words(value: str) -> str:
    """A Python literal as one would type it after a flag. A placeholder such as N stays as it is."""
    try:
        parsed = ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value
    if isinstance(parsed, list | tuple):
        return shlex.join(map(str, parsed))
    return shlex.quote(parsed) if isinstance(parsed, str) else value


# Warnings and log lines reach the terminal from any thread, with no way to pass the command along.
_running: FlagSpelling | None = None


def use_spelling(spelling: FlagSpelling | None) -> None:
    """From now on `respelled` uses this command's flags, or with None changes nothing."""
    global _running
    _running = spelling


def respelled(message: str) -> str:
    """An error, warning or note in terms of the running command's flags. Never pass it a document."""
    if (spelling := _running) is None:
        return message
    return _OPTION_OR_QUOTED.sub(
        lambda found: with_flags(found[0], spelling) if found[1] else found[0], message
    )
