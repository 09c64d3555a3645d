"""What is left of an index. Unlike the reader, this takes any bytes, and reads them only in blocks."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from indexed.errors import FormatError
from indexed.format.dialects import code_meanings, resolve_dtype
from indexed.format.header import Header, claimed_layouts, read_header, starts_at_zero
from indexed.format.index_writer import BLOCK_ITEMS
from indexed.storage.source import ByteSource


class Cursor:
    """`searchsorted(edges, values, "right")`, for edges that come in blocks and values that only rise."""

    def __init__(self, edge_blocks: Iterator[np.ndarray]) -> None:
        self._blocks, self._passed = edge_blocks, 0
        self._edges = next(edge_blocks, None)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        ranks, done = np.empty(values.size, np.int64), 0
        while self._edges is not None:
            stop = max(done, int(np.searchsorted(values, self._edges[-1])))
            ranks[done:stop] = self._passed + np.searchsorted(self._edges, values[done:stop], "right")
            if (done := stop) == values.size:
                break
            self._passed, self._edges = self._passed + self._edges.size, next(self._blocks, None)
        ranks[done:] = self._passed
        return ranks


def running_sums(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    total = 0
    for block in blocks:
        sums = total + np.cumsum(block)
        total = sums[-1]
        yield sums


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


def likeliest_header(idx: ByteSource) -> Header:
    with suppress(FormatError):
        return read_header(idx)

    def evidence(header: Header) -> tuple[bool, ...]:
        # Where Megatron counts its documents, fairseq has a 0, or two lengths that read as a vast number.
        is_likely = header.dialect.startswith("fairseq") or 0 < header.columns["documents"].count < 2**32
        return header.file_size >= idx.size, is_likely, starts_at_zero(header, idx)

    return max(claimed_layouts(idx), key=evidence)


class Remains:
    """The header must have a known dtype code. `data` is the .bin, if there is one."""

    def __init__(self, idx: ByteSource, header: Header, data: ByteSource | None) -> None:
        self.idx, self.header, self.sequences = idx, header, header.sequences
        self.is_cut = idx.size < header.file_size
        self.has_lengths = self.is_whole("starts" if header.is_tnt else "lengths")
        self.has_shapes = header.is_tnt and header.columns["shapes"].count != self.sequences
        self.stores_documents = not header.dialect.startswith("fairseq")
        self.id_shift = int(header.dialect == "fairseq-tnt")
        self.dtype = self._likeliest_dtype(data)

    def stored(self, name: str) -> int:
        return self.header.columns[name].stored(self.idx)

    def is_whole(self, name: str) -> bool:
        return self.stored(name) == self.header.columns[name].count

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        return self.header.columns[name].read(self.idx, start, stop).astype(np.int64, copy=False)

    def blocks(self, name: str, start: int = 0) -> Iterator[np.ndarray]:
        return (self.read(name, *span) for span in self.spans(start, self.stored(name)))

    @staticmethod
    def spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
        return spans(start, stop, BLOCK_ITEMS)

    def lengths(self, start: int, stop: int) -> np.ndarray:
        if self.header.is_tnt:
            return np.diff(self.read("starts", start, stop + 1))
        return self.read("lengths", start, stop)

    def length_blocks(self) -> Iterator[np.ndarray]:
        return (self.lengths(*span) for span in self.spans(0, self.sequences))

    @cached_property
    def tokens(self) -> int:
        return sum(int(block.sum()) for block in self.length_blocks())

    def stored_ends(self) -> Iterator[np.ndarray]:
        """The number of sequences up to each document's end, as far as the file tells."""
        if not self.has_shapes:
            return self.blocks("documents", 1)
        sequence_of = Cursor(self.blocks("shape_starts"))  # TNTIDX counts dimensions here.
        return (sequence_of(ends - 1) for ends in self.blocks("documents", 1))

    @cached_property
    def ended(self) -> int:
        """The sequences that lie in a stored document."""
        last = 0
        for ends in self.stored_ends():
            last = int(ends[-1])
        return min(max(last, 0), self.sequences)

    @property
    def stored_documents(self) -> int:
        return max(self.stored("documents") - 1, 0)

    @property
    def documents(self) -> int:
        return self.stored_documents + self.sequences - self.ended

    def document_ends(self) -> Iterator[np.ndarray]:
        """As the reader has them: after the last stored end, each sequence is a document."""
        yield from self.stored_ends()
        yield from (np.arange(start, stop) + 1 for start, stop in self.spans(self.ended, self.sequences))

    def _likeliest_dtype(self, data: ByteSource | None) -> np.dtype:
        meanings = code_meanings(self.header.dtype_code)
        if data is not None and self.has_lengths:
            with suppress(FormatError):
                return resolve_dtype(self.header, self.idx, data, None)
            meanings = [each for each in meanings if each.itemsize * self.tokens == data.size] or meanings
        return next((each for each in meanings if each.itemsize == self.header.token_width), meanings[0])


class Locator:
    """The document that holds a token, for positions that only rise."""

    def __init__(self, index: Remains, lengths: Iterator[np.ndarray] | None = None) -> None:
        self._sequence_of = Cursor(running_sums(lengths or index.length_blocks()))
        self._document_of = Cursor(index.document_ends())

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """Beyond the last token, the number of documents."""
        return self._document_of(self._sequence_of(positions))
