"""Reading samples through the three indices, wherever those came from."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from indexed.errors import FormatError
from indexed.format.dataset import TokenDataset
from indexed.format.pieces import PieceReader
from indexed.order.gpt import read_only

Indices = Sequence[int] | np.ndarray


class Batch(NamedTuple):
    tokens: np.ndarray  # int64, a row for each sample, padded with zeros.
    filled: np.ndarray  # How many tokens of each row are not padding.
    pieces: np.ndarray  # Rows of (row of `tokens`, sequence, offset, length).


class WindowReader:
    """`data` needs only `sequence_lengths` and `get`. Mapped tokens skip `get`, unless it is overridden."""

    def __init__(
        self, data: Any, indices: Mapping[str, np.ndarray], *, seq_length: int, extra_token: bool
    ) -> None:
        self._data, self._count = data, len(indices["shuffle_index"])
        self._width = seq_length + extra_token
        if indices["sample_index"].shape[1:] != (2,):
            raise FormatError(
                f"a sample index has two columns, not the shape {indices['sample_index'].shape}"
            )
        tables = [indices[f"{name}_index"] for name in ("shuffle", "sample", "document")]
        self._layout = (*map(read_only, tables), self._width, int(extra_token))
        if isinstance(data, TokenDataset):
            self._reader = PieceReader(data.shards, is_mapped=data.is_mapped)
        else:
            self._reader = PieceReader([data], is_mapped=False)

    def pieces(self, indices: Indices) -> np.ndarray:
        """`Batch.pieces`, without reading a token."""
        try:
            items = np.fromiter(map(operator.index, indices), np.int64, len(indices))
        except OverflowError:
            raise IndexError(f"there is no sample {max(indices, key=abs)} among {self._count}") from None
        pieces, failed = self._reader.find_windows(items, self._layout)
        if failed < 0:
            return pieces
        if not -self._count <= items[failed] < self._count:
            raise IndexError(f"there is no sample {items[failed]} among {self._count}")
        raise FormatError(
            f"cannot read {getattr(self._data, 'path_prefix', 'the dataset')}: "
            f"the indices of sample {items[failed]} do not fit it: delete the cached indices"
        )

    def batch(self, indices: Indices) -> Batch:
        pieces = self.pieces(indices)
        tokens, filled = self._reader.read(self._data, pieces, len(indices), self._width)
        return tuple.__new__(Batch, (tokens, filled, pieces))  # Saves a call in Python.
