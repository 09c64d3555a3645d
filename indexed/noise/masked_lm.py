"""Masked-LM corruption, draw for draw as in both generations of Megatron."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from indexed.errors import OptionError, TokenizerError
from indexed.noise.masked_lm_marks import (
    BRIDGED,
    CONTINUATION,
    PERMUTED,
    SEPARATOR,
    SPAN_REST,
    SPAN_START,
    UNTOUCHED,
)
from indexed.rng.twister import Words, borrowed

_NO_IDS = np.empty(0, np.int32)
_LONGEST_NGRAM = 1 << 16


@dataclass(frozen=True)
class Masking:
    """How spans are chosen."""

    probability: float = 0.15
    max_ngram: int = 3
    whole_words: bool = True
    longer_ngrams: bool = False
    geometric: bool = False
    permutation: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.probability, Real) or not 0 <= self.probability <= 1:
            raise OptionError(f"the masking probability must be 0 to 1, not {self.probability!r}")
        if not isinstance(self.max_ngram, Integral) or not 1 <= self.max_ngram <= _LONGEST_NGRAM:
            raise OptionError(f"max_ngram must be 1 to {_LONGEST_NGRAM:,} words, not {self.max_ngram!r}")
        if self.geometric and self.permutation:
            raise OptionError("permutation cannot be combined with geometric span lengths: turn one off")

    @cached_property
    def ngram_cdf(self) -> np.ndarray:
        # Normalised three times, since Megatron's and numpy's roundings decide the last bit.
        weights = 1 / np.arange(1, self.max_ngram + 1)
        weights = (weights / weights.sum())[:: -1 if self.longer_ngrams else 1]
        cdf = np.cumsum(weights / weights.sum())
        return cdf / cdf[-1]

    def budget(self, length: int, max_predictions: float) -> float:
        """The most tokens to mask. A fraction matters: the search goes on, drawing, though nothing fits."""
        return float(min(max_predictions, max(1, round(length * self.probability))))


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """What masking needs to know of a tokenizer."""

    kinds: np.ndarray  # For each id: WORD_START, CONTINUATION or SEPARATOR.
    replacements: np.ndarray  # The ids that a random token is picked from, in order.
    mask: int
    cls: int | None = None
    sep: int | None = None

    @classmethod
    def of(
        cls, spellings: Mapping[int, str], *, mask: int, cls_id: int | None, sep_id: int | None
    ) -> "Vocabulary":
        """From a tokenizer's `inv_vocab`, whose order decides the random tokens."""
        separators = [value for value in (cls_id, sep_id) if value is not None]
        kinds = np.zeros(max([*spellings, *separators]) + 1, np.uint8)
        kinds[[value for value, token in spellings.items() if token.startswith("##")]] = CONTINUATION
        kinds[separators] = SEPARATOR
        return cls(kinds, np.fromiter(spellings, np.int32), int(mask), cls_id, sep_id)

    def boundaries(self, tokens: np.ndarray) -> np.ndarray:
        """Whether each token starts a word or is a separator."""
        return self.kinds[tokens] != CONTINUATION


class Corrupted(NamedTuple):
    original: np.ndarray
    tokens: np.ndarray
    marks: np.ndarray

    @classmethod
    def of(cls, tokens: Any, spans: Iterable[tuple[Sequence[int], Sequence[int]]]) -> "Corrupted":
        """From corrupted tokens, and each span's positions and labels."""
        tokens = np.array(tokens, np.int64)
        original, marks = tokens.copy(), np.zeros(len(tokens), np.uint8)
        for positions, labels in spans:
            marks[positions[0] : positions[-1]] = BRIDGED
            marks[list(positions)], original[list(positions)] = SPAN_REST, labels
            marks[positions[0]] = SPAN_START
        return cls(original, tokens, marks)

    @property
    def positions(self) -> np.ndarray:
        """Where a token is to be predicted."""
        return ((self.marks != UNTOUCHED) & (self.marks != BRIDGED)).nonzero()[0]

    @property
    def span_positions(self) -> np.ndarray:
        return ((self.marks == SPAN_START) | (self.marks == SPAN_REST)).nonzero()[0]

    def spans(self) -> list[np.ndarray]:
        """Each masked span's positions, from left to right."""
        positions = self.span_positions
        return np.split(positions, np.flatnonzero(self.marks[positions] == SPAN_START))[1:]


def corrupt(
    tokens: np.ndarray,
    vocabulary: Vocabulary,
    masking: Masking,
    stream: Words,
    *,
    max_predictions: float,
    style: str = "bert",
    permutation_stream: Words | None = None,
) -> Corrupted:
    """Mask spans of `tokens`: all with the mask ("t5"), or 80% masked, 10% random and 10% kept ("bert").

    Megatron draws the lengths of permuted spans from numpy's global generator. Here they come from
    `permutation_stream`, or else from `stream`.
    """
    if style not in ("bert", "t5"):
        raise OptionError(f"the masking style is 'bert' or 't5', not {style!r}")
    search = _SpanSearch(tokens, vocabulary, masking, max_predictions)
    if masking.probability:
        search.shuffle(stream)
        search.mask(stream, vocabulary.mask, vocabulary.replacements if style == "bert" else _NO_IDS)
        search.finish(stream, permutation_stream or stream)
    return search.result


def corrupt_by_rule(
    tokens: np.ndarray,
    vocabulary: Vocabulary,
    masking: Masking,
    random_state: np.random.RandomState,
    rule: Callable[[np.random.RandomState], int | None],
    *,
    max_predictions: float,
    permutation_stream: Words | None = None,
) -> Corrupted:
    """As `corrupt`, but `rule` gives each masked token's new id, or None to keep it. It may draw."""
    search = _SpanSearch(tokens, vocabulary, masking, max_predictions)
    if masking.probability:
        random_state.shuffle(search.order)
        search.mask_by_rule(random_state, rule)
        with borrowed(random_state) as stream:
            search.finish(stream, permutation_stream or stream)
    return search.result


class _SpanSearch:
    """The words of one sample, and the passes over them that change `result`."""

    def __init__(
        self, tokens: np.ndarray, vocabulary: Vocabulary, masking: Masking, max_predictions: float
    ) -> None:
        from indexed.noise import masked_lm_kernels

        self.kernels, self.masking = masked_lm_kernels, masking
        original = np.array(tokens, np.int64)
        size = len(original)
        self.places, edges = np.empty(size, np.int64), np.empty(size + 1, np.int64)
        whole_words = bool(masking.whole_words)
        count = self.kernels.find_words(original, vocabulary.kinds, whole_words, self.places, edges)
        if count < 0:
            unknown = original[(original < 0) | (original >= len(vocabulary.kinds))][0]
            raise TokenizerError(
                f"id {unknown} is not in the vocabulary: was the data made with another tokenizer?"
            )
        self.edges, self.order = edges[: count + 1], np.arange(count)
        self.budget = masking.budget(size, max_predictions)
        self.result = Corrupted(original, original.copy(), np.zeros(size, np.uint8))

    def _chooser(
        self, order: np.ndarray, budget: float, permuting: bool, mask: int, replacements: np.ndarray
    ) -> Callable[[np.ndarray, np.ndarray], None]:
        _, tokens, marks = self.result
        lengths = (self.masking.ngram_cdf, bool(self.masking.geometric))
        words = (tokens, marks, self.places, self.edges, order)
        return partial(self.kernels.choose_spans, *words, budget, *lengths, permuting, mask, replacements)

    def shuffle(self, stream: Words) -> None:
        _draw(stream, 2 * len(self.order), partial(self.kernels.shuffle, self.order), self.order)

    def mask(self, stream: Words, mask: int, replacements: np.ndarray) -> None:
        choose = self._chooser(self.order, self.budget, False, mask, replacements)
        _draw(stream, 3 * len(self.order), choose, self.result.tokens, self.result.marks)

    def mask_by_rule(self, random_state: np.random.RandomState, rule: Callable[[Any], int | None]) -> None:
        """A word at a time, so that the rule finds the generator just past the span's length."""
        original, tokens, _ = self.result
        done = np.zeros(len(tokens), bool)
        for word in self.order.reshape(-1, 1):
            if (left := self.budget - int(np.count_nonzero(done))) <= 0:
                break
            one_float = random_state.randint(2**32, size=2, dtype=np.uint32).astype(np.uint64)
            self._chooser(word, left, False, 0, _NO_IDS)(one_float, np.zeros(1, np.int64))
            masked = self.result.span_positions
            for at in masked[~done[masked]]:
                new = rule(random_state)
                tokens[at], done[at] = original[at] if new is None else new, True

    def finish(self, stream: Words, permutation_stream: Words) -> None:
        self.shuffle(stream)
        if self.masking.permutation:
            original, tokens, marks = self.result
            choose = self._chooser(self.order, self.budget, True, 0, _NO_IDS)
            _draw(permutation_stream, 2 * len(self.order), choose, marks)
            targets = np.flatnonzero(marks == PERMUTED)
            sources = targets.copy()
            _draw(stream, 2 * len(sources), partial(self.kernels.shuffle, sources), sources)
            tokens[targets] = original[sources]


def _draw(
    stream: Words, likely: int, step: Callable[[np.ndarray, np.ndarray], None], *changed: np.ndarray
) -> None:
    """Run a kernel on about `likely` words. If it needed more, undo what it `changed` and run it again."""
    before = [array.copy() for array in changed]
    while True:
        words, used = stream.peek(likely), np.zeros(1, np.int64)
        step(words, used)
        if (needed := used.item()) <= len(words):
            return stream.skip(needed)
        likely = 2 * needed
        for array, saved in zip(changed, before, strict=True):
            array[:] = saved
