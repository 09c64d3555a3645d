"""Several datasets read as one, exactly as if they had been merged."""

import operator
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from indexed.errors import OptionError
from indexed.format.dataset import TokenDataset
from indexed.format.index import Index
from indexed.format.joinable import manifests_to_join
from indexed.format.reader import MMapIndexedDataset

# numpy adds up the lengths of a document with more sequences faster.
_SUMMED_IN_PYTHON = 256


def _locate(starts: list[int], number: int, what: str) -> tuple[int, int]:
    """The shard that holds the item, and its number there."""
    at = operator.index(number)
    if not -starts[-1] <= at < starts[-1]:
        raise IndexError(f"there is no {what} {at} among {starts[-1]}")
    at %= starts[-1]
    shard = bisect_right(starts, at) - 1
    return shard, at - starts[shard]


def _document_views(shard: MMapIndexedDataset) -> tuple[Any, ...]:
    """The tokens and the columns as memoryviews, or nothing if only the shard's own method will do."""
    is_plain = type(shard) is MMapIndexedDataset and shard.chosen_documents is None
    if not is_plain or shard._plain_views is None:
        return ()
    return *shard._plain_views, shard.document_indices.view(np.uint8).data.cast("q")


class ShardedDataset(TokenDataset):
    """Reading an item touches only the shards that hold it, and copies no column."""

    tokens = None  # There is no one flat array.

    def __init__(self, shards: Sequence[MMapIndexedDataset]) -> None:
        first = shards[0]
        if (odd := next((shard for shard in shards if shard.dtype != first.dtype), None)) is not None:
            raise OptionError(
                f"{first.path_prefix} holds {first.dtype} and {odd.path_prefix} holds {odd.dtype}, "
                "so they are not shards of one dataset"
            )
        self._attach(shards)
        manifests_to_join(self.indexes)  # Refuses a mix of tokenizers.

    def _attach(self, shards: Sequence[MMapIndexedDataset]) -> None:
        self._shards, first = list(shards), shards[0]
        self.dtype, self.mmap, self.path_prefix = first.dtype, first.mmap, first.path_prefix
        self.token_count = sum(shard.token_count for shard in shards)
        self._first_sequences = [0, *accumulate(map(len, shards))]
        self._first_documents = [0, *accumulate(index.document_count for index in self.indexes)]
        self._views: list[tuple[Any, ...] | None] = [None] * len(shards)

    def __getstate__(self) -> list[MMapIndexedDataset]:
        return self._shards

    def __setstate__(self, shards: list[MMapIndexedDataset]) -> None:
        self._attach(shards)  # Each shard has checked its own files, so they still belong together.

    @property
    def shards(self) -> list[MMapIndexedDataset]:
        return self._shards

    @property
    def indexes(self) -> list[Index]:
        return [index for shard in self._shards for index in shard.indexes]

    @property
    def is_mapped(self) -> bool:
        return all(shard.is_mapped for shard in self._shards)

    @property
    def document_count(self) -> int:
        return self._first_documents[-1]

    def __len__(self) -> int:
        return self._first_sequences[-1]

    def __getitem__(self, idx: int | np.integer) -> np.ndarray:
        return self.get(idx)

    def get(self, idx: int | np.integer, offset: int = 0, length: int | None = None) -> np.ndarray:
        shard, number = _locate(self._first_sequences, int(idx), "sequence")
        return self._shards[shard].get(number, offset, length)

    def read_sequences(self, start: int, stop: int) -> list[np.ndarray]:
        if 0 <= start < stop <= len(self):
            shard = bisect_right(self._first_sequences, start) - 1
            if stop <= self._first_sequences[shard + 1]:  # As a document's sequences always are.
                first = self._first_sequences[shard]
                return self._shards[shard].read_sequences(start - first, stop - first)
        return super().read_sequences(start, stop)

    def document(self, number: int) -> np.ndarray:
        shard, number = _locate(self._first_documents, number, "document")
        # Going through each shard's objects and arrays would miss the CPU's cache at every step.
        if (views := self._views[shard]) is None:
            views = self._views[shard] = _document_views(self._shards[shard])
        if views:
            tokens, pointers, lengths, edges = views
            first, last = edges[number], edges[number + 1]
            if 0 <= first < last <= min(len(lengths), first + _SUMMED_IN_PYTHON):
                start = pointers[first] // self.dtype.itemsize
                stop = start + sum(lengths[first:last])
                if 0 <= start <= stop <= len(tokens):
                    return tokens[start:stop]
        return self._shards[shard].document(number)

    def locate_document(self, number: int) -> tuple[int, int]:
        return _locate(self._first_documents, number, "document")

    @cached_property
    def sequence_lengths(self) -> np.ndarray:
        return np.concatenate([shard.sequence_lengths for shard in self.shards])

    @cached_property
    def document_indices(self) -> np.ndarray:
        pairs = zip(self.shards, self._first_sequences, strict=False)
        return np.concatenate([[0], *(shard.document_indices[1:] + first for shard, first in pairs)])
