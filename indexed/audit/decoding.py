"""Ids as text in which nothing goes missing. Escaping it for a terminal or a page is the caller's job."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from indexed.text.tokenizer.base import Tokenizer


@lru_cache(maxsize=8)
def _known_ids(tokenizer: Tokenizer) -> frozenset[int]:
    # A range would not do: vocabularies have gaps, and their libraries drop those ids silently.
    return frozenset(tokenizer.vocabulary().values())


def visible_text(tokenizer: Tokenizer, ids: Sequence[int] | np.ndarray) -> str:
    """The text of `ids`, with special tokens spelled out and `<id N>` for an id that the tokenizer lacks."""
    runs = groupby(np.asarray(ids).tolist(), _known_ids(tokenizer).__contains__)
    return "".join(
        tokenizer.decode(run) if known else "".join(f"<id {value}>" for value in run) for known, run in runs
    )


def character_offsets(
    tokenizer: Tokenizer, ids: Sequence[int] | np.ndarray, cuts: Iterable[int]
) -> list[int]:
    """Where each of these token positions falls in `visible_text(tokenizer, ids)`.

    Decoding the parts one by one would lose spaces between them, and break a character that spans a cut.
    """
    text = visible_text(tokenizer, ids)
    heads = (visible_text(tokenizer, ids[:cut]) for cut in cuts)
    return [_shared_length(head, text) for head in heads]


def _shared_length(head: str, text: str) -> int:
    while not text.startswith(head):
        head = head[:-1]
    return len(head)
