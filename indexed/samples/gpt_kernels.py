"""Copying pieces of sequences into a batch, and deriving what every item has."""

import numpy as np

from indexed.compiled import kernel


@kernel
def copy_pieces(
    batch: np.ndarray, filled: np.ndarray, pieces: np.ndarray, pointers: np.ndarray, tokens: np.ndarray
) -> bool:
    """Append each of `find_pieces`' pieces to its row, then pad. False if a pointer leads astray."""
    for row in range(len(batch)):
        filled[row] = 0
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
    for row in range(len(batch)):
        for at in range(filled[row], batch.shape[1]):
            batch[row, at] = 0
    return True


@kernel
def fill_columns(
    batch: np.ndarray, filled: np.ndarray, labels: np.ndarray, loss_masks: np.ndarray, positions: np.ndarray
) -> None:
    """Shift the tokens into labels, count the positions, and put no loss on padding."""
    size = labels.shape[1]
    for row in range(len(batch)):
        following, label, loss_mask, position = batch[row, 1:], labels[row], loss_masks[row], positions[row]
        label[size - 1] = 0
        for at in range(len(following)):
            label[at] = following[at]
        real_labels = filled[row] - 1
        for at in range(size):
            loss_mask[at] = 1 if at < real_labels else 0
        for at in range(size):
            position[at] = at


@kernel
def mask_by_value(batch: np.ndarray, filled: np.ndarray, pad: int, loss_masks: np.ndarray) -> None:
    """Megatron's rule: no loss where the label is padding or equals `pad`, and every `pad` becomes 0."""
    for row in range(len(batch)):
        window, loss_mask = batch[row], loss_masks[row]
        found = 0
        for at in range(len(window)):
            found += window[at] == pad
        for at in range(len(loss_mask)):
            loss_mask[at] = 1
        for at in range(filled[row] - 1 if filled[row] else 0, len(loss_mask)):
            loss_mask[at] = 0
        for at in range(len(window) if found else 0):
            if window[at] == pad:
                window[at] = 0
                if at:
                    loss_mask[at - 1] = 0
