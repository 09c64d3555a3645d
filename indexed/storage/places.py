"""File operations that take a local path or an s3:// URL."""

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from indexed.errors import OptionError, OutputExistsError
from indexed.storage import s3
from indexed.storage.atomic import StrPath
from indexed.storage.s3 import is_url


def absolute(path: StrPath) -> str:
    name = os.path.expanduser(path)
    return name if is_url(name) or os.path.isabs(name) else os.path.join(os.getcwd(), name)


def resolved(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def is_file(path: str) -> bool:
    return s3.status_of(path) is not None if is_url(path) else os.path.isfile(path)


def is_bucket(path: str) -> bool:
    return is_url(path) and not s3.split_url(path)[1]


def is_taken(path: str) -> bool:
    """Whether writing there would replace anything, even a broken link."""
    return s3.status_of(path) is not None if is_url(path) else os.path.lexists(path)


def refuse_existing(paths: Iterable[str]) -> None:
    if found := next(filter(is_taken, paths), None):
        raise OutputExistsError(f"{found} exists: give `force=True` to replace it, or write somewhere else")


def refuse_inputs(outputs: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Raise if writing one of `outputs` would replace one of `inputs`, under whatever name or link."""
    taken = {key: path for path in outputs if (key := _file_key(path)) is not None}
    for path in inputs if taken else ():
        if (key := _file_key(path)) in taken:
            also = "" if absolute(path) == absolute(taken[key]) else f" as {path}"
            raise OptionError(
                f"{taken[key]} is both an input{also} and an output: choose another output name"
            )


def _file_key(path: StrPath) -> Any:
    if is_url(path):
        return os.fspath(path)
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def folder_entries(path: str) -> list[str] | None:
    """None if `path` is no folder."""
    if is_url(path):
        return list(s3.urls_from(path.rstrip("/") + "/", recursive=False)) or None
    return [os.path.join(path, entry) for entry in os.listdir(path)] if os.path.isdir(path) else None


def matches(pattern: str) -> list[str]:
    if not is_url(pattern):
        return glob.glob(pattern, recursive=True)
    from fsspec.utils import glob_translate

    start = re.split(r"[*?\[]", pattern)[0]
    rest = pattern[len(start) :]
    found = s3.urls_from(start, recursive="/" in rest or "**" in rest)
    return list(filter(re.compile(glob_translate(pattern)).match, found))
