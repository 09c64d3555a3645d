"""A checked pair of files, whose index looks the same in every dialect."""

import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from numpy.typing import DTypeLike

from indexed.errors import FormatError, IndexedWarning
from indexed.format.dialects import resolve_dtype
from indexed.format.header import ADVICE, OVERFLOW, damage_error, read_header
from indexed.format.index_writer import BLOCK_ITEMS
from indexed.format.paths import PinnedUrl, bin_path, dataset_prefix, idx_path
from indexed.storage import s3
from indexed.storage.atomic import StrPath
from indexed.storage.file_identity import FileIdentity
from indexed.storage.places import absolute
from indexed.storage.s3_source import S3Object
from indexed.storage.source import ByteSource, LocalFile, open_source

MAX_RANK = 32  # numpy 1 allows no more dimensions.


class Index:
    """Opening reads a few entries and keeps nothing open. Whole columns load on first use."""

    def __init__(self, path: StrPath, *, mmap: bool = True, dtype: DTypeLike | None = None) -> None:
        # Absolute, because the files are opened again later, perhaps from another folder.
        self.prefix = absolute(dataset_prefix(path))
        self.is_remote = s3.is_url(self.prefix)
        # Remote tokens are read by ranges, and a remote index through its local copy.
        self.mmap, self.maps_columns = mmap and not self.is_remote, mmap or self.is_remote
        self.idx: ByteSource
        self.bin: ByteSource
        if self.is_remote:
            self._open_objects(path if isinstance(path, PinnedUrl) else PinnedUrl(path), fetch_index=mmap)
        else:
            self.idx = open_source(idx_path(self.prefix), retry=True)
            self.bin = open_source(bin_path(self.prefix), retry=True)
        # A writer removes the old .idx first: if it is still there, the .bin is its own.
        self.idx.check_unchanged()
        try:
            self.header = read_header(self.idx)
            chosen = None if dtype is None else np.dtype(dtype)
            self.token_type = resolve_dtype(self.header, self.idx, self.bin, chosen)
            self.token_count = self._count_tokens()
            self.ended_sequences = self._count_ended_sequences()
        finally:
            self.release()
        self.has_modes = self.header.dialect == "multimodal"
        # fairseq's TNTIDX counts ids from 1, as Lua did.
        self.id_shift = int(self.header.dialect == "fairseq-tnt")

    def __len__(self) -> int:
        return self.header.sequences

    def identities(self) -> list[FileIdentity]:
        """What `require` needs to know these files again. A remote dataset's prefix carries that."""
        return [file.identity for file in self._local_files()]

    def require(self, identities: Sequence[FileIdentity]) -> None:
        """Raise ChangedError unless the files are those that gave these `identities`."""
        for file, identity in zip(self._local_files(), identities, strict=False):
            file.require(identity)

    def _local_files(self) -> list[LocalFile]:
        return [file for file in (self.idx, self.bin) if isinstance(file, LocalFile)]

    def release(self) -> None:
        self.idx.release()
        self.bin.release()

    @property
    def dtype(self) -> type:
        """The scalar class, which is what Megatron's builders take."""
        return self.token_type.type

    @property
    def document_count(self) -> int:
        return max(self.header.columns["documents"].count - 1, 0) + len(self) - self.ended_sequences

    @cached_property
    def sequence_lengths(self) -> np.ndarray:
        return self.extents(0, len(self))[0] if self.header.is_tnt else self.column("lengths")

    @cached_property
    def sequence_pointers(self) -> np.ndarray:
        return self.extents(0, len(self))[1] if self.header.is_tnt else self.column("pointers")

    @cached_property
    def sequence_modes(self) -> np.ndarray | None:
        return self.column("modes") if self.has_modes else None

    @cached_property
    def document_indices(self) -> np.ndarray:
        stored = self.header.columns["documents"].count
        if stored and self.ended_sequences == len(self) and not self.has_shapes:
            return self.column("documents")
        return np.concatenate([np.zeros(1, np.int64), *self.document_end_blocks()])

    @cached_property
    def has_shapes(self) -> bool:
        """Whether items are tensors of some other rank than 1, as TNTIDX allows."""
        return self.header.is_tnt and self.header.columns["shapes"].count != len(self)

    def shape(self, sequence: int) -> list[int]:
        first, last = self.block("shape_starts", sequence, sequence + 2).tolist()
        if not 0 <= first <= last <= min(first + MAX_RANK, self.header.columns["shapes"].count):
            raise self.damaged(f"sequence {sequence} has the dimensions {first} to {last}")
        return self.block("shapes", first, last).tolist()

    def shaped(self, sequence: int, tokens: np.ndarray) -> np.ndarray:
        shape = self.shape(sequence)
        with suppress(ValueError):
            if min(shape, default=0) >= 0:  # numpy would fill in a -1.
                return tokens.reshape(shape)
        raise self.damaged(f"sequence {sequence} has {tokens.size} tokens, but the shape {shape}")

    def column(self, name: str) -> np.ndarray:
        column = self.header.columns[name]
        if self.maps_columns:
            return self.idx.mapped()[column.offset : column.end].view(column.dtype)
        return self.block(name, 0, column.count)

    def block(self, name: str, start: int, stop: int) -> np.ndarray:
        return self.header.columns[name].read(self.idx, start, stop)

    def extents(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The lengths and byte pointers of a range of sequences."""
        if not self.header.is_tnt:
            return self.block("lengths", start, stop), self.block("pointers", start, stop)
        edges = self.block("starts", start, stop + 1)
        lengths = np.diff(edges)
        if lengths.size and not 0 <= lengths.min() <= lengths.max() < 2**31:
            raise self.damaged("a sequence's length is negative or above 2^31 - 1")
        if edges.min() < 0 or edges.max() > np.iinfo(np.int64).max // self.token_type.itemsize:
            raise self.damaged("a sequence starts outside any file")
        return lengths.astype(np.int32), edges[:-1] * self.token_type.itemsize

    def document_end_blocks(self) -> Iterator[np.ndarray]:
        """Where each document ends. A sequence after the last stored end is a document of its own."""
        entries = self.header.columns["documents"].count
        for start in range(1, entries, BLOCK_ITEMS):
            edges = self.block("documents", start - 1, min(start + BLOCK_ITEMS, entries))
            if (edges[1:] < edges[:-1]).any():
                raise self.damaged("its document boundaries run backwards")
            yield self._in_sequences(edges[1:])
        for start in range(self.ended_sequences, len(self), BLOCK_ITEMS):
            yield np.arange(start, min(start + BLOCK_ITEMS, len(self)), dtype=np.int64) + 1

    def read_tokens(self, start: int, count: int) -> np.ndarray:
        width = self.token_type.itemsize
        stored = self.bin.read(start * width, count * width).view(self.token_type)
        return stored - self.id_shift if self.id_shift else stored

    def damaged(self, cause: str) -> FormatError:
        return damage_error(self.idx, cause)

    def warn_of_surplus(self) -> None:
        surplus = self.bin.size - self.token_count * self.token_type.itemsize
        if surplus:
            warnings.warn(
                f"{self.bin.path} has {surplus} bytes more than its index covers. Before August 2023, "
                "Megatron's --append-eod wrote such files, and their sequences are read shifted. "
                f"{ADVICE}",
                IndexedWarning,
                stacklevel=3,
            )

    def _open_objects(self, given: PinnedUrl, *, fetch_index: bool) -> None:
        index, tokens = S3Object(idx_path(self.prefix), given.cache_dir), S3Object(bin_path(self.prefix))
        # No lock keeps writers on two machines apart.
        if len({index.status.mark, tokens.status.mark} - {None}) > 1:
            raise FormatError(
                f"{index.path} and {tokens.path} come from different uploads: if no job is writing "
                "the dataset now, write it again with `force=True`"
            )
        pinned = PinnedUrl(self.prefix)
        pinned.etags, pinned.cache_dir = (index.status.etag, tokens.status.etag), given.cache_dir
        if given.etags not in (None, pinned.etags):
            raise s3.changed(self.prefix)
        self.prefix, self.idx, self.bin = pinned, index, tokens
        if fetch_index or index.has_copy():
            index.mapped()

    def _in_sequences(self, ends: np.ndarray) -> np.ndarray:
        # TNTIDX counts its document ends in dimensions.
        return np.searchsorted(self.column("shape_starts"), ends) if self.has_shapes else ends

    def _count_tokens(self) -> int:
        width = self.token_type.itemsize
        lengths, pointers = self.extents(max(len(self) - 1, 0), len(self))
        length, pointer = int(lengths.sum()), int(pointers.sum())
        if length < 0 or pointer < 0 or pointer % width:
            raise self.damaged(f"its last sequence has {length} tokens at byte {pointer}. {OVERFLOW}")
        needed = pointer + length * width
        if self.bin.size < needed:
            cause = f"it has {self.bin.size:,} bytes, but its index calls for {needed:,}"
            raise damage_error(self.bin, cause, is_cut=True)
        # The last pointer may have wrapped to a value that looks sound. Reads would give other tokens.
        if self.bin.size > needed and (self.bin.size - needed) % 2**32 == 0:
            raise self.damaged(f"it ends a multiple of 2^32 bytes before {self.bin.path} does. {OVERFLOW}")
        return needed // width

    def _count_ended_sequences(self) -> int:
        column = self.header.columns["documents"]
        if not column.count:
            return 0
        first, last = column.item(self.idx, 0), column.item(self.idx, column.count - 1)
        if self.has_shapes:
            start_of = partial(self.header.columns["shape_starts"].item, self.idx)
            last = bisect_left(range(len(self) + 1), last, key=start_of)
        if first != 0 or not 0 <= last <= len(self):
            raise self.damaged(f"its documents span sequences {first} to {last}, of {len(self)}")
        return last
