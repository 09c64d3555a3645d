"""Random access to one version of a file: a read gives that version's bytes, or an error."""

import os
import stat
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import BinaryIO, Protocol

import numpy as np

from indexed.errors import FormatError, MissingFileError, OptionError
from indexed.storage.mapping import map_bytes
from indexed.storage.s3 import is_url
from indexed.storage.s3_source import S3Object

MAX_OPEN_FILES = 64
_COPY_BYTES = 1 << 20


class ChangedError(FormatError):
    """A file is no longer the one that was opened. The new one may be sound."""


class ByteSource(Protocol):
    path: str
    size: int

    def read(self, offset: int, count: int) -> np.ndarray:
        """Exactly `count` bytes, as a new uint8 array."""

    def mapped(self) -> np.ndarray:
        """The whole file as a read-only uint8 array, which outlives this object."""

    def copy_to(self, output: BinaryIO, count: int) -> None:
        """Write the first `count` bytes to `output`."""

    def check_unchanged(self) -> None:
        """Raise FormatError if the path now leads to another version."""

    def release(self) -> None:
        """Give back what is held open. A later read takes it again."""


def open_source(path: str) -> ByteSource:
    return S3Object(path) if is_url(path) else LocalFile(path)


class _Descriptor:
    """Closes with its last reference, so the pool can drop one that a thread is still reading."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


_Version = tuple[int, int, int, int]
_open_files: OrderedDict[object, _Descriptor] = OrderedDict()
_maps: weakref.WeakValueDictionary[_Version, np.ndarray] = weakref.WeakValueDictionary()


def _version(status: os.stat_result) -> _Version:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class LocalFile:
    """Opened on demand. All instances share `MAX_OPEN_FILES` descriptors, and one map per file."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"{path} does not exist") from None
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a regular file")
        self.size = status.st_size
        self._version = _version(status)
        self._key = object()
        weakref.finalize(self, _open_files.pop, self._key, None)

    def read(self, offset: int, count: int) -> np.ndarray:
        if not 0 <= offset <= offset + count <= self.size:
            raise FormatError(f"{self.path} has {self.size} bytes, so no {count} bytes at {offset}")
        descriptor = self._pooled()
        result = np.empty(count, np.uint8)
        done = 0
        while done < count and (got := os.preadv(descriptor.number, [result[done:].data], offset + done)):
            done += got
        if done < count:
            raise self._changed()
        self._check(descriptor)
        return result

    def mapped(self) -> np.ndarray:
        whole = _maps.get(self._version)
        if whole is None:
            descriptor = self._open()
            try:
                whole = _maps[self._version] = map_bytes(descriptor.number, self.size)
            except OSError as error:
                raise OptionError(f"cannot map {self.path} ({error.strerror}): pass mmap=False") from error
        return whole

    def copy_to(self, output: BinaryIO, count: int) -> None:
        descriptor = self._open()
        output.flush()
        done = 0
        # The kernel copies only on some systems and within one file system. Plain writes do the
        # rest, and raise again if the error was a real one.
        with suppress(AttributeError, OSError):
            while done < count and (
                copied := os.copy_file_range(descriptor.number, output.fileno(), count - done, done)
            ):
                done += copied
        for offset in range(done, count, _COPY_BYTES):
            output.write(self.read(offset, min(_COPY_BYTES, count - offset)).data)
        self._check(descriptor)

    def check_unchanged(self) -> None:
        self._open()

    def release(self) -> None:
        _open_files.pop(self._key, None)

    def _pooled(self) -> _Descriptor:
        # Taking it out and putting it back keeps the pool in order of use, with no lock to fork.
        descriptor = _open_files.pop(self._key, None) or self._open()
        _open_files[self._key] = descriptor
        if len(_open_files) > MAX_OPEN_FILES:
            _open_files.popitem(last=False)
        return descriptor

    def _open(self) -> _Descriptor:
        try:
            descriptor = _Descriptor(self.path)
        except FileNotFoundError:
            raise self._changed() from None
        self._check(descriptor)
        return descriptor

    def _check(self, descriptor: _Descriptor) -> None:
        if _version(os.fstat(descriptor.number)) != self._version:
            raise self._changed()

    def _changed(self) -> FormatError:
        return ChangedError(f"{self.path} was changed or removed after it was opened: open it again")
