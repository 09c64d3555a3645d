"""Hashes of whole files and arrays, for cache keys. That of a large file is itself cached."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from indexed.storage.array_cache import Arrays, CachedArrays
from indexed.storage.s3_source import S3Object
from indexed.storage.source import ByteSource

_READ_BYTES = 1 << 20
# A smaller file is hashed faster than its digest is looked up.
_REMEMBER_FROM_BYTES = 1 << 22
# A file this young might be rewritten within one tick of its file system's clock.
_SETTLED_SECONDS = 2.0


def array_digest(array: np.ndarray) -> str:
    return f"{array.dtype.str}:{xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data)}"


def file_digest(source: ByteSource, folders: list[Path]) -> str:
    """The hash of all bytes. From now on, `source` accepts no file that has another."""
    if (digest := source.digest) is None:
        source.digest = digest = _find_digest(source, folders)["digest"].tobytes().hex()
    return digest


def _find_digest(source: ByteSource, folders: list[Path]) -> Arrays:
    version: object
    if isinstance(source, S3Object):
        source.mapped()  # Hashing then reads the local copy.
        version = source.version
    else:
        status = os.stat(source.path)
        source.check_unchanged()
        if source.size < _REMEMBER_FROM_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
            return _hash(source)
        # The change time catches a copy that kept another file's size and modification time.
        version = [os.path.realpath(source.path), source.size, status.st_mtime_ns, status.st_ctime_ns]
    return CachedArrays("digest", version, partial(_hash, source), folders, mmap=False).arrays


def _hash(source: ByteSource) -> Arrays:
    digest = xxhash.xxh3_128()
    for offset in range(0, source.size, _READ_BYTES):
        digest.update(source.read(offset, min(_READ_BYTES, source.size - offset)).data)
    source.release()
    return {"digest": np.frombuffer(digest.digest(), np.uint8)}
