"""The user's cache folder. Entries are keyed by content, so deleting it only ever costs time."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from indexed.storage.atomic import atomic_write


def user_cache_dir() -> Path:
    if chosen := os.environ.get("INDEXED_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "indexed")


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
