"""Random access to a file's content as it was at opening: a read gives those bytes, or an error."""

import errno
import os
import stat
import time
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, Protocol, TypeVar

import numpy as np

from indexed.errors import FormatError, IndexedWarning, MissingFileError, OptionError
from indexed.storage.file_identity import FileIdentity, Status
from indexed.storage.mapping import map_bytes
from indexed.storage.s3 import is_url
from indexed.storage.s3_source import S3Object

MAX_OPEN_FILES = 64
# About as long in all as megatron-core waits.
RETRY_PAUSES_SECONDS = (0.1, 0.4, 0.5, 1, 1, 1, 2, 4, 8, 12)
# What a network file system answers while a server is away.
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOENT, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)
_COPY_BYTES = 1 << 20

T = TypeVar("T")


class ChangedError(FormatError):
    """A file is no longer the one that was opened. The new one may be sound."""


class ByteSource(Protocol):
    path: str
    size: int
    digest: str | None  # The hash of all bytes, once `file_digest` has found it.

    def read(self, offset: int, count: int) -> np.ndarray:
        """Exactly `count` bytes, as a new uint8 array."""

    def mapped(self) -> np.ndarray:
        """The whole file as a read-only uint8 array, which outlives this object."""

    def missing_map(self) -> object | None:
        """None if the file is mapped. Else a key, which is equal for sources that would share a map."""

    def copy_to(self, output: BinaryIO, count: int) -> None:
        """Write the first `count` bytes to `output`."""

    def check_unchanged(self) -> None:
        """Raise FormatError if the path now leads to other content."""

    def release(self) -> None:
        """Give back what is held open. A later read takes it again."""


def open_source(path: str, *, retry: bool = False) -> ByteSource:
    """With `retry`, reads outlast a short failure of the file system. Those from S3 always do."""
    return S3Object(path) if is_url(path) else LocalFile(path, retry=retry)


class _Descriptor:
    """Closes with its last reference, so the pool can drop one that a thread is still reading."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


_open_files: OrderedDict[object, _Descriptor] = OrderedDict()
_maps: weakref.WeakValueDictionary[object, np.ndarray] = weakref.WeakValueDictionary()


class LocalFile:
    """Opened on demand. All instances share `MAX_OPEN_FILES` descriptors, and one map per file."""

    def __init__(self, path: str, *, retry: bool = False) -> None:
        self.path, self._retry = path, retry
        self.identity = self._patiently(self._identify)
        self.size = self.identity.status.size
        self._start_unopened()

    def _start_unopened(self) -> None:
        self._map: weakref.ref[np.ndarray] | None = None
        self._key = object()
        weakref.finalize(self, _open_files.pop, self._key, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_map", "_key")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "identity" in state:
            vars(self).update(state)
            self._start_unopened()
            return
        # Release 0.1.0 knew a file only by its status.
        LocalFile.__init__(self, state["path"])
        if (self.size, self.identity.status.modified) != state["_version"][2:]:
            raise self._changed()

    @property
    def digest(self) -> str | None:
        return self.identity.digest

    @digest.setter
    def digest(self, digest: str | None) -> None:
        self.identity = self.identity._replace(digest=digest)

    def require(self, earlier: FileIdentity) -> None:
        """Raise ChangedError unless this is the file that was opened earlier, perhaps by another process."""
        if earlier.sample != self.identity.sample:
            raise self._changed()
        self.identity = earlier
        self._patiently(self._open)

    def read(self, offset: int, count: int) -> np.ndarray:
        if not 0 <= offset <= offset + count <= self.size:
            raise FormatError(f"{self.path} has {self.size} bytes, so no {count} bytes at {offset}")
        return self._patiently(self._read, offset, count)

    def mapped(self) -> np.ndarray:
        whole = None if self._map is None else self._map()
        if whole is None:
            descriptor = self._patiently(self._open)
            whole = _maps.get(self._map_key())
            if whole is None:
                whole = _maps[self._map_key()] = self._new_map(descriptor)
            self._map = weakref.ref(whole)
        return whole

    def missing_map(self) -> object | None:
        return None if self._map_key() in _maps else self._map_key()

    def copy_to(self, output: BinaryIO, count: int) -> None:
        descriptor = self._patiently(self._open)
        modified = Status.of(descriptor.number).modified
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
        # A copy would keep a wrong byte for good, so a write that the hashes might miss also stops it.
        if self.digest is None and Status.of(descriptor.number).modified != modified:
            raise self._changed()

    def check_unchanged(self) -> None:
        try:
            self._open()
        except FileNotFoundError:
            raise self._changed() from None

    def release(self) -> None:
        _open_files.pop(self._key, None)

    def _identify(self) -> FileIdentity:
        try:
            if not stat.S_ISREG(os.stat(self.path).st_mode):
                raise FormatError(f"{self.path} is not a regular file")
            descriptor = _Descriptor(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"{self.path} does not exist") from None
        return FileIdentity.of(descriptor.number)

    def _patiently(self, action: Callable[..., T], *arguments: int) -> T:
        attempt = 0
        while True:
            try:
                return action(*arguments)
            except OSError as error:
                if error.errno not in _PASSING_ERRORS:
                    raise
                if not self._retry or attempt == len(RETRY_PAUSES_SECONDS):
                    if error.errno == errno.ENOENT:
                        raise self._changed() from None
                    raise OSError(error.errno, error.strerror, self.path) from None
                if attempt == 0:
                    message = (
                        f"cannot read {self.path} ({error.strerror}): "
                        f"trying again for {sum(RETRY_PAUSES_SECONDS):.0f} seconds"
                    )
                    warnings.warn(message, IndexedWarning, stacklevel=2)
            time.sleep(RETRY_PAUSES_SECONDS[attempt])
            attempt += 1

    def _read(self, offset: int, count: int) -> np.ndarray:
        # Taking it out and putting it back keeps the pool in order of use, with no lock to fork.
        # A descriptor that fails is not put back, so the next attempt opens the file again.
        descriptor = _open_files.pop(self._key, None) or self._open()
        result = np.empty(count, np.uint8)
        done = 0
        while done < count and (got := os.preadv(descriptor.number, [result.data[done:]], offset + done)):
            done += got
        if done < count:
            raise self._changed()
        self._check(descriptor)
        _open_files[self._key] = descriptor
        if len(_open_files) > MAX_OPEN_FILES:
            _open_files.popitem(last=False)
        return result

    def _map_key(self) -> object:
        # A file server can give a mapped file's inode to a new file, so the inode alone is not enough.
        status = self.identity.status
        return status.device, status.inode, status.size, status.modified, self.identity.sample

    def _new_map(self, descriptor: _Descriptor) -> np.ndarray:
        try:
            return map_bytes(descriptor.number, self.size)
        except OSError as error:
            limits = "raise vm.max_map_count or ulimit -v, or " if error.errno == errno.ENOMEM else ""
            raise OptionError(
                f"cannot map {self.path} ({error.strerror}): {limits}pass `mmap=False`"
            ) from error

    def _open(self) -> _Descriptor:
        descriptor = _Descriptor(self.path)
        self._check(descriptor)
        return descriptor

    def _check(self, descriptor: _Descriptor) -> None:
        if Status.of(descriptor.number) != self.identity.status:
            confirmed = self.identity.confirmed(descriptor.number)
            if confirmed is None:
                raise self._changed()
            self.identity = confirmed

    def _changed(self) -> FormatError:
        return ChangedError(f"{self.path} was changed or removed after it was opened: open it again")
