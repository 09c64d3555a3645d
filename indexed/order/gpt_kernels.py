"""Cutting the stream of documents into samples.

The arrays may come from damaged files, so every number is checked before it is used as a subscript.
"""

import numpy as np

from indexed.compiled import kernel

_BLOCK = 2048


@kernel
def mark_samples(
    index: np.ndarray, lengths: np.ndarray, order: np.ndarray, seq_length: int, extra: int
) -> bool:
    """Fill the sample index from its second row. False if the documents do not suffice or do not exist."""
    sizes = np.empty(_BLOCK, np.int64)
    row, offset, size = 1, seq_length, 0  # The next sample starts `offset` tokens into this document.
    for first in range(0, len(order), _BLOCK):
        count = _BLOCK if first + _BLOCK < len(order) else len(order) - first
        # A loop of its own, so that mispredicted branches below do not hold up the cache misses.
        for step in range(count):
            sequence = np.uint64(order[np.uint64(first + step)])
            if sequence >= np.uint64(len(lengths)):
                return False
            sizes[step] = lengths[sequence]
        for step in range(count):
            size = sizes[step]
            if row < len(index):
                # Whether a sample starts here is unpredictable, so mark one now and keep it only if so.
                index[np.uint64(row), 0], index[np.uint64(row), 1] = first + step, offset
                kept = 1 if offset + extra <= size else 0
                row, offset = row + kept, offset + (-kept & seq_length)
            while offset + extra <= size:
                if row == len(index):
                    return True
                index[row, 0], index[row, 1] = first + step, offset
                row += 1
                offset += seq_length
            offset -= size
    if row == len(index) - 1 and len(order) > 0:  # A partial sample takes what is left.
        index[row, 0], index[row, 1] = len(order) - 1, size - extra if size > 0 else 0
        row += 1
    return row == len(index)
