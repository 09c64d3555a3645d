"""Index arrays, built once and kept under a key that covers all they depend on.

Any process may build an entry. Correctness rests on the final rename; the lock only saves work.
"""

import logging
import os
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from indexed.errors import FormatError
from indexed.storage.array_file import read_arrays, write_arrays
from indexed.storage.atomic import StrPath, check_local
from indexed.storage.build_lock import turn_to_build
from indexed.storage.cache import content_key, user_cache_dir
from indexed.storage.source import ChangedError

log = logging.getLogger(__name__)

FOLDER_BESIDE_DATA = "indexed-cache"

Arrays = Mapping[str, np.ndarray]


def cache_folders(cache_dir: StrPath | None, data_prefix: str | None = None) -> list[Path]:
    """Where to look for an entry, in order. A new one goes to the first that can be written."""
    chosen = []
    if cache_dir is not None:
        check_local(cache_dir)
        chosen.append(Path(os.path.expanduser(cache_dir)).absolute())
    elif data_prefix is not None and "://" not in data_prefix:
        chosen.append(Path(os.path.expanduser(data_prefix)).absolute().with_name(FOLDER_BESIDE_DATA))
    return [*chosen, user_cache_dir() / "indices"]


def _store(path: Path, arrays: Arrays) -> None:
    """Each builder stages its file in one folder. The first to finish removes what the others left."""
    folder = path.with_suffix(".staged")
    staged = folder / uuid.uuid4().hex
    try:
        folder.mkdir(exist_ok=True)
        with open(staged, "wb") as file:
            write_arrays(file, arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, path)
    except (FileNotFoundError, FileExistsError):
        if not path.exists():
            raise
    finally:
        with suppress(OSError):
            staged.unlink(missing_ok=True)
            folder.rmdir()
    shutil.rmtree(folder, ignore_errors=True)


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
