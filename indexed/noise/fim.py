"""Fill-in-the-middle (Bavarian et al., 2022), with the random draws of Megatron-LM and Yuan-2.0."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class FillInTheMiddle:
    """Cuts a document's text in three, and moves the middle to the end."""

    encode: Callable[[str], Sequence[int]]
    decode: Callable[[list[int]], str]
    prefix: int
    middle: int
    suffix: int
    eod: int
    rate: float
    spm_rate: float = 0.5  # How often the suffix comes before the prefix.
    # A document that has this token is cut at it, and each fragment is rearranged at `fragment_rate`.
    fragment_separator: int | None = None
    fragment_rate: float = 0.5
    exempt_start: str | None = None  # A text that starts with this is left alone.

    def __call__(self, tokens: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
        """The rearranged sample as int64. Its length changes, so the caller trims or pads it."""
        return np.array(
            _map_parts(tokens.tolist(), self.eod, lambda part: self._document(part, rng)), np.int64
        )

    def _document(self, ids: list[int], rng: np.random.RandomState) -> list[int]:
        separator = self.fragment_separator
        if separator is None or separator not in ids:
            return self._rearranged(ids, self.rate, rng)
        if rng.binomial(1, self.rate):
            return _map_parts(ids, separator, lambda part: self._rearranged(part, self.fragment_rate, rng))
        return ids

    def _rearranged(self, ids: list[int], rate: float, rng: np.random.RandomState) -> list[int]:
        if not rng.binomial(1, rate):
            return ids
        text = self.decode(ids)
        if self.exempt_start is not None and text.startswith(self.exempt_start):
            return ids
        left, right = sorted(rng.randint(len(text) + 1, size=2))
        head, gap, tail = map(self.encode, (text[:left], text[left:right], text[right:]))
        if rng.binomial(1, self.spm_rate):
            return [self.prefix, self.suffix, *tail, self.middle, *head, *gap]
        return [self.prefix, *head, self.suffix, *tail, self.middle, *gap]


def _map_parts(ids: list[int], separator: int, change: Callable[[list[int]], list[int]]) -> list[int]:
    """An empty part vanishes with its separator, except the last, which is changed like any other."""
    result, start = [], 0
    for _ in range(ids.count(separator)):
        stop = ids.index(separator, start)
        if stop > start:
            result += [*change(ids[start:stop]), separator]
        start = stop + 1
    return result + change(ids[start:])
