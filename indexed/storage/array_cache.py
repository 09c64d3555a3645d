"""Index arrays, built once and kept under a key that covers all they depend on.

Any process may build an entry. Correctness rests on the final rename; the lock only saves work.
"""

import errno
import fcntl
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from indexed.errors import FormatError
from indexed.storage.array_file import read_arrays, write_arrays
from indexed.storage.atomic import StrPath, check_local
from indexed.storage.cache import content_key, user_cache_dir
from indexed.storage.source import ChangedError

log = logging.getLogger(__name__)

FOLDER_BESIDE_DATA = "indexed-cache"
# After this long, a builder that holds the lock is taken to be stuck.
PATIENCE_SECONDS = 600.0

Arrays = Mapping[str, np.ndarray]


def cache_folders(cache_dir: StrPath | None, data_prefix: str | None = None) -> list[Path]:
    """Where to look for an entry, in order. A new one goes to the first that can be written."""
    chosen = []
    if cache_dir is not None:
        check_local(cache_dir)
        chosen.append(Path(cache_dir).expanduser().absolute())
    elif data_prefix is not None and "://" not in data_prefix:
        chosen.append(Path(data_prefix).absolute().with_name(FOLDER_BESIDE_DATA))
    return [*chosen, user_cache_dir() / "indices"]


@contextmanager
def turn_to_build(path: Path) -> Iterator[None]:
    lock = path.with_suffix(".lock")
    with open(lock, "ab") as file:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.001
        while time.monotonic() < deadline and not path.exists():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    break  # This file system has no locks.
                time.sleep(pause := min(2 * pause, 0.5))
            else:
                # A builder that was killed has left its staged file's name here.
                if staged := lock.read_text():
                    path.with_name(Path(staged).name).unlink(missing_ok=True)
                break
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _store(path: Path, arrays: Arrays) -> None:
    staged = path.with_suffix(f".{uuid.uuid4().hex}.staged")
    path.with_suffix(".lock").write_text(staged.name)
    try:
        with open(staged, "wb") as file:
            write_arrays(file, arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, path)
    finally:
        staged.unlink(missing_ok=True)


class CachedArrays:
    """The result of `build()`, which `description` must determine. It is loaded or built at once.

    It pickles without its arrays, so `build` must pickle: the receiver loads them, or builds again.
    """

    def __init__(
        self,
        kind: str,
        description: Any,
        build: Callable[[], Arrays],
        folders: Sequence[Path],
        *,
        mmap: bool = True,
    ) -> None:
        self.key = f"{kind}-{content_key(description)}"
        self._build = build
        self._paths = [folder / f"{self.key}.arrays" for folder in folders]
        self._mmap = mmap
        self.arrays = self._load_or_build()  # Before Python 3.12, the property lets in one thread at a time.

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arrays"}

    @cached_property
    def arrays(self) -> Arrays:
        return self._load_or_build()

    def _load_or_build(self) -> Arrays:
        for path in self._paths:
            if (found := self._load(path)) is not None:
                return found
        built = None
        for path in self._paths:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with turn_to_build(path):
                    if (found := self._load(path)) is not None:
                        return found
                    built = self._build() if built is None else built
                    _store(path, built)
            except OSError as error:
                log.info("Cannot keep an index in %s: %s.", path.parent, error.strerror or error)
                continue
            # Mapped pages are shared with other processes, and can be dropped when memory is short.
            return (self._mmap and self._load(path)) or built
        return self._build() if built is None else built

    def _load(self, path: Path) -> Arrays | None:
        try:
            return read_arrays(str(path), mmap=self._mmap)
        except (ChangedError, OSError):
            pass  # Without locks, another builder may replace an entry with its equal at any moment.
        except FormatError as error:
            log.warning("%s; building it again.", error)
            with suppress(OSError):
                path.unlink()
        return None
