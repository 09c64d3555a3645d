"""The loops that read through a `PieceReader`'s table of shards.

The arrays may come from damaged files, so every number is checked before it is used as a subscript.
"""

import numpy as np
from numba import carray

from indexed.compiled import kernel, pointer_to

# The table has a row for each shard, and then one whose FIRST_SEQUENCE is the number of sequences.
COLUMNS = 6
FIRST_SEQUENCE, LENGTHS, POINTERS, POINTER_COUNT, TOKENS, TOKEN_COUNT = range(COLUMNS)


@kernel
def _locate(sequence: int, table: np.ndarray, buckets: np.ndarray, shift: int) -> tuple[int, int, int]:
    """The shard of a sequence that exists, its number there, and its length."""
    shard = buckets[sequence >> shift]
    while sequence >= table[shard + 1, FIRST_SEQUENCE]:
        shard += 1
    number = sequence - table[shard, FIRST_SEQUENCE]
    return shard, number, carray(pointer_to(table[shard, LENGTHS]), number + 1, np.int32)[number]


@kernel
def copy_pieces(
    batch: np.ndarray,
    filled: np.ndarray,
    pieces: np.ndarray,
    fill: int,
    token_type: np.ndarray,
    table: np.ndarray,
    buckets: np.ndarray,
    shift: int,
) -> tuple[int, bool]:
    """Append each piece to its row, then pad.

    Returns the first piece that failed, or -1, and whether the index is to blame.
    """
    starts = np.empty((len(pieces), 2), np.int64)
    # A loop of its own, so that the cache misses of many pieces overlap.
    for piece in range(len(pieces)):
        sequence, offset, length = pieces[piece, 1], pieces[piece, 2], pieces[piece, 3]
        if not 0 <= sequence < table[-1, FIRST_SEQUENCE]:
            return piece, False
        shard, number, size = _locate(sequence, table, buckets, shift)
        if offset < 0 or length < 0 or length > size - offset:
            return piece, False
        if number >= table[shard, POINTER_COUNT]:
            return piece, True
        pointer = carray(pointer_to(table[shard, POINTERS]), number + 1, np.int64)[number]
        start = pointer // token_type.itemsize
        if pointer < 0 or start > table[shard, TOKEN_COUNT] - offset - length:
            return piece, True
        starts[piece, 0], starts[piece, 1] = table[shard, TOKENS], start + offset
    for piece in range(len(pieces)):
        row, length, start = pieces[piece, 0], pieces[piece, 3], starts[piece, 1]
        if length > batch.shape[1] - filled[row]:
            return piece, False
        source = carray(pointer_to(starts[piece, 0]), start + length, token_type.dtype)[start:]
        target = batch[row, filled[row] :]
        for at in range(length):
            target[at] = source[at]
        filled[row] += length
    for row in range(len(batch)):
        for at in range(filled[row], batch.shape[1]):
            batch[row, at] = fill
    return -1, False


@kernel
def find_window_pieces(
    items: np.ndarray,
    shuffled: np.ndarray,
    starts: np.ndarray,
    order: np.ndarray,
    width: int,
    extra: int,
    table: np.ndarray,
    buckets: np.ndarray,
    shift: int,
) -> tuple[np.ndarray, int]:
    """The pieces of GPT samples, from the shuffle, sample and document indices.

    Returns rows of (place in `items`, sequence, offset, length), and the first place that failed, or -1.
    """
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
            sequence = int(order[at])
            if not 0 <= sequence < table[-1, FIRST_SEQUENCE]:
                return pieces, place
            size = _locate(sequence, table, buckets, shift)[2]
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
