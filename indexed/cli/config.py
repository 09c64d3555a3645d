"""`--config job.yaml`: a file that holds the same options as the flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from indexed.errors import OptionError


def _read(path: str) -> dict[str, str | list[str]]:
    import yaml

    try:
        # Values stay text, as on a command line: YAML would read `no`, `010` and `3:1` as other things.
        options = yaml.load(Path(path).read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise OptionError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(options, dict):
        raise OptionError(f"{path} must hold lines of `option: value`")
    return options


def _words(path: str, name: str, value: object, action: argparse.Action) -> list[str]:
    flag, values = f"--{name}", value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise OptionError(f"{path}: {name} must be a value or a list of values")
    if action.nargs == 0:
        if str(value).lower() in ("true", "yes", "on"):
            return [flag]
        if str(value).lower() in ("false", "no", "off"):
            return [f"--no-{name}"] if f"--no-{name}" in action.option_strings else []
        raise OptionError(f"{path}: {name} must be true or false, not {value!r}")
    if value in ("", "null", "~"):
        return []
    return [flag, *values] if isinstance(value, list) else [f"{flag}={value}"]


def words_from_config(path: str, actions: dict[str, argparse.Action], given: Sequence[str]) -> list[str]:
    """The file's options as flags, less those that the command line gives itself."""
    overridden = {actions[flag].dest for word in given if (flag := word.partition("=")[0]) in actions}
    words = []
    for key, value in _read(path).items():
        name = key.lstrip("-").replace("_", "-")
        if (action := actions.get(f"--{name}")) is None or name in ("config", "help"):
            raise OptionError(f"{path}: there is no option {key!r}")
        if action.dest not in overridden:
            words += _words(path, name, value, action)
    return words
