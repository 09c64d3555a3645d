"""Windows over a flat token file."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from indexed.errors import OptionError
from indexed.format.flat import FlatFile
from indexed.samples.base import whole_number
from indexed.storage.atomic import StrPath


class FlatDataset:
    """A flat .bin or an .npy as int64 windows of `seq_length` ids, one every `stride`, for a DataLoader.

    By default the windows adjoin, and an array's are its rows. `dtype` is for bare ids without a manifest.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        seq_length: int | None = None,
        stride: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._file = FlatFile(path, dtype=dtype)
        length = self._file.row_length if seq_length is None else seq_length
        if length is None:
            raise OptionError(f"{self._file.path} has no rows: give seq_length")
        self.seq_length = whole_number("seq_length", length, at_least=1)
        self.stride = self.seq_length if stride is None else whole_number("stride", stride, at_least=1)
        self._starts = range(0, self._file.token_count - self.seq_length + 1, self.stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._file.read(self._starts[operator.index(index)], self.seq_length).astype(np.int64)
