"""What a worker calls to turn a batch of texts into ids."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexed.errors import IndexedError
from indexed.text.engines import rows
from indexed.text.engines.accelerators import ACCELERATORS, Accelerator
from indexed.text.engines.screen import CharacterScreen, StringFinder
from indexed.text.engines.structures import Structure
from indexed.text.tokenizer.base import Encoded, Tokenizer

ROUND_CHARACTERS = 5 << 20
LONGEST_AUDITED = 1 << 18
# Part of the cache keys: raise it whenever the allow-list, the probe or the screen changes.
REVISION = 5

AUDIT_SHARE = 0.02
AUDIT_HEAD_START_SECONDS = 0.01


class EngineMismatchError(IndexedError):
    """An accelerator and the reference gave different ids for the text at `index` of a batch."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class EncodedBatch(NamedTuple):
    ids: NDArray[np.integer]
    lengths: NDArray[np.int64]
    screened: int  # Texts that the accelerator left, whole or in part, to the reference.
    audited: int  # Texts encoded, whole or in part, by both.
    with_specials: int  # Texts that hold one of the tokenizer's special strings.


class Encoder:
    """The reference tokenizer alone."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._specials = StringFinder(tokenizer.special_strings)

    def encode(self, texts: list[str]) -> EncodedBatch:
        return EncodedBatch(*self._tokenizer.encode_batch(texts), 0, 0, len(self._specials.find(texts)))


class AcceleratedEncoder(Encoder):
    """An accelerator between a screen and an audit."""

    def __init__(
        self, tokenizer: Tokenizer, structure: Structure, library: str, disputed_strings: Iterable[str]
    ) -> None:
        super().__init__(tokenizer)
        self._library = library
        self.reference = partial(rows.bare_reference, tokenizer)
        # Load it now, or it would count as the audit's time and the word cache's memory.
        self.reference([""])
        self.accelerator = ACCELERATORS[library](structure)
        judges = self.accelerator.character_judges(self.reference)
        self.characters = CharacterScreen(judges, composes=structure.normalizer["type"] == "NFC")
        if description := self.accelerator.describe_judges():
            self.characters.learn_basic_plane([description, REVISION])
        self._strings = StringFinder(disputed_strings)
        self._audit_seconds = AUDIT_HEAD_START_SECONDS
        self._random = np.random.default_rng(0)

    def encode(self, texts: list[str]) -> EncodedBatch:
        if not texts:
            return super().encode(texts)
        pieces, owners = _cut(texts, self.accelerator)
        parts: list[Encoded] = []
        screened: set[int] = set()
        audited: set[int] = set()
        for span in _rounds(pieces):
            started = time.process_time()
            part, left_out = self._encode_round(pieces[span])
            self._audit_seconds += AUDIT_SHARE * (time.process_time() - started)
            audited.update(self._audit(pieces[span], owners[span], part, left_out))
            screened.update(owners[span][list(left_out)])
            parts.append(part)
        ids, lengths = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        del parts
        if len(pieces) > len(texts):
            lengths = np.add.reduceat(lengths, np.searchsorted(owners, np.arange(len(texts))))
        batch = rows.wrap(Encoded(ids, lengths), self._tokenizer)
        return EncodedBatch(*batch, len(screened), len(audited), len(self._specials.find(texts)))

    def screen_strings(self, strings: Iterable[str]) -> None:
        """Leave texts that hold one of `strings` to the reference."""
        self._strings = StringFinder(strings)

    def _encode_round(self, pieces: list[str]) -> tuple[Encoded, set[int]]:
        left_out = (
            self.characters.find(pieces) | self._strings.find(pieces) | self.accelerator.too_long(pieces)
        )
        if not left_out:
            return self.accelerator.encode(pieces), left_out
        fast = self.accelerator.encode(["" if row in left_out else piece for row, piece in enumerate(pieces)])
        slow = sorted(left_out)
        return rows.fill(fast, slow, self.reference([pieces[row] for row in slow])), left_out

    def _audit(self, pieces: list[str], owners: np.ndarray, part: Encoded, left_out: set[int]) -> list[int]:
        """Encode random pieces again while the audit has time in hand, and return the texts they are from."""
        audited: list[int] = []
        if self._audit_seconds <= 0:
            return audited
        ends = np.cumsum(part.lengths)
        for row in self._random.permutation(len(pieces)):
            if self._audit_seconds <= 0:
                break
            if row in left_out or len(pieces[row]) > LONGEST_AUDITED:
                continue
            started = time.process_time()
            expected = self.reference([pieces[row]]).ids
            if not np.array_equal(part.ids[ends[row] - part.lengths[row] : ends[row]], expected):
                raise EngineMismatchError(
                    f"{self._library} and the reference tokenizer give different ids for this text: "
                    "run again with `engine='reference'`",
                    int(owners[row]),
                )
            self._audit_seconds -= time.process_time() - started
            audited.append(owners[row])
        return audited


def _cut(texts: list[str], accelerator: Accelerator) -> tuple[list[str], np.ndarray]:
    """Long texts in pieces, and the text that each piece is from.

    The reference needs about 100 bytes a character, so it must not get a huge text for one rare letter.
    """
    size, find_cut = accelerator.piece_characters, accelerator.cut.search
    if max(map(len, texts)) <= size:
        return texts, np.arange(len(texts))
    pieces, owners = [], []
    for index, text in enumerate(texts):
        start = 0
        while cut := find_cut(text, start + size):
            pieces.append(text[start : cut.start()])
            owners.append(index)
            start = cut.start()
        pieces.append(text[start:])
        owners.append(index)
    return pieces, np.array(owners)


def _rounds(pieces: list[str]) -> Iterator[slice]:
    """Runs of pieces small enough that the word cache cannot grow far between two checks."""
    ends = np.cumsum(np.fromiter(map(len, pieces), np.int64, len(pieces)))
    starts = [0, *(np.flatnonzero(np.diff(ends // ROUND_CHARACTERS)) + 1)]
    return map(slice, starts, [*starts[1:], len(pieces)])
