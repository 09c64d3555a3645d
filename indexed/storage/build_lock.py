"""Taking turns to build a cache entry, so that many ranks build it once."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from indexed.storage.locks import FileLock

# After this long, a builder that holds the lock is taken to be stuck.
PATIENCE_SECONDS = 600.0
_SECONDS_BETWEEN_LOOKS = 0.05


@contextmanager
def turn_to_build(path: Path) -> Iterator[None]:
    """Wait until `path` exists or nobody else is building it. The caller then looks for it again.

    The lock only saves work: a builder must still write under another name and rename.
    """
    lock = FileLock(path.with_suffix(".lock"), expires_after=PATIENCE_SECONDS)
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while not lock.acquire(_SECONDS_BETWEEN_LOOKS):
            if path.exists() or time.monotonic() >= deadline:
                break
        yield
    finally:
        lock.release()
