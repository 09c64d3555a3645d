"""Copying pieces of sequences into a batch."""

import numpy as np

from indexed.compiled import kernel


@kernel
def copy_pieces(
    batch: np.ndarray, filled: np.ndarray, pieces: np.ndarray, pointers: np.ndarray, tokens: np.ndarray
) -> bool:
    """Append each of `find_pieces`' pieces to its row. False if a pointer leads outside the tokens."""
    for piece in range(len(pieces)):
        row, sequence, length = pieces[piece, 0], pieces[piece, 1], pieces[piece, 3]
        if sequence >= len(pointers) or pointers[sequence] < 0:
            return False
        start, offset = pointers[sequence] // tokens.itemsize, pieces[piece, 2]
        if start > len(tokens) - offset - length:
            return False
        source, target = tokens[start + offset :], batch[row, filled[row] :]
        for at in range(length):
            target[at] = source[at]
        filled[row] += length
    return True
