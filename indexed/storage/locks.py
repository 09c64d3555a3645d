"""A lock between processes, whose file exists only while it is held or its holder was killed."""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

_LONGEST_PAUSE_SECONDS = 0.25


class FileLock:
    """The system frees the lock when its holder dies.

    Some cluster file systems have no locks. There, whoever creates the file holds it, until that
    process is seen to be gone or the file is `expires_after` seconds old.
    """

    def __init__(self, path: Path, *, expires_after: float = float("inf")) -> None:
        self.path = path
        self._expires_after = expires_after
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        """False if another holds it. Raises FileNotFoundError if its folder does not exist."""
        while True:
            try:
                descriptor, created = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
            except FileExistsError:
                try:
                    descriptor, created = os.open(self.path, os.O_RDWR), False
                except FileNotFoundError:
                    continue
            try:
                is_free = self._lock(descriptor, created)
                # The last holder may have deleted the file since we opened it. Then it locks nothing.
                if is_free and self._is_at_path(descriptor):
                    self._descriptor = descriptor
                    return True
            finally:
                if self._descriptor != descriptor:
                    os.close(descriptor)
            if not is_free:
                return False

    def acquire(self, patience: float) -> bool:
        """Wait for the lock. False if it is still held after `patience` seconds."""
        deadline, pause = time.monotonic() + patience, 0.0005
        while not self.try_acquire():
            if time.monotonic() >= deadline:
                return False
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            time.sleep(pause)
        return True

    def release(self) -> None:
        """Does nothing if the lock is not held."""
        if self._descriptor is None:
            return
        descriptor, self._descriptor = self._descriptor, None
        try:
            with suppress(OSError):
                if self._is_at_path(descriptor):
                    self.path.unlink()
        finally:
            # A forked child shares the descriptor, so closing ours would not be enough.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _lock(self, descriptor: int, created: bool) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            if created:
                os.write(descriptor, f"{os.getpid()} {socket.gethostname()}".encode())
            elif not self._is_abandoned(descriptor):
                return False
            elif self._is_at_path(descriptor):
                self.path.unlink(missing_ok=True)
        return True

    def _is_at_path(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self.path))
        except FileNotFoundError:
            return False

    def _is_abandoned(self, descriptor: int) -> bool:
        if time.time() - os.fstat(descriptor).st_mtime > self._expires_after:
            return True
        process, _, host = os.pread(descriptor, 512, 0).decode(errors="replace").partition(" ")
        if host != socket.gethostname() or not process.isdecimal():
            return False
        try:
            os.kill(int(process), 0)
        except OSError as error:
            return error.errno == errno.ESRCH
        return False
