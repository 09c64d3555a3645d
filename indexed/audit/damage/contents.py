"""The one pass over a file, which takes its checksums and the range of its ids together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from indexed.audit.damage.findings import Affected, Finding, Kind
from indexed.audit.damage.remains import Locator, Remains, spans
from indexed.audit.damage.tokens import Tokens
from indexed.audit.words import counted
from indexed.executors.cpus import usable_cpus
from indexed.executors.threads import ThreadExecutor
from indexed.format.manifest import Block
from indexed.storage.source import ByteSource

# Small enough to stay in the CPU's cache from the read to the range check.
_READ_BYTES = 1 << 21
_UNCHECKED_STRETCH_BYTES = 1 << 23
_MAX_THREADS = 8

Progress = Callable[[int, int], None]


class _Stretch(NamedTuple):
    start: int
    stop: int
    xxh3: str | None


def _stretches(size: int, blocks: Iterable[Block]) -> Iterator[_Stretch]:
    """The blocks that the file holds in full, and then its rest unless they were all there."""
    done = 0
    for block in blocks:
        if done + block.size > size:
            break
        yield _Stretch(done, done := done + block.size, block.xxh3)
    else:
        if done:
            return
    yield from (_Stretch(*span, None) for span in spans(done, size, _UNCHECKED_STRETCH_BYTES))


def checkable_bytes(size: int, blocks: Iterable[Block]) -> int:
    return max((each.stop for each in _stretches(size, blocks) if each.xxh3 is not None), default=0)


@dataclass(frozen=True)
class _Scan:
    source: ByteSource
    dtype: np.dtype
    allowed: range | None

    def start(self) -> Callable[[_Stretch], tuple[_Stretch, bool, bool]]:
        return self._check

    def _check(self, stretch: _Stretch) -> tuple[_Stretch, bool, bool]:
        """Whether the stretch has changed, and whether it holds a value that is not allowed."""
        digest, has_strays = xxhash.xxh3_64(), False
        for start, stop in spans(stretch.start, stretch.stop, _READ_BYTES):
            data = self.source.read(start, stop - start)
            if stretch.xxh3 is not None:
                digest.update(data.data)
            if self.allowed is not None and (whole := data.size - data.size % self.dtype.itemsize):
                values = data[:whole].view(self.dtype)
                has_strays |= int(values.max()) >= self.allowed.stop
                if self.dtype.kind == "i" or self.allowed.start:
                    has_strays |= int(values.min()) < self.allowed.start
        return stretch, stretch.xxh3 not in (None, digest.hexdigest()), has_strays


class _Changes:
    def __init__(self, source: ByteSource, index: Remains | None) -> None:
        self._path, self._index = source.path, index
        self._locate = index and Locator(index)
        self._affected, self._blocks, self._first = Affected(), 0, ""

    def add(self, stretch: _Stretch) -> None:
        self._blocks += 1
        self._first = self._first or f"bytes {stretch.start:,} to {stretch.stop:,}"
        if self._index and self._locate:
            first, last = self._locate(
                np.array([stretch.start, stretch.stop - 1]) // self._index.dtype.itemsize
            )
            self._affected.add(np.array([first]), np.array([min(last + 1, self._index.documents)]))

    def findings(self) -> Iterator[Finding]:
        if self._blocks:
            where = f"{self._blocks:,} blocks, the first" if self._blocks > 1 else "the block"
            message = f"{self._path} differs from the manifest's checksums in {where} of {self._first}"
            yield Finding(
                Kind.CHECKSUM, self._path, message, self._affected if self._affected.count else None
            )


class _Strays:
    def __init__(self, tokens: Tokens, allowed: range, index: Remains | None) -> None:
        self._tokens, self._allowed, self._index = tokens, allowed, index
        self._locate = index and Locator(index)
        self._affected, self._count, self._first = Affected(), 0, ""

    def add(self, stretch: _Stretch) -> None:
        tokens = self._tokens
        width = tokens.dtype.itemsize
        for start, values in tokens.windows(stretch.start // width, stretch.stop // width):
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
    tokens: Tokens,
    blocks: Iterable[Block],
    *,
    id_limit: int | None = None,
    index: Remains | None = None,
    progress: Progress | None = None,
) -> list[Finding]:
    """`index` names the documents. With an `id_limit`, the blocks must hold whole tokens."""
    source = tokens.source
    allowed = range(tokens.id_shift, (id_limit or 0) + tokens.id_shift)
    changes, strays = _Changes(source, index), _Strays(tokens, allowed, index)
    scan = _Scan(source, tokens.dtype, allowed if id_limit else None)
    threads = ThreadExecutor(min(usable_cpus(), _MAX_THREADS))
    for stretch, has_changed, has_strays in threads.map(scan, _stretches(source.size, blocks)):
        if has_changed:
            changes.add(stretch)
        if has_strays:
            strays.add(stretch)
        if progress:
            progress(stretch.stop, source.size)
    return [*changes.findings(), *strays.findings()]


def checksum_findings(source: ByteSource, blocks: Iterable[Block]) -> list[Finding]:
    return content_findings(Tokens(source, np.dtype(np.uint8)), blocks)
