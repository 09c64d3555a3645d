"""Whether a local file still has the content that it had when it was opened.

Hashing terabytes at every opening is not possible. The file's status says whether anything may have
changed, and hashes of some or all of its bytes then decide. docs/format.md states the guarantee.
"""

import os
import socket
from operator import attrgetter
from typing import NamedTuple

import xxhash

HASHED_WHOLE_BYTES = 1 << 18
_SAMPLES = 16
_SAMPLE_BYTES = 1 << 12
_READ_BYTES = 1 << 20
_STATUS_FIELDS = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class Status(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, descriptor: int) -> "Status":
        # Every unmapped read comes here, and this saves a call in Python.
        return tuple.__new__(cls, _STATUS_FIELDS(os.fstat(descriptor)))


class FileIdentity(NamedTuple):
    host: str
    status: Status
    sample: str  # The hash of all bytes of a small file, and of evenly spread blocks of a large one.
    digest: str | None  # The hash of all bytes, once that is known.

    @classmethod
    def of(cls, descriptor: int) -> "FileIdentity":
        status = Status.of(descriptor)
        sample = _hash_sample(descriptor, status.size)
        return cls(
            socket.gethostname(), status, sample, sample if status.size <= HASHED_WHOLE_BYTES else None
        )

    def confirmed(self, descriptor: int) -> "FileIdentity | None":
        """This identity with the status of an open file, or None if that has other content."""
        now = FileIdentity.of(descriptor)
        if (now.status.size, now.sample) != (self.status.size, self.sample):
            return None
        if now.digest is not None:
            return now
        if self.digest is None:
            return None if self._was_replaced_by(now) else now
        if now.status == self.status or _hash_all(descriptor, now.status.size) == self.digest:
            return now._replace(digest=self.digest)
        return None

    def _was_replaced_by(self, now: "FileIdentity") -> bool:
        # Inodes compare only within one mount, and some file systems number them anew at each mounting.
        is_same_mount = (now.host, now.status.device) == (self.host, self.status.device)
        has_other_inode = now.status.inode != self.status.inode
        return is_same_mount and has_other_inode and now.status.modified != self.status.modified


def _hash_sample(descriptor: int, size: int) -> str:
    if size <= HASHED_WHOLE_BYTES:
        return _hash_all(descriptor, size)
    offsets = (number * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for number in range(_SAMPLES))
    return xxhash.xxh3_128_hexdigest(b"".join(os.pread(descriptor, _SAMPLE_BYTES, at) for at in offsets))


def _hash_all(descriptor: int, size: int) -> str:
    digest, done = xxhash.xxh3_128(), 0
    while done < size and (block := os.pread(descriptor, min(_READ_BYTES, size - done), done)):
        digest.update(block)
        done += len(block)
    return digest.hexdigest()
