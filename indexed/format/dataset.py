"""What the rest of the package may ask of a dataset, be it one pair of files or a folder of shards."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from indexed.format.index import Index
from indexed.format.pieces import PieceReader

if TYPE_CHECKING:
    from indexed.format.reader import MMapIndexedDataset


class TokenDataset(ABC):
    """Sequences of tokens, grouped into documents. Both are numbered as if all shards were merged.

    It pickles without its content, and refuses to unpickle where the files hold other data.
    """

    path_prefix: str  # That of the first shard.
    dtype: np.dtype
    mmap: bool
    token_count: int

    @property
    @abstractmethod
    def shards(self) -> Sequence["MMapIndexedDataset"]:
        """The pairs of files, in order. A single pair is its own only shard."""

    @property
    @abstractmethod
    def indexes(self) -> list[Index]:
        """Each shard's index, as manifests and masks are checked against it."""

    @property
    @abstractmethod
    def is_mapped(self) -> bool:
        """Whether kernels may copy the tokens from mapped files, which they do without the GIL."""

    @property
    @abstractmethod
    def document_count(self) -> int: ...

    @property
    @abstractmethod
    def sequence_lengths(self) -> np.ndarray:
        """For building an order. A folder joins its shards' columns, so reading an item must not use it."""

    @property
    @abstractmethod
    def document_indices(self) -> np.ndarray:
        """0, then the number of sequences up to each document's end. Also only for building an order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, idx: int | np.integer) -> Any: ...

    @abstractmethod
    def get(self, idx: int | np.integer, offset: int = 0, length: int | None = None) -> Any:
        """`length` tokens of a sequence, from `offset`; by default all that are left."""

    @abstractmethod
    def document(self, number: int) -> np.ndarray:
        """All tokens of a document's sequences, as one array."""

    @abstractmethod
    def locate_document(self, number: int) -> tuple[int, int]:
        """The number of the shard that holds a document, and the document's number there."""

    def read_sequences(self, start: int, stop: int) -> list[np.ndarray]:
        return [self[number] for number in range(start, stop)]

    def read_pieces(
        self, sequences: ArrayLike, offsets: ArrayLike, lengths: ArrayLike, *, width: int, fill: int = 0
    ) -> np.ndarray:
        """An int64 row of `width` for each piece of a sequence: its tokens, then `fill`."""
        rows = np.arange(np.size(sequences))
        pieces = np.column_stack(
            [np.asarray(column, np.int64) for column in (rows, sequences, offsets, lengths)]
        )
        return self._piece_reader.read(self, pieces, len(rows), width, fill)[0]

    @cached_property
    def _piece_reader(self) -> PieceReader:
        return PieceReader(self.shards, is_mapped=self.is_mapped)
