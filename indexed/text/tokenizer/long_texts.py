"""Gives the `tokenizers` library a long text in parts, since it takes about 170 bytes for each byte."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

LONG_TEXT = 1 << 20  # In characters, as are the next two.
_PART = 1 << 17
_OVERLAP = 1 << 12
_TRIES = 8

_SPACE_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_END_OF_WORD = re.compile(r"(?<=\w)\W")


def _next_place(text: str, position: int, *, may_be_far: bool) -> re.Match[str] | None:
    """A space suits most tokenizers, but some languages have few."""
    last = len(text) - _OVERLAP
    space = _SPACE_BETWEEN_WORDS.search(text, position, last if may_be_far else min(position + _PART, last))
    return space or _END_OF_WORD.search(text, position, last)


def encode_in_parts(text: str, encode: Callable[[str], Any], *, is_bpe: bool) -> Iterator[np.ndarray]:
    """The ids of `text`. `encode` gives the library's encoding of a part, with nothing put around it.

    A cut stands only if what follows it gets the same ids with and without what comes before it. When no
    place passes, the rest is one part.
    """
    start, position, tries = 0, _PART, 0
    while tries < _TRIES and (place := _next_place(text, position, may_be_far=tries >= _TRIES // 2)):
        cut = place.start()
        joined, after = encode(text[start : cut + _OVERLAP]), encode(text[cut : cut + _OVERLAP]).ids
        ids, count = joined.ids, len(joined) - len(after)
        agrees = 0 < count < len(ids) and ids[count:] == after
        # Unigram adds up scores along a whole word, so the library too must end a word here.
        if agrees and (is_bpe or joined.token_to_word(count - 1) != joined.token_to_word(count)):
            yield np.array(ids[:count], np.int64)
            start, position, tries = cut, cut + _PART, 0
        else:
            position, tries = cut + 1, tries + 1
    yield np.array(encode(text[start:]).ids, np.int64)
