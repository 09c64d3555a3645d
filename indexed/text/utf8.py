"""Texts as UTF-8 in one buffer, which is how an engine reads them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from indexed.text.kernels import PADDING


class Utf8Texts(Sequence[str]):
    """Text `i` is `data[offsets[i]:offsets[i + 1]]`. It becomes a `str` only if it is asked for.

    `data` must be valid UTF-8, with `PADDING` bytes of any value after the last text.
    """

    def __init__(self, data: np.ndarray, offsets: np.ndarray) -> None:
        self.data, self.offsets = data, offsets

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Utf8Texts":
        """Raises UnicodeEncodeError for half of a surrogate pair."""
        if isinstance(texts, Utf8Texts):
            return texts
        encoded = list(map(str.encode, texts))
        offsets = np.zeros(len(encoded) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)), out=offsets[1:])
        encoded.append(bytes(PADDING))
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index]
        return str(self.data.data[self.offsets[at] : self.offsets[at + 1]], "utf-8")

    def __iter__(self) -> Iterator[str]:
        view = self.data.data
        return (str(view[start:stop], "utf-8") for start, stop in pairwise(self.offsets.tolist()))
