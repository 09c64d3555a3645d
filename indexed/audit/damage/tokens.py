"""Looking at single tokens of a .bin, in flat memory."""

from collections.abc import Iterator

import numpy as np

from indexed.audit.damage.remains import spans
from indexed.storage.source import ByteSource

WINDOW_TOKENS = 1 << 19


class Tokens:
    """The whole tokens in a .bin. `id_shift` is what its dialect adds to each id."""

    def __init__(self, source: ByteSource, dtype: np.dtype, id_shift: int = 0) -> None:
        self.source, self.dtype, self.id_shift = source, dtype, id_shift
        self.count = source.size // dtype.itemsize

    def stored(self, start: int, stop: int) -> np.ndarray:
        width = self.dtype.itemsize
        return self.source.read(start * width, (stop - start) * width).view(self.dtype)

    def windows(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        return ((at, self.stored(at, end)) for at, end in spans(start, stop, WINDOW_TOKENS))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The ids at rising positions, which must be in the file."""
        ids, done = np.empty(positions.size, np.int64), 0
        while done < positions.size:
            first = int(positions[done])
            stop = int(np.searchsorted(positions, first + WINDOW_TOKENS))
            ids[done:stop] = self.stored(first, int(positions[stop - 1]) + 1)[positions[done:stop] - first]
            done = stop
        return ids - self.id_shift

    def item(self, position: int) -> int:
        return int(self.at(np.array([position]))[0])

    def ends_after(self, eod: int) -> Iterator[np.ndarray]:
        """The position after each `eod`."""
        for start, window in self.windows(0, self.count):
            if (found := np.flatnonzero(window == eod + self.id_shift)).size:
                yield start + found + 1
