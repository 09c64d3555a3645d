"""What every reference tokenizer offers. The reference defines the ids; engines only speed it up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from indexed.tokenizer_identity import TokenizerIdentity


class Encoded(NamedTuple):
    """A batch of texts as ids, end to end, and the number of ids in each text."""

    ids: NDArray[np.integer]
    lengths: NDArray[np.int64]

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Encoded":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.int64, int(lengths.sum())), lengths)


class Backend:
    """What an engine needs to know of a tokenizer. Pickles of release 0.1.0 name this class."""


@dataclass(frozen=True)
class JsonBackend(Backend):
    """A tokenizer of the `tokenizers` library, with `Tokenizer.normalize` before it if that is given."""

    built: Callable[[], Any]  # Gives the library's object.
    specials_are_plain_text: bool
    normalize: Callable[[str], str] | None = None
    reference_only: tuple[str, ...] = ()  # Texts that hold one of these are left to the reference.


@dataclass(frozen=True)
class PiecesBackend(Backend):
    """A SentencePiece model. Texts are cut at `specials` first, and the one listed first wins."""

    model: bytes
    specials: Mapping[str, int]
    trims_between_specials: bool


@dataclass(frozen=True)
class RanksBackend(Backend):
    """A tiktoken encoding, with `Tokenizer.normalize` before it if that is given."""

    ranks: Mapping[bytes, int]
    pattern: str
    specials: Mapping[str, int]  # Those that become one id inside a text.
    normalize: Callable[[str], str] | None = None
    reference_only: tuple[str, ...] = ()


class Tokenizer(ABC):
    """Text to ids and back. Instances pickle, and are cheap to rebuild in a worker process."""

    name: str
    vocab_size: int  # As Megatron counts it, which decides the dtype.
    eod: int | None = None
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    cls: int | None = None
    sep: int | None = None
    mask: int | None = None
    sentinels: tuple[int, ...] = ()  # <extra_id_0> first.
    leading_ids: tuple[int, ...] = ()  # What `encode` puts before every text, such as a BOS.
    trailing_ids: tuple[int, ...] = ()
    special_strings: tuple[str, ...] = ()  # Strings that some Megatron version turns into one id.
    specials_are_plain_text: bool = False
    requested_revision: str | None = None
    revision: str | None = None  # The hub commit that the files came from.
    notes: tuple[str, ...] = ()  # What the user should be told once about this tokenizer.

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids that Megatron's tool writes for `text`, without the EOD."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens visible."""

    @abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """Every token's spelling and id."""

    def describe(self) -> TokenizerIdentity:
        """What a manifest records of this tokenizer, and what it is compared by.

        A subclass gives either this or `identity`, as those written for release 0.1.0 do.
        """
        return msgspec.convert(self.identity(), TokenizerIdentity)

    def identity(self) -> dict[str, Any]:
        """`describe()` as JSON."""
        return self.describe().as_json()

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        return Encoded.from_lists([self.encode(text) for text in texts])

    def backend(self) -> Backend | None:
        """What an engine needs to know to stand in for it. None if no engine can."""
        return None

    def normalize(self, text: str) -> str:
        """What this class does to a text, in Python, before its library sees it."""
        return text
