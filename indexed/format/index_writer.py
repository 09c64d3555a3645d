"""Writing an .idx of any size in constant memory."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from indexed.errors import FormatError, OptionError
from indexed.format.dtypes import MEGATRON_CODES, checked_cast, writable_dtype
from indexed.format.header import MAGIC, MEGATRON_HEADER
from indexed.storage.atomic import StrPath
from indexed.storage.source import LocalFile

# Small enough that a block and its sums stay in the CPU's cache.
BLOCK_ITEMS = 1 << 16


def checked_counts(values: ArrayLike, dtype: DTypeLike, what: str) -> np.ndarray:
    counts = checked_cast(values, dtype, what=what).ravel()
    if counts.size and counts.min() < 0:
        raise OptionError(f"{what} {counts.min()} is negative")
    return counts


def checked_modes(modes: ArrayLike | None, count: int) -> np.ndarray:
    column = np.zeros(count, np.int8) if modes is None else checked_cast(modes, np.int8, what="mode").ravel()
    if column.size != count:
        raise OptionError(f"{column.size} modes were given for {count} sequences")
    return column


class IndexSpool:
    """The columns of a growing index, kept as files in `folder`.

    `keep=(sequences, documents)` reopens the spool that is there, cut back to those counts.
    """

    def __init__(self, folder: StrPath, *, multimodal: bool = False, keep: tuple[int, int] = (0, 0)) -> None:
        self.multimodal = multimodal
        self.sequences, self.documents = keep
        kept_bytes = {
            Path(folder, "lengths"): 4 * self.sequences,
            Path(folder, "document_ends"): 8 * self.documents,
            Path(folder, "modes"): self.sequences if multimodal else 0,
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, size in kept_bytes.items():
            path.touch()
            if path.stat().st_size < size:
                raise FormatError(f"{path} has {path.stat().st_size} bytes, but {size} were recorded")
        for path, size in kept_bytes.items():
            os.truncate(path, size)
        self._files: list[BinaryIO] = [path.open("ab") for path in kept_bytes]
        self._lengths, self._document_ends, self._modes = self._files
        self.tokens = sum(int(block.sum(dtype=np.int64)) for block in self._length_blocks())

    def add(
        self, lengths: ArrayLike, sequences_per_document: ArrayLike, modes: ArrayLike | None = None
    ) -> None:
        """Append whole documents, each of which takes that many of the sequences."""
        counts = checked_counts(sequences_per_document, np.int64, "sequence count")
        if counts.sum() != np.size(lengths):
            raise OptionError(f"the documents hold {counts.sum()} sequences, not {np.size(lengths)}")
        first = self.sequences
        self.add_sequences(lengths, modes)
        self.end_documents(first + np.cumsum(counts))

    def add_sequences(self, lengths: ArrayLike, modes: ArrayLike | None = None) -> None:
        sizes = checked_counts(lengths, np.int32, "sequence length")
        if self.multimodal:
            self._modes.write(checked_modes(modes, sizes.size).data)
        self._lengths.write(sizes.data)
        self.sequences += sizes.size
        self.tokens += int(sizes.sum(dtype=np.int64))

    def end_documents(self, ends: ArrayLike) -> None:
        """End a document after each of these numbers of sequences, counted from the dataset's start."""
        column = np.ascontiguousarray(ends, np.int64)
        self._document_ends.write(column.data)
        self.documents += column.size

    def flush(self) -> None:
        """Put all that was added on the disk, so that `keep` can rely on it after a crash."""
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())

    def write_index(self, path: StrPath, dtype: DTypeLike) -> None:
        token_type = writable_dtype(dtype)
        counts = (self.sequences, self.documents + 1)
        with open(path, "wb") as index:
            index.write(MEGATRON_HEADER.pack(MAGIC, 1, MEGATRON_CODES[token_type], *counts))
            _copy(self._lengths, index)
            edges = np.zeros(BLOCK_ITEMS + 1, np.int64)
            for block in self._length_blocks():
                used = edges[: block.size + 1]
                np.multiply(block, token_type.itemsize, out=used[1:], dtype=np.int64)
                np.cumsum(used, out=used)
                index.write(used[:-1].data)
                edges[0] = used[-1]
            index.write(bytes(8))
            _copy(self._document_ends, index)
            _copy(self._modes, index)

    def close(self) -> None:
        # The nested block closes every file even if a full disk fails one of them.
        with self._lengths, self._document_ends, self._modes:
            pass

    def _length_blocks(self) -> Iterator[np.ndarray]:
        self._lengths.flush()
        with open(self._lengths.name, "rb") as file:
            while block := file.read(4 * BLOCK_ITEMS):
                yield np.frombuffer(block, np.int32)


def _copy(column: BinaryIO, index: BinaryIO) -> None:
    column.flush()
    source = LocalFile(column.name)
    source.copy_to(index, source.size)
