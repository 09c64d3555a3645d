"""Operations on batches of ids that are stored end to end."""

import numpy as np

from indexed.text.tokenizer.base import Encoded, Tokenizer


def split(batch: Encoded) -> list[np.ndarray]:
    return np.split(batch.ids, np.cumsum(batch.lengths))[:-1]


def differing(ours: Encoded, theirs: Encoded) -> list[int]:
    """The rows in which two batches differ."""
    if np.array_equal(ours.lengths, theirs.lengths) and np.array_equal(ours.ids, theirs.ids):
        return []
    pairs = zip(split(ours), split(theirs), strict=True)
    return [row for row, pair in enumerate(pairs) if not np.array_equal(*pair)]


def replaced(batch: Encoded, rows: np.ndarray, content: Encoded) -> Encoded:
    """`batch` with the rows of `content` in place of `rows`, which ascend."""
    ends = np.cumsum(batch.lengths)
    kept = np.split(batch.ids, np.stack([ends[rows] - batch.lengths[rows], ends[rows]], axis=1).ravel())
    kept[1::2] = [ids.astype(batch.ids.dtype) for ids in split(content)]
    lengths = batch.lengths.copy()
    lengths[rows] = content.lengths
    return Encoded(np.concatenate(kept), lengths)


def wrap(batch: Encoded, tokenizer: Tokenizer) -> Encoded:
    """Add the ids that the tokenizer puts around every text."""
    around = tokenizer.leading_ids + tokenizer.trailing_ids
    if not around:
        return batch
    ends = np.cumsum(batch.lengths)
    places = [ends - batch.lengths] * len(tokenizer.leading_ids) + [ends] * len(tokenizer.trailing_ids)
    ids = np.insert(batch.ids, np.stack(places, axis=1).ravel(), np.tile(around, len(ends)))
    return Encoded(ids, batch.lengths + len(around))
