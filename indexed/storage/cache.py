"""The user's cache folder. Entries are keyed by content, so deleting it only ever costs time."""

import json
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from indexed.storage.atomic import atomic_write


def user_cache_dir() -> Path:
    if chosen := os.environ.get("INDEXED_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    folder = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    # `~` stays as it is in a container whose user has neither a HOME nor an account.
    return _homeless_cache_dir() if folder.startswith("~") else Path(folder, "indexed")


@cache
def _homeless_cache_dir() -> Path:
    """A folder among the temporary files. Others can write there, so it counts only if it is ours alone."""
    folder = Path(tempfile.gettempdir(), f"indexed-cache-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o022:
            return folder
    except OSError:
        pass
    return Path(os.devnull)  # Nothing can be kept below it, as with a read-only home.


def content_key(description: Any) -> str:
    """A file-name-safe digest of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(description, sort_keys=True).encode())


def remembered(kind: str, description: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value of `compute()`, kept across runs. `description` must cover all that affects it."""
    path = user_cache_dir() / kind / f"{content_key(description)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    encoded = json.dumps(compute()).encode()
    # A read-only home folder must not stop a job.
    with suppress(OSError), atomic_write(path) as file:
        file.write(encoded)
    return json.loads(encoded)
