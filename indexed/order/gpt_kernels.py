"""Cutting the stream of documents into samples, and finding a sample's pieces again.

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


@kernel
def find_pieces(
    items: np.ndarray,
    shuffled: np.ndarray,
    starts: np.ndarray,
    order: np.ndarray,
    lengths: np.ndarray,
    width: int,
    extra: int,
) -> tuple[np.ndarray, int]:
    """Rows of (place in `items`, sequence, offset, length), and the first place that failed, or -1."""
    total, failed = 0, -1
    for place in range(len(items)):
        if not -len(shuffled) <= items[place] < len(shuffled):
            failed = place
            break
        sample = np.int64(shuffled[items[place]])
        if not (
            0 <= sample < len(starts) - 1 and 0 <= starts[sample, 0] <= starts[sample + 1, 0] < len(order)
        ):
            failed = place
            break
        total += starts[sample + 1, 0] - starts[sample, 0] + 1
    pieces = np.empty((total, 4), np.int64)
    if failed >= 0:
        return pieces, failed
    row = 0
    for place in range(len(items)):
        sample = np.int64(shuffled[items[place]])
        offset, last, tokens = starts[sample, 1], starts[sample + 1, 0], 0
        stop = size = 0
        for at in range(starts[sample, 0], last + 1):
            sequence = order[at]
            if not 0 <= sequence < len(lengths):
                return pieces, place
            size = lengths[sequence]
            stop = starts[sample + 1, 1] + extra if at == last and size > 0 else size
            if not 0 <= offset <= stop <= size:
                return pieces, place
            pieces[row, 0], pieces[row, 1] = place, sequence
            pieces[row, 2], pieces[row, 3] = offset, stop - offset
            tokens += stop - offset
            row, offset = row + 1, 0
        may_be_short = sample == len(starts) - 2 and last == len(order) - 1 and stop == size
        if tokens > width or (tokens < width and not may_be_short):
            return pieces, place
    return pieces, -1
