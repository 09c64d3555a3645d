"""Megatron's rule for turning records into sequences of ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from indexed.errors import InputError
from indexed.format.dtypes import checked_cast
from indexed.text.engines import Encoder, EngineChoice, EngineMismatchError
from indexed.text.inputs.records import BadRecord, Problem, Records, Text
from indexed.text.tokenizer import Tokenizer

# A unit should take well under a second: that is the work which a kill can lose.
FAST_UNIT_BYTES = 1 << 21
SLOW_UNIT_BYTES = 1 << 18
# From here on, copying documents one by one beats numpy's insert.
_LONG_DOCUMENT_TOKENS = 200


class Splitter(Protocol):
    def settings(self) -> dict[str, Any]: ...

    def split(self, text: str) -> list[str]: ...


class Piece(NamedTuple):
    """A unit's share of one dataset."""

    ids: np.ndarray
    lengths: np.ndarray
    sequences_per_document: np.ndarray
    texts_with_special_tokens: int = 0


class WrongIds(Exception):
    """The engine and the reference disagree on a record. Skipping it is no remedy."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


Encode = Callable[[Records], tuple[Records, list[Piece]]]


def _inserted(ids: np.ndarray, ends: np.ndarray, eod: np.ndarray) -> np.ndarray:
    """`ids` with `eod` at each of `ends`, the last of which is the end of `ids`."""
    if len(ids) <= _LONG_DOCUMENT_TOKENS * len(ends):
        return np.insert(ids, ends, eod)
    view, stops = ids.data, ends.tolist()
    documents = map(view.__getitem__, map(slice, [0, *stops], [*stops, len(ids)]))
    return np.frombuffer(eod.tobytes().join(documents), ids.dtype)


class Recipe(ABC):
    tokenizer: Tokenizer
    engine: EngineChoice

    @abstractmethod
    def dtypes(self, keys: Sequence[str]) -> list[np.dtype]:
        """The type of each dataset that comes from these keys."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Every setting that affects the bytes, as JSON."""

    @abstractmethod
    def start(self) -> Encode:
        """In a worker: a function that gives the records which it could use, and their pieces."""

    def unit_bytes(self) -> int:
        return SLOW_UNIT_BYTES if self.engine.name == "reference" else FAST_UNIT_BYTES


@dataclass(frozen=True, kw_only=True)
class TextRecipe(Recipe):
    tokenizer: Tokenizer
    engine: EngineChoice
    dtype: np.dtype
    append_eod: bool
    splitter: Splitter | None = None

    def dtypes(self, keys: Sequence[str]) -> list[np.dtype]:
        return [self.dtype] * len(keys)

    def options(self) -> dict[str, Any]:
        return {
            "dtype": self.dtype.name,
            "append_eod": self.append_eod,
            "split_sentences": self.splitter and self.splitter.settings(),
        }

    def unit_bytes(self) -> int:
        return SLOW_UNIT_BYTES if self.splitter else super().unit_bytes()

    def start(self) -> Encode:
        encoder = self.engine.start()

        def pieces(records: Records) -> tuple[Records, list[Piece]]:
            return records, [self._piece(encoder, column, records.lines) for column in records.columns]

        def encode(records: Records) -> tuple[Records, list[Piece]]:
            try:
                return pieces(records)
            except InputError:
                return pieces(records.refined(self._if_encodable))

        return encode

    def _if_encodable(self, values: Sequence[Text]) -> Sequence[Text]:
        try:
            self.tokenizer.encode_batch(self._texts(list(values))[0])
        except InputError as error:
            raise BadRecord(str(error)) from None
        return values

    def _texts(self, column: list[Any]) -> tuple[list[str], np.ndarray]:
        """The texts to encode one by one, and how many each document has."""
        if self.splitter is None and list not in set(map(type, column)):
            return column, np.ones(len(column), np.int64)
        documents = [value if isinstance(value, list) else [value] for value in column]
        if self.splitter:
            documents = [list(chain.from_iterable(map(self.splitter.split, texts))) for texts in documents]
        return list(chain.from_iterable(documents)), np.fromiter(
            map(len, documents), np.int64, len(documents)
        )

    def _piece(self, encoder: Encoder, column: list[Text], lines: Sequence[int]) -> Piece:
        texts, texts_per_document = self._texts(column)
        owners = np.repeat(np.arange(len(column)), texts_per_document)
        try:
            batch = encoder.encode(texts)
        except EngineMismatchError as error:
            raise WrongIds(Problem(lines[owners[error.index]], str(error))) from None
        # A text without ids is no sequence, and a document without sequences gets no EOD.
        has_ids = batch.lengths > 0
        lengths = batch.lengths[has_ids]
        counts = np.bincount(owners[has_ids], minlength=len(column))
        ids = checked_cast(batch.ids, self.dtype)
        if self.append_eod:
            last_sequences = np.cumsum(counts)[counts > 0] - 1
            eod = checked_cast(np.array(self.tokenizer.eod), self.dtype)
            ids = _inserted(ids, np.cumsum(lengths)[last_sequences], eod)
            lengths[last_sequences] += 1
        return Piece(ids, lengths, counts, batch.with_specials)
