"""Readers for an .idx, a .bin and a manifest that may be damaged.

The normal reader refuses a damaged file. These accept any bytes and read in blocks, so memory stays flat.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from indexed.errors import FormatError
from indexed.format.dialects import code_meanings, resolve_dtype
from indexed.format.header import Header, claimed_layouts, read_header, starts_at_zero
from indexed.format.index_writer import BLOCK_ITEMS
from indexed.format.manifest import Block, Manifest, Tables, read_manifest, read_tables
from indexed.format.paths import manifest_path
from indexed.storage.source import ByteSource

WINDOW_TOKENS = 1 << 19

ID_DTYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")]
_CHECKSUM = re.compile("[0-9a-f]{16}")


class BlockSearch:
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
    """The header in the dialect that fits best. The file's size usually decides, but it may be cut."""
    with suppress(FormatError):
        return read_header(idx)

    def evidence(header: Header) -> tuple[bool, ...]:
        # Where Megatron counts its documents, fairseq has a 0, or two lengths that read as a vast number.
        is_likely = header.dialect.startswith("fairseq") or 0 < header.columns["documents"].count < 2**32
        return header.file_size >= idx.size, is_likely, starts_at_zero(header, idx)

    return max(claimed_layouts(idx), key=evidence)


class DamagedIndex:
    """As much of an .idx as is there, read column by column.

    The header must have a known dtype code. `data` is the .bin, if there is one.
    """

    def __init__(self, idx: ByteSource, header: Header, data: ByteSource | None) -> None:
        self.idx, self.header, self.sequences = idx, header, header.sequences
        self.is_cut = idx.size < header.file_size
        self.has_lengths = self.is_whole("starts" if header.is_tnt else "lengths")
        self.has_shapes = header.is_tnt and header.columns["shapes"].count != self.sequences
        self.stores_documents = not header.dialect.startswith("fairseq")
        self.id_shift = int(header.dialect == "fairseq-tnt")
        self.dtype = self._likeliest_dtype(data)

    def stored(self, name: str) -> int:
        """How many entries of this column the file really holds."""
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
        sequence_of = BlockSearch(self.blocks("shape_starts"))  # TNTIDX counts dimensions here.
        return (sequence_of(ends - 1) for ends in self.blocks("documents", 1))

    @cached_property
    def ended_sequences(self) -> int:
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
        return self.stored_documents + self.sequences - self.ended_sequences

    def document_ends(self) -> Iterator[np.ndarray]:
        """As the reader has them: after the last stored end, each sequence is a document."""
        yield from self.stored_ends()
        yield from (
            np.arange(start, stop) + 1 for start, stop in self.spans(self.ended_sequences, self.sequences)
        )

    def _likeliest_dtype(self, data: ByteSource | None) -> np.dtype:
        meanings = code_meanings(self.header.dtype_code)
        if data is not None and self.has_lengths:
            with suppress(FormatError):
                return resolve_dtype(self.header, self.idx, data, None)
            meanings = [each for each in meanings if each.itemsize * self.tokens == data.size] or meanings
        return next((each for each in meanings if each.itemsize == self.header.token_width), meanings[0])


class DocumentLocator:
    """The document that holds a token, for positions that only rise."""

    def __init__(self, index: DamagedIndex, lengths: Iterator[np.ndarray] | None = None) -> None:
        self._sequence_of = BlockSearch(running_sums(lengths or index.length_blocks()))
        self._document_of = BlockSearch(index.document_ends())

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """Beyond the last token, the number of documents."""
        return self._document_of(self._sequence_of(positions))


class TokenFile:
    """The whole tokens in a .bin. `id_shift` is what its dialect adds to each id."""

    def __init__(self, source: ByteSource, dtype: np.dtype, id_shift: int = 0) -> None:
        self.source, self.dtype, self.id_shift = source, dtype, id_shift
        self.count = source.size // dtype.itemsize

    def stored(self, start: int, stop: int) -> np.ndarray:
        width = self.dtype.itemsize
        return self.source.read(start * width, (stop - start) * width).view(self.dtype)

    def windows(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        return ((at, self.stored(at, end)) for at, end in spans(start, stop, WINDOW_TOKENS))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The ids at rising positions, which must be in the file."""
        ids, done = np.empty(positions.size, np.int64), 0
        while done < positions.size:
            first = int(positions[done])
            stop = int(np.searchsorted(positions, first + WINDOW_TOKENS))
            ids[done:stop] = self.stored(first, int(positions[stop - 1]) + 1)[positions[done:stop] - first]
            done = stop
        return ids - self.id_shift

    def item(self, position: int) -> int:
        return int(self.at(np.array([position]))[0])

    def ends_after(self, eod: int) -> Iterator[np.ndarray]:
        """The position after each `eod`."""
        for start, window in self.windows(0, self.count):
            if (found := np.flatnonzero(window == eod + self.id_shift)).size:
                yield start + found + 1


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


@dataclass(frozen=True)
class CheckedManifest:
    """A manifest that agrees with itself, so that the files can be checked against it."""

    summary: Manifest
    tables: Tables

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.summary.dtype)

    @cached_property
    def bin_size(self) -> int:
        return _size(self.tables.bin_blocks)

    @cached_property
    def idx_size(self) -> int:
        """0 for a flat token file, which has no index."""
        return _size(self.tables.idx_blocks)

    @property
    def vocab_size(self) -> int | None:
        tokenizer = self.summary.tokenizer
        # Megatron-DeepSpeed's type leaves its added tokens out of the count.
        return None if tokenizer.type == "HFTokenizer" else tokenizer.vocab_size

    @property
    def eod(self) -> int | None:
        """The id that ends every document with tokens, if one does."""
        eod = self.summary.tokenizer.special_id("eod")
        return eod if self.summary.options.get("append_eod") else None

    def fault(self) -> str | None:
        manifest = self.summary
        if manifest.dtype not in ID_DTYPES:
            return f"{manifest.dtype!r:.40} is no dtype"
        width = self.dtype.itemsize
        if not all(
            0 <= (number or 0) < 2**63 for number in (self.vocab_size, manifest.tokenizer.special_id("eod"))
        ):
            return "its tokenizer's ids are out of range"
        for blocks, unit in ((self.tables.bin_blocks, width), (self.tables.idx_blocks, 1)):
            if any(size <= 0 or size % unit or not _CHECKSUM.fullmatch(xxh3) for size, xxh3 in blocks):
                return "a row of its checksums is malformed"
        if self.bin_size != manifest.totals.tokens * width:
            return "its checksums cover another number of tokens than it counts"
        return None


def read_checked_manifest(prefix: str) -> CheckedManifest | None:
    if (summary := read_manifest(prefix)) is None:
        return None
    manifest = CheckedManifest(summary, read_tables(prefix))
    # A large manifest's tables are read on demand. Reading each through once makes any damage show here.
    for rows in (manifest.tables.skipped, manifest.tables.line_marks):
        deque(rows, maxlen=0)
    if fault := manifest.fault():
        raise FormatError(f"{manifest_path(prefix)} is damaged: {fault}")
    return manifest
