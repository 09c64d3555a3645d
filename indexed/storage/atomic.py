"""Whole or absent: a file gets its final name only once it is complete and synced."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from indexed.errors import OptionError

StrPath = str | os.PathLike[str]


def check_local(path: StrPath) -> None:
    """`Path` would make a folder called `s3:` of a URL."""
    if "://" in os.fspath(path):
        raise OptionError(f"{path} is a URL, but this must be a local path: copy the files there or back")


def sync(path: StrPath) -> None:
    """Flush a file's contents, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(staged: StrPath, final: StrPath) -> None:
    """Give a complete file its final name, which must be on the same file system."""
    sync(staged)
    os.replace(staged, final)
    sync(Path(final).parent)


def staging_folder(final: StrPath) -> tempfile.TemporaryDirectory[str]:
    """A scratch folder beside `final`.

    A folder, because Megatron's merge_datasets.py fails on a stray file that a killed run left.
    """
    check_local(final)
    path = Path(final)
    path.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=f".{path.name[:64]}.", dir=path.parent)


@contextmanager
def atomic_write(final: StrPath) -> Iterator[BinaryIO]:
    """A binary file that replaces `final` if the block ends without an error."""
    with staging_folder(final) as folder:
        staged = Path(folder, "file")
        with open(staged, "wb") as file:
            yield file
        publish(staged, final)


def publish_together(
    files: Mapping[Any, StrPath], *, commits: Mapping[Any, StrPath], stale: Iterable[StrPath] = ()
) -> None:
    """Move synced files, given as staged: final. A file in `commits` vouches for the others.

    The old ones of those go first and the new ones come last, so none ever stands beside other data.
    """

    def sync_folders() -> None:
        for folder in {Path(final).parent for final in (*files.values(), *commits.values())}:
            sync(folder)

    for final in (*commits.values(), *stale):
        Path(final).unlink(missing_ok=True)
    for moves in (files, commits):
        sync_folders()
        for staged, final in moves.items():
            os.replace(staged, final)
    sync_folders()
