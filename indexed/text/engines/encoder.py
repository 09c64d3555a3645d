"""What a worker calls to turn a batch of texts into ids."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexed.errors import IndexedError
from indexed.text.tokenizer.base import Tokenizer


class EngineMismatchError(IndexedError):
    """An accelerator and the reference gave different ids for the text at `index` of a batch."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class EncodedBatch(NamedTuple):
    ids: NDArray[np.integer]
    lengths: NDArray[np.int64]
    screened: int
    audited: int
    with_specials: int


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: list[str]) -> EncodedBatch:
        specials = self._tokenizer.special_strings
        with_specials = sum(any(special in text for special in specials) for text in texts)
        return EncodedBatch(*self._tokenizer.encode_batch(texts), 0, 0, with_specials)
