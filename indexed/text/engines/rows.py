"""Operations on batches of ids that are stored end to end."""

from collections.abc import Sequence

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


def fill(batch: Encoded, empty_rows: list[int], content: Encoded) -> Encoded:
    """`batch` with the rows of `content` in place of `empty_rows`, which ascend."""
    places = np.repeat(np.cumsum(batch.lengths)[empty_rows], content.lengths)
    lengths = batch.lengths.copy()
    lengths[empty_rows] = content.lengths
    return Encoded(np.insert(batch.ids, places, content.ids), lengths)


def wrap(batch: Encoded, tokenizer: Tokenizer) -> Encoded:
    """Add the ids that the tokenizer puts around every text."""
    around = tokenizer.leading_ids + tokenizer.trailing_ids
    if not around:
        return batch
    ends = np.cumsum(batch.lengths)
    places = [ends - batch.lengths] * len(tokenizer.leading_ids) + [ends] * len(tokenizer.trailing_ids)
    ids = np.insert(batch.ids, np.stack(places, axis=1).ravel(), np.tile(around, len(ends)))
    return Encoded(ids, batch.lengths + len(around))


def bare_reference(tokenizer: Tokenizer, texts: Sequence[str]) -> Encoded:
    """The reference's ids without those that it puts around every text."""
    batch = tokenizer.encode_batch(texts)
    before, after = len(tokenizer.leading_ids), len(tokenizer.trailing_ids)
    ends = np.cumsum(batch.lengths)[:, None]
    around = np.hstack([ends - batch.lengths[:, None] + np.arange(before), ends - 1 - np.arange(after)])
    return Encoded(np.delete(batch.ids, around.ravel()), batch.lengths - before - after)
