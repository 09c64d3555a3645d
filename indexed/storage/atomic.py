"""Whole or absent: a file is written in a hidden folder, and gets its final name once it is complete."""

import errno
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from indexed.errors import OptionError
from indexed.storage.locks import FileLock

StrPath = str | os.PathLike[str]

# A staging folder that holds a file of this name is in the middle of a commit, and must not be deleted.
PLAN = "commit-plan"
HIDDEN_FOLDERS = ".*.writing"  # A glob for what `hidden_folder` gives.
_RUNS = "run-" + "[0-9a-f]" * 32
_LONGEST_NAME_BYTES = 200
_ATTEMPTS = 1000


def check_local(path: StrPath) -> None:
    """`Path` would make a folder called `s3:` of a URL."""
    if "://" in os.fspath(path):
        raise OptionError(f"{path} is a URL, but this must be a local path: copy the files there or back")


def sync(path: StrPath) -> None:
    """Flush a file's contents, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder. That is no failed write.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def publish(staged: StrPath, final: StrPath) -> None:
    """Give a complete file its final name, which must be on the same file system."""
    sync(staged)
    os.replace(staged, final)
    sync(Path(final).parent)


def hidden_folder(name: Path) -> Path:
    """Where all writers of `name` keep their unfinished files and their locks.

    It is a folder because Megatron's merge_datasets.py fails on a stray file that a killed run left.
    """
    encoded = os.fsencode(name.name)
    stem = name.name if len(encoded) <= _LONGEST_NAME_BYTES else xxhash.xxh3_128_hexdigest(encoded)
    return name.parent / f".{stem}.writing"


def acquire_in_hidden_folder(lock: FileLock, patience: float) -> bool:
    """`lock.acquire`, in a folder that another writer removes whenever it finds it empty."""
    lock.path.parent.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(_ATTEMPTS):
        with suppress(FileExistsError):
            lock.path.parent.mkdir()
        with suppress(FileNotFoundError):
            return lock.acquire(patience)
    return lock.acquire(patience)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def owner_lock(run: Path, *, expires_after: float = float("inf")) -> FileLock:
    """The lock that a staging folder's writer holds for as long as it lives."""
    return FileLock(run.with_suffix(".lock"), expires_after=expires_after)


def remove_abandoned(root: Path) -> None:
    """Delete the staging folders of writers that were killed."""
    with suppress(OSError):
        for run in {path.with_suffix("") for path in root.glob(f"{_RUNS}*")}:
            lock = owner_lock(run)
            with suppress(OSError):  # It may be another user's.
                if lock.try_acquire():
                    _remove_run(run, lock, os.getpid())


def _remove_run(run: Path, lock: FileLock, process: int) -> None:
    if os.getpid() != process:
        return  # A forked child must not delete its parent's work.
    try:
        if not os.path.exists(run / PLAN):
            shutil.rmtree(run, ignore_errors=True)
    finally:
        lock.release()
    remove_if_empty(run.parent)


class StagingFolder:
    """A private, hidden folder beside `name`. `close` deletes it, or the next writer does after a kill."""

    def __init__(self, name: StrPath) -> None:
        check_local(name)
        self.path = hidden_folder(Path(name).expanduser().absolute()) / f"run-{uuid.uuid4().hex}"
        lock = owner_lock(self.path)
        self.close = weakref.finalize(self, _remove_run, self.path, lock, os.getpid())
        try:
            remove_abandoned(self.path.parent)
            acquire_in_hidden_folder(lock, float("inf"))  # Nobody else keeps a lock of this name.
            self.path.mkdir()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def atomic_write(final: StrPath) -> Iterator[BinaryIO]:
    """A binary file that replaces `final` if the block ends without an error."""
    with StagingFolder(final) as folder:
        with open(folder / "file", "wb") as file:
            yield file
        publish(folder / "file", os.path.expanduser(final))
