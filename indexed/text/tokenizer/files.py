"""A tokenizer's large content. A job whose tables are cached never needs it, so it is read only on use."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from indexed.errors import MissingFileError, TokenizerError
from indexed.storage.atomic import atomic_write
from indexed.storage.cache import remembered, user_cache_dir

MAX_FILE_BYTES = 256 << 20
_SMALL_FILE_BYTES = 1 << 20
# A file system's clock is coarse, so a file this young could change again and keep its times.
_SETTLED_SECONDS = 3


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def stamp(path: str | Path) -> list[str | int]:
    """What changes whenever a file is written or replaced."""
    status = os.stat(path)
    return [os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def content_digest(path: Path) -> str:
    """The digest of a file. A large one is read again only when it has changed."""
    status = path.stat()
    if status.st_size < _SMALL_FILE_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return digest(path.read_bytes())
    return remembered("digests", stamp(path), lambda: digest(path.read_bytes()))


class TokenizerFile:
    """One of the user's files. `what` is its name in messages."""

    def __init__(self, path: str | Path, what: str) -> None:
        self._path = file = Path(path)
        if not file.is_file():
            state = "is a folder" if file.is_dir() else "does not exist"
            raise MissingFileError(f"the {what} {file} {state}")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise TokenizerError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, too large to be a {what}")
        with open(file, "rb") as opened:
            self.start = opened.read(256)
        if self.start.startswith(b"version https://git-lfs"):
            raise TokenizerError(f"{file} is a Git LFS pointer, not the {what} itself: run `git lfs pull`")
        self.digest = content_digest(file)

    def read(self) -> bytes:
        content = self._path.read_bytes()
        if digest(content) != self.digest:
            raise TokenizerError(f"{self._path} changed while it was being read: try again")
        return content


@dataclass(frozen=True)
class Payload:
    """What a library builds a tokenizer from: in memory, in a file of the cache, or both."""

    digest: str
    path: Path | None = None
    content: bytes | None = None

    @classmethod
    def in_memory(cls, content: bytes) -> "Payload":
        return cls(digest(content), content=content)

    @classmethod
    def in_cache(cls, content_digest: str) -> "Payload":
        return cls(content_digest, (user_cache_dir() / "tokenizers" / f"{content_digest}.payload").absolute())

    @classmethod
    def stored(cls, content: bytes) -> "Payload":
        """Put `content` in the cache, if that can be written."""
        payload = cls.in_cache(digest(content))
        with suppress(OSError):
            with atomic_write(str(payload.path)) as file:
                file.write(content)
            return replace(payload, content=content)
        return cls.in_memory(content)

    def exists(self) -> bool:
        return self.path is not None and os.path.isfile(self.path)

    def read(self) -> bytes | None:
        """None if the cache has lost it. A damaged file is deleted, so that the next load writes it anew."""
        if self.content is not None or self.path is None:
            return self.content
        with suppress(OSError):
            if digest(content := self.path.read_bytes()) == self.digest:
                return content
            self.path.unlink()
        return None
