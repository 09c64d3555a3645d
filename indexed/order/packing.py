"""Packs whole documents into windows of a fixed size."""

from typing import NamedTuple

import numpy as np

from indexed.errors import FormatError, OptionError
from indexed.order.memory import check_index_fits
from indexed.rng.legacy import shuffle

LONG_DOCUMENTS = ("split", "truncate", "drop")


class PackingCounts(NamedTuple):
    """Of one epoch."""

    windows: int
    documents: int  # Those that have tokens, packed or not.
    long_documents: int
    tokens: int  # Those that were packed.
    lost_tokens: int
    padding: int


class Packing(NamedTuple):
    """Window `w` holds the pieces from `starts[w]` up to `starts[w + 1]`."""

    documents: np.ndarray
    offsets: np.ndarray
    starts: np.ndarray
    counts: PackingCounts


def pack(lengths: np.ndarray, size: int, long_documents: str, rng: np.random.RandomState) -> Packing:
    """Longest first, each into the window that it leaves the least room in. `rng` breaks ties of length."""
    from indexed.order.packing_kernels import best_fit

    if long_documents not in LONG_DOCUMENTS:
        raise OptionError(
            f"long_documents must be one of {', '.join(LONG_DOCUMENTS)}, not {long_documents!r}"
        )
    if lengths.min(initial=0) < 0:
        raise FormatError("the index is damaged: a document's length is negative")
    is_long = lengths > size
    firsts = np.flatnonzero((lengths > 0) & ~is_long if long_documents == "drop" else lengths)
    long = np.flatnonzero(is_long)
    extra = (lengths[long] - 1) // size * (long_documents == "split")
    # One number names a piece, so that a single shuffle and a single gather move both of its parts.
    step = len(lengths)
    numbers = np.arange(extra.sum()) - np.repeat(extra.cumsum() - extra, extra) + 1
    pieces = np.concatenate([firsts, np.repeat(long, extra) + numbers * step])
    shuffle(pieces, rng)
    numbers, documents = np.divmod(pieces, max(step, 1))
    sizes = np.minimum(lengths[documents] - numbers * size, size).astype(np.int64, copy=False)
    order, starts = best_fit(sizes, size)
    numbers, documents = np.divmod(pieces[order], max(step, 1))
    windows, packed = len(starts) - 1, int(sizes.sum())
    counts = PackingCounts(
        windows,
        int(np.count_nonzero(lengths)),
        len(long),
        packed,
        int(lengths.sum()) - packed,
        windows * size - packed,
    )
    return Packing(documents, numbers * size, starts, counts)


def window_order(windows: int, num_samples: int | None, rng: np.random.RandomState) -> np.ndarray:
    """Whole epochs, each in its own order, so that a longer run starts as a shorter one does."""
    epochs = max(1, -(-(num_samples or 0) // max(windows, 1)))
    check_index_fits(epochs * windows, 8 * epochs * windows)
    order = np.tile(np.arange(windows), (epochs, 1))
    for epoch in order:
        shuffle(epoch, rng)
    return order.ravel()
