"""What a worker calls to turn a batch of texts into ids."""

import random
import re
import time
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexed.errors import IndexedError
from indexed.text.engines import rows
from indexed.text.engines.models import WordCache
from indexed.text.engines.program import Program
from indexed.text.engines.stages import Buffers
from indexed.text.tokenizer.base import Encoded, Tokenizer
from indexed.text.utf8 import Utf8Texts

AUDIT_SHARE = 0.02
AUDIT_HEAD_START_SECONDS = 0.01
# The reference needs about 100 bytes a character, so only the start of a longer text is audited.
LONGEST_AUDITED = 1 << 16


class EngineMismatchError(IndexedError):
    """The kernels and the reference gave different ids for the text at `index` of a batch."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class EncodedBatch(NamedTuple):
    ids: NDArray[np.integer]
    lengths: NDArray[np.int64]
    left_to_reference: int  # Texts whose ids did not come from the kernels.
    audited: int  # Texts encoded, whole or in part, by both.
    with_specials: int  # Texts that hold one of the tokenizer's special strings.


class Encoder:
    """The reference tokenizer alone."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: Sequence[str], dtype: np.dtype | None = None) -> EncodedBatch:
        """The ids may have any integer type. `dtype` is the one that would spare the caller a copy."""
        texts = list(texts)
        return EncodedBatch(*self._tokenizer.encode_batch(texts), len(texts), 0, self.count_specials(texts))

    def count_specials(self, texts: Sequence[str]) -> int:
        """How many of the texts hold one of the tokenizer's special strings."""
        return sum(self._specials.search(text) is not None for text in texts)

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, filter(None, self._tokenizer.special_strings))) or "(?!)")


class KernelEncoder(Encoder):
    """The kernels, with an audit by the reference that takes `AUDIT_SHARE` of their time.

    The audit first saves up `load_seconds`, for loading the reference.
    """

    def __init__(self, tokenizer: Tokenizer, program: Program, *, load_seconds: float = 0.0) -> None:
        super().__init__(tokenizer)
        self._program, self._buffers, self._cache = program, Buffers(), WordCache()
        self._audit_seconds = AUDIT_HEAD_START_SECONDS - load_seconds
        self._random = random.Random(0)

    def encode(self, texts: Sequence[str], dtype: np.dtype | None = None) -> EncodedBatch:
        try:
            encoded = Utf8Texts.of(texts)
        except UnicodeEncodeError:  # The reference decides what becomes of half a surrogate pair.
            return Encoder(self._tokenizer).encode(texts)
        started = time.process_time()
        with_specials = self._program.count_specials(encoded, self._buffers)
        batch, doubtful = self._run(encoded, dtype)
        self._audit_seconds += AUDIT_SHARE * (time.process_time() - started)
        audited = self._audit(texts, batch, set(doubtful))
        return EncodedBatch(*batch, len(doubtful), audited, with_specials)

    def count_specials(self, texts: Sequence[str]) -> int:
        try:
            return self._program.count_specials(Utf8Texts.of(texts), self._buffers)
        except UnicodeEncodeError:
            return super().count_specials(texts)

    def _run(self, texts: Utf8Texts, dtype: np.dtype | None = None) -> tuple[Encoded, list[int]]:
        own, doubtful = self._program.encode(texts, self._buffers, self._cache, self._tokenizer.normalize)
        batch = rows.wrap(own, self._tokenizer)
        if len(doubtful):
            batch = rows.replaced(
                batch, doubtful, self._tokenizer.encode_batch([texts[row] for row in doubtful])
            )
        elif batch is own:
            # The kernels use their buffer again, so the ids are copied in any case.
            is_narrowed = dtype == np.uint16 and own.ids.max(initial=0) < 1 << 16
            batch = Encoded(own.ids.astype(np.uint16 if is_narrowed else np.int32), own.lengths)
        return batch, doubtful.tolist()

    def _audit(self, texts: Sequence[str], batch: Encoded, exempt: set[int]) -> int:
        """Encode random texts again while the audit has time in hand, and return how many."""
        if self._audit_seconds <= 0 or not len(texts):
            return 0
        self._tokenizer.encode("")  # Loading is paid for already.
        ends, audited = np.cumsum(batch.lengths), 0
        for row in self._random.sample(range(len(texts)), min(len(texts), 256)):
            if self._audit_seconds <= 0:
                break
            if row in exempt:
                continue
            started, text = time.process_time(), texts[row]
            found = batch.ids[ends[row] - batch.lengths[row] : ends[row]]
            if len(text) > LONGEST_AUDITED:
                text = text[:LONGEST_AUDITED]
                found = self._run(Utf8Texts.of([text]))[0].ids
            if not np.array_equal(found, self._tokenizer.encode_batch([text]).ids):
                raise EngineMismatchError(
                    "the fast engine and the reference tokenizer give different ids for this text: "
                    "run again with `engine='reference'`",
                    row,
                )
            self._audit_seconds -= time.process_time() - started
            audited += 1
        return audited
