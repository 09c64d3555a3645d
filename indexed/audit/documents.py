"""Choosing documents, and reading them with their sequences, modes and trained spans."""

import re
from typing import NamedTuple

import numpy as np

from indexed.audit.companions import companions, holds_ids
from indexed.errors import FormatError, OptionError
from indexed.format.discovery import find_datasets
from indexed.format.paths import idx_path
from indexed.format.reader import MMapIndexedDataset
from indexed.format.sharded import ShardedDataset


class StoredSequence(NamedTuple):
    number: int
    ids: np.ndarray
    mode: int | None
    trained: list[list[int]] | None  # Where each span starts and stops, if there is a loss mask.

    @property
    def is_text(self) -> bool:
        """Megatron's multimodal tool gives text mode 0, and an image's bytes mode 1."""
        return not self.mode


def chosen_documents(word: str, count: int) -> range:
    """The documents that `5`, `-1` or `10:12` names, as in Python."""
    if not re.fullmatch(r"-?\d{1,30}|(-?\d{1,30})?:(-?\d{1,30})?", word):
        raise OptionError(
            f"{word!r} names no documents: give a number, such as 5 or -1, or a range, as 10:12"
        )
    first, colon, stop = word.partition(":")
    if not colon:
        stop = str(int(first) + 1 or "")
    chosen = range(count)[int(first) if first else None : int(stop) if stop else None]
    if not chosen:
        there = f"they run from 0 to {count - 1}, and a range leaves out its end" if count else "it has none"
        raise OptionError(f"{word} picks none of the dataset's documents: {there}")
    return chosen


class Documents:
    """The documents at a prefix. Those of a folder or glob are numbered as if merged."""

    def __init__(self, name: str) -> None:
        shards = [MMapIndexedDataset(idx_path(prefix)) for prefix in find_datasets(name)]
        self.data = shards[0] if len(shards) == 1 else ShardedDataset(shards)
        self.count = sum(shard.index.document_count for shard in shards)
        self.holds_ids = holds_ids(shards[0].index)
        manifests, masks = zip(*(companions(shard.index) for shard in shards), strict=True)
        self.manifest = manifests[0]
        self._shards = shards
        self._masks = [None if mask is None else MMapIndexedDataset(idx_path(mask.prefix)) for mask in masks]
        self._first_sequences = np.cumsum([0, *map(len, shards)]).tolist()

    def read(self, number: int) -> list[StoredSequence]:
        at, own = self.data.locate_document(number) if isinstance(self.data, ShardedDataset) else (0, number)
        shard, masks = self._shards[at], self._masks[at]
        ids, mask = shard.document(own), None if masks is None else masks.document(own)
        if mask is not None and len(mask) != len(ids):
            raise FormatError(
                f"the loss mask of {shard.path_prefix} does not fit document {own}: make both again"
            )
        sequences, start = [], 0
        for sequence in range(*shard.document_indices[own : own + 2]):
            stop = start + shard.sequence_lengths.item(sequence)
            if stop < start:
                raise shard.index.damaged(f"sequence {sequence} has a negative length")
            mode = None if shard.sequence_modes is None else shard.sequence_modes.item(sequence)
            trained = None if mask is None else _spans(mask[start:stop])
            sequences.append(
                StoredSequence(self._first_sequences[at] + sequence, ids[start:stop], mode, trained)
            )
            start = stop
        return sequences


def _spans(mask: np.ndarray) -> list[list[int]]:
    return np.flatnonzero(np.diff(mask != 0, prepend=False, append=False)).reshape(-1, 2).tolist()
