"""Checks of a file's contents. One pass compares its checksums and looks for ids outside the vocabulary."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from indexed.audit.verifying.damaged_files import DamagedIndex, DocumentLocator, TokenFile, spans
from indexed.audit.verifying.findings import AffectedDocuments, Finding, Kind
from indexed.audit.wording import counted
from indexed.executors.cpus import usable_cpus
from indexed.executors.threads import ThreadExecutor
from indexed.format.manifest import Block
from indexed.storage.source import ByteSource

# Small enough to stay in the CPU's cache from the read to the range check.
_READ_BYTES = 1 << 21
_UNCHECKED_RANGE_BYTES = 1 << 23
_MAX_THREADS = 8

Progress = Callable[[int, int], None]


class _ByteRange(NamedTuple):
    start: int
    stop: int
    xxh3: str | None


def _byte_ranges(size: int, blocks: Iterable[Block]) -> Iterator[_ByteRange]:
    """Each checksummed block that the file holds in full. If any are missing, its rest follows unchecked."""
    done = 0
    for block in blocks:
        if done + block.size > size:
            break
        yield _ByteRange(done, done + block.size, block.xxh3)
        done += block.size
    else:
        if done:
            return
    yield from (_ByteRange(*span, None) for span in spans(done, size, _UNCHECKED_RANGE_BYTES))


def checkable_bytes(size: int, blocks: Iterable[Block]) -> int:
    return max((each.stop for each in _byte_ranges(size, blocks) if each.xxh3 is not None), default=0)


@dataclass(frozen=True)
class _Scan:
    source: ByteSource
    dtype: np.dtype
    allowed: range | None

    def start(self) -> Callable[[_ByteRange], tuple[_ByteRange, bool, bool]]:
        return self._check

    def _check(self, byte_range: _ByteRange) -> tuple[_ByteRange, bool, bool]:
        """Whether the byte_range has changed, and whether it holds a value that is not allowed."""
        digest, has_bad_ids = xxhash.xxh3_64(), False
        for start, stop in spans(byte_range.start, byte_range.stop, _READ_BYTES):
            data = self.source.read(start, stop - start)
            if byte_range.xxh3 is not None:
                digest.update(data.data)
            if self.allowed is not None and (whole := data.size - data.size % self.dtype.itemsize):
                values = data[:whole].view(self.dtype)
                has_bad_ids |= int(values.max()) >= self.allowed.stop
                if self.dtype.kind == "i" or self.allowed.start:
                    has_bad_ids |= int(values.min()) < self.allowed.start
        return byte_range, byte_range.xxh3 not in (None, digest.hexdigest()), has_bad_ids


class _ChecksumMismatches:
    def __init__(self, source: ByteSource, index: DamagedIndex | None) -> None:
        self._path, self._index = source.path, index
        self._locate = index and DocumentLocator(index)
        self._affected, self._blocks, self._first = AffectedDocuments(), 0, ""

    def add(self, byte_range: _ByteRange) -> None:
        self._blocks += 1
        self._first = self._first or f"bytes {byte_range.start:,} to {byte_range.stop:,}"
        if self._index and self._locate:
            first, last = self._locate(
                np.array([byte_range.start, byte_range.stop - 1]) // self._index.dtype.itemsize
            )
            self._affected.add(np.array([first]), np.array([min(last + 1, self._index.documents)]))

    def findings(self) -> Iterator[Finding]:
        if self._blocks:
            where = f"{self._blocks:,} blocks, the first" if self._blocks > 1 else "the block"
            message = f"{self._path} differs from the manifest's checksums in {where} of {self._first}"
            yield Finding(
                Kind.CHECKSUM, self._path, message, self._affected if self._affected.count else None
            )


class _IdsOutOfRange:
    def __init__(self, tokens: TokenFile, allowed: range, index: DamagedIndex | None) -> None:
        self._tokens, self._allowed, self._index = tokens, allowed, index
        self._locate = index and DocumentLocator(index)
        self._affected, self._count, self._first = AffectedDocuments(), 0, ""

    def add(self, byte_range: _ByteRange) -> None:
        tokens = self._tokens
        width = tokens.dtype.itemsize
        for start, values in tokens.windows(byte_range.start // width, byte_range.stop // width):
            places = np.flatnonzero((values < self._allowed.start) | (values >= self._allowed.stop))
            if places.size and not self._count:
                self._first = f"{int(values[places[0]]) - tokens.id_shift}, at token {start + places[0]:,}"
            self._count += places.size
            if self._index and self._locate:
                documents = self._locate(start + places)
                self._affected.add(documents[documents < self._index.documents])

    def findings(self) -> Iterator[Finding]:
        if self._count:
            path, largest = self._tokens.source.path, self._allowed.stop - self._allowed.start - 1
            message = (
                f"{path} has {counted(self._count, 'value')} outside 0 to {largest}, first {self._first}"
            )
            yield Finding(Kind.IDS, path, message, self._affected if self._affected.count else None)


def content_findings(
    tokens: TokenFile,
    blocks: Iterable[Block],
    *,
    id_limit: int | None = None,
    index: DamagedIndex | None = None,
    progress: Progress | None = None,
) -> list[Finding]:
    """`index` names the documents. With an `id_limit`, the blocks must hold whole tokens."""
    source = tokens.source
    allowed = range(tokens.id_shift, (id_limit or 0) + tokens.id_shift)
    changes, bad_ids = _ChecksumMismatches(source, index), _IdsOutOfRange(tokens, allowed, index)
    scan = _Scan(source, tokens.dtype, allowed if id_limit else None)
    threads = ThreadExecutor(min(usable_cpus(), _MAX_THREADS))
    for byte_range, has_changed, has_bad_ids in threads.map(scan, _byte_ranges(source.size, blocks)):
        if has_changed:
            changes.add(byte_range)
        if has_bad_ids:
            bad_ids.add(byte_range)
        if progress:
            progress(byte_range.stop, source.size)
    return [*changes.findings(), *bad_ids.findings()]


def checksum_findings(source: ByteSource, blocks: Iterable[Block]) -> list[Finding]:
    return content_findings(TokenFile(source, np.dtype(np.uint8)), blocks)
