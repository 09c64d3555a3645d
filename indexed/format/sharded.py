"""Several datasets read as one, exactly as if they had been merged."""

import operator
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from indexed.errors import OptionError
from indexed.format.joinable import manifests_to_join
from indexed.format.reader import MMapIndexedDataset


def _locate(starts: list[int], number: int, what: str) -> tuple[int, int]:
    """The shard that holds the item, and its number there."""
    at = operator.index(number)
    if not -starts[-1] <= at < starts[-1]:
        raise IndexError(f"there is no {what} {at} among {starts[-1]}")
    at %= starts[-1]
    shard = bisect_right(starts, at) - 1
    return shard, at - starts[shard]


class ShardedDataset:
    """The reading methods of `MMapIndexedDataset` that the sample datasets use."""

    tokens = None  # There is no one flat array.

    def __init__(self, shards: Sequence[MMapIndexedDataset]) -> None:
        self.shards = list(shards)
        first = self.shards[0]
        if odd := next((shard for shard in self.shards if shard.dtype != first.dtype), None):
            raise OptionError(
                f"{first.path_prefix} holds {first.dtype} and {odd.path_prefix} holds {odd.dtype}, "
                "so they are not shards of one dataset"
            )
        manifests_to_join([shard.index for shard in self.shards])  # Refuses a mix of tokenizers.
        self.dtype, self.mmap, self.path_prefix = first.dtype, first.mmap, first.path_prefix
        self.token_count = sum(shard.token_count for shard in self.shards)
        self._first_sequences = [0, *accumulate(map(len, self.shards))]
        self._first_documents = [0, *accumulate(shard.index.document_count for shard in self.shards)]

    def __reduce__(self) -> tuple:
        return type(self), (self.shards,)

    def __len__(self) -> int:
        return self._first_sequences[-1]

    def __getitem__(self, idx: int | np.integer) -> np.ndarray:
        return self.get(idx)

    def get(self, idx: int | np.integer, offset: int = 0, length: int | None = None) -> np.ndarray:
        shard, number = _locate(self._first_sequences, int(idx), "sequence")
        return self.shards[shard].get(number, offset, length)

    def document(self, number: int) -> np.ndarray:
        shard, number = self.locate_document(number)
        return self.shards[shard].document(number)

    def locate_document(self, number: int) -> tuple[int, int]:
        return _locate(self._first_documents, number, "document")

    @cached_property
    def sequence_lengths(self) -> np.ndarray:
        return np.concatenate([shard.sequence_lengths for shard in self.shards])

    @cached_property
    def document_indices(self) -> np.ndarray:
        pairs = zip(self.shards, self._first_sequences, strict=False)
        return np.concatenate([[0], *(shard.document_indices[1:] + first for shard, first in pairs)])
