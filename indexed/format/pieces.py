"""Reading many pieces of sequences at once, at the same speed from one pair or from thousands.

A kernel cannot take a list of arrays cheaply, and joining the shards' columns would cost each loader
worker 12 bytes a sequence. So the kernels get a table of the addresses at which those columns lie.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from indexed.errors import FormatError, OptionError
from indexed.format.header import ADVICE

_BUCKETS_PER_SHARD = 16


class PieceReader:
    """A shard needs `sequence_lengths`, and if `is_mapped` also `sequence_pointers` and `tokens`."""

    def __init__(self, shards: Sequence[Any], *, is_mapped: bool) -> None:
        from indexed.format import piece_kernels as kernels

        self._find, self._copy = kernels.find_window_pieces, kernels.copy_pieces
        # The table holds bare addresses, so these must live as long as it does.
        self._columns: list[np.ndarray] = []
        self._token_type = np.empty(0, shards[0].tokens.dtype) if is_mapped else None
        self._table = table = np.zeros((len(shards) + 1, kernels.COLUMNS), np.int64)
        for number, shard in enumerate(shards):
            row, count = table[number], len(shard.sequence_lengths)
            table[number + 1, kernels.FIRST_SEQUENCE] = row[kernels.FIRST_SEQUENCE] + count
            row[kernels.LENGTHS] = self._address(shard.sequence_lengths, np.int32)
            if self._token_type is not None:
                row[kernels.POINTERS] = self._address(shard.sequence_pointers, np.int64)
                row[kernels.TOKENS] = self._address(shard.tokens, self._token_type.dtype)
                row[kernels.POINTER_COUNT] = len(shard.sequence_pointers)
                row[kernels.TOKEN_COUNT] = len(shard.tokens)
        # Equal buckets of sequence numbers each name their first shard. A binary search is much slower.
        firsts = table[:, kernels.FIRST_SEQUENCE]
        self._shift = (int(firsts[-1]) // (_BUCKETS_PER_SHARD * len(shards))).bit_length()
        self._buckets = firsts.searchsorted(np.arange(0, firsts[-1], 1 << self._shift), "right") - 1

    def __reduce__(self) -> tuple:
        raise TypeError("a PieceReader holds this process's addresses, so it cannot be pickled")

    def find_windows(self, items: np.ndarray, layout: tuple) -> tuple[np.ndarray, int]:
        """`find_window_pieces`, whose arguments from `shuffled` to `extra` are the `layout`."""
        return self._find(items, *layout, self._table, self._buckets, self._shift)

    def read(
        self, data: Any, pieces: np.ndarray, rows: int, width: int, fill: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """A batch of int64 rows, and how many tokens each has before its `fill`.

        `pieces` has rows of (row of the batch, sequence, offset, length). Unmapped ones go to `data.get`.
        """
        batch, filled = np.empty((rows, width), np.int64), np.zeros(rows, np.int64)
        if self._token_type is None:
            batch[:] = fill
            for row, sequence, offset, length in pieces.tolist():
                start = filled.item(row)
                if sequence < 0 or length > width - start:
                    raise _no_such_piece(data, sequence, offset, length, width)
                batch[row, start : start + length] = data.get(sequence, offset, length)
                filled[row] = start + length
            return batch, filled
        failed, is_damage = self._copy(
            batch, filled, pieces, fill, self._token_type, self._table, self._buckets, self._shift
        )
        if failed < 0:
            return batch, filled
        if is_damage:
            raise FormatError(
                f"cannot read {data.path_prefix}: its index is damaged, "
                f"and points outside its tokens. {ADVICE}"
            )
        _, sequence, offset, length = pieces[failed].tolist()
        raise _no_such_piece(data, sequence, offset, length, width)

    def _address(self, column: np.ndarray, dtype: Any) -> int:
        self._columns.append(np.ascontiguousarray(column, dtype))
        return self._columns[-1].__array_interface__["data"][0]


def _no_such_piece(data: Any, sequence: int, offset: int, length: int, width: int) -> OptionError:
    return OptionError(
        f"{getattr(data, 'path_prefix', 'the dataset')} has no {length} tokens at offset {offset} of "
        f"sequence {sequence}, or they do not fit a row of {width}"
    )
