"""The loops that cut documents into runs of sentences, and shuffle those."""

import numpy as np

from indexed.compiled import kernel


@kernel
def cut(
    rows: np.ndarray,
    firsts: np.ndarray,
    lasts: np.ndarray,
    lengths: np.ndarray,
    reserved: np.ndarray,
    words: np.ndarray,
    visited: int,
    made: int,
    max_visits: int,
    max_rows: int,
    max_length: int,
    short_one_in: int,
    min_sentences: int,
    min_left: int,
) -> tuple[int, int, int]:
    """Visit documents, round and round, for as long as `words` is sure to last.

    Returns the documents visited and rows made in all, and the words used now. A row uses a word.
    """
    used = 0
    document = visited % len(firsts)
    while visited < max_visits and (document > 0 or made < max_rows):
        at, last = firsts[document], lasts[document]
        if used + last - at >= len(words):
            break
        while at < last:
            target = max_length - reserved[document] if len(reserved) else max_length
            if short_one_in and words[used] % np.uint64(short_one_in) == 0:
                target = 2 + np.int64(words[used]) % (max_length - 1)
            used += 1
            first, tokens = at, 0
            while at < last and (tokens < target or at - first < min_sentences):
                tokens += lengths[np.uint64(at)]
                at += 1
            if last - at < min_left:
                at = last
            rows[made, 0], rows[made, 1], rows[made, 2] = first, at, target
            made += 1
        used += 1  # Megatron draws a target for the sample after a document's last.
        visited += 1
        document = document + 1 if document + 1 < len(firsts) else 0
    return visited, made, used


@kernel
def swap_down(rows: np.ndarray, top: int, words: np.ndarray) -> None:
    """Steps of a Fisher-Yates shuffle, from row `top`. Overwrites `words`."""
    # With the divisions out of the way, the swaps' cache misses overlap.
    for step in range(len(words)):
        words[step] %= np.uint64(top - step + 1)
    for step in range(len(words)):
        here, there = np.uint64(top - step), words[step]
        for column in range(rows.shape[1]):
            rows[here, column], rows[there, column] = rows[there, column], rows[here, column]
