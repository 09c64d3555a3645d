"""Error types. Each message is written for the user: it names the cause and, where one exists, the fix.

A message names an option as the Python argument, in backticks: `max_tokens`, `force=True` or
`on_error='skip'`. The same goes for warnings and notes. The command line respells these as its flags.
"""

import re
from collections.abc import Callable

_OPTION = re.compile(r"`([a-z][a-z0-9_]*)(?:=([^`]+))?`")


def flag_for(name: str, value: str | None) -> str:
    """The usual flag for an argument: `on_error='skip'` is --on-error skip, and `force=True` is --force."""
    flag = "--" + name.replace("_", "-")
    if value is None or value == "True":
        return flag
    is_quoted = value[0] == value[-1] and value[0] in "'\""
    is_one_word = re.fullmatch(r"[\w./:+-]+", value[1:-1]) is not None
    return f"{flag} {value[1:-1] if is_quoted and is_one_word else value}"


def with_flags(message: str, spell: Callable[[str, str | None], str | None] = flag_for) -> str:
    """`message` for a user of the command line. An option for which `spell` gives None stays as it is."""
    return _OPTION.sub(lambda option: spell(option[1], option[2]) or option[0], message)


class IndexedError(Exception):
    """The base of every error that this package raises on purpose."""


class OptionError(IndexedError, ValueError):
    """An argument, or a combination of arguments, that cannot work."""


class InputError(IndexedError, ValueError):
    """Input text that cannot be read as asked."""


class FormatError(IndexedError, ValueError):
    """A dataset file that is damaged, or is not what its name says."""


class MissingFileError(IndexedError, FileNotFoundError):
    """A file or dataset that does not exist."""


class OutputExistsError(IndexedError, FileExistsError):
    """Output that a job would have to overwrite."""


class TokenizerError(IndexedError):
    """A tokenizer that cannot be loaded, or lacks something that the job needs."""


class StorageError(IndexedError):
    """A store that cannot be reached, or refuses a request."""


class WorkerError(IndexedError):
    """A worker process that died."""


class MissingDependencyError(IndexedError, ImportError):
    """An optional library that is not installed."""

    @classmethod
    def of(cls, library: str, purpose: str) -> "MissingDependencyError":
        return cls(f"{purpose} needs {library}: run `pip install {library}`")


class IndexedWarning(UserWarning):
    """Something that works, but is probably not what the user wants."""
