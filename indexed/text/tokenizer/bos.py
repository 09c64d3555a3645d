"""Turn the beginning-of-sequence token on or off, whatever else a tokenizer adds."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from indexed.errors import TokenizerError
from indexed.text.tokenizer.base import Backend, Encoded
from indexed.text.tokenizer.reference import ROLES, Reference

_SHARED = (*ROLES, "name", "library", "recipe", "vocab_size", "sentinels", "trailing_ids", "notes")


def with_bos(tokenizer: Reference, wanted: bool) -> Reference:
    first = tokenizer.leading_ids[:1]
    if wanted == (first in ((tokenizer.bos,), (tokenizer.cls,))):
        return tokenizer
    if not wanted:
        return _Reframed(tokenizer, tokenizer.leading_ids[1:])
    if tokenizer.bos is None:
        raise TokenizerError(f"tokenizer {tokenizer.name} has no BOS token to add")
    return _Reframed(tokenizer, (tokenizer.bos, *tokenizer.leading_ids))


class _Reframed(Reference):
    """Another tokenizer, with other leading ids."""

    def __init__(self, inner: Reference, leading_ids: tuple[int, ...]) -> None:
        for attribute in (*_SHARED, "special_strings", "specials_are_plain_text", "cautions"):
            setattr(self, attribute, getattr(inner, attribute))
        self.leading_ids = leading_ids
        self._inner = inner

    def remember_arguments(self, arguments: dict[str, Any]) -> None:
        self._inner.remember_arguments(arguments)

    def for_this_machine(self) -> Reference:
        light = copy.copy(self)
        light._inner = self._inner.for_this_machine()
        return light

    def _encode(self, text: str) -> list[int]:
        return [*self.leading_ids, *self._inner.encode(text)[len(self._inner.leading_ids) :]]

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        ids, lengths = self._inner.encode_batch(texts)
        starts = np.cumsum(lengths) - lengths
        if len(self.leading_ids) < len(self._inner.leading_ids):
            return Encoded(np.delete(ids, starts), lengths - 1)
        return Encoded(np.insert(ids, starts, self.leading_ids[0]), lengths + 1)

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids)

    def _id_limit(self) -> int:
        return self._inner._id_limit()

    def _vocabulary(self) -> dict[str, int]:
        return self._inner.vocabulary()

    def backend(self) -> Backend | None:
        return self._inner.backend()

    def normalize(self, text: str) -> str:
        return self._inner.normalize(text)
