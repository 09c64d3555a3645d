"""The raw words of C++'s `mt19937` and `mt19937_64`, in blocks that a kernel can consume.

`mt19937(seed)` is also the stream of `numpy.random.RandomState(seed)`, and much faster to start.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from indexed.errors import OptionError

# The word mask, then the C++ standard's f, w - 2, m, a, u, d, s, b, t, c and l.
_CONSTANTS_32 = np.array(
    [2**32 - 1, 1812433253, 30, 397, 0x9908B0DF, 11, 0xFFFFFFFF, 7, 0x9D2C5680, 15, 0xEFC60000, 18], np.uint64
)
_CONSTANTS_64 = np.array(
    [
        *(2**64 - 1, 6364136223846793005, 62, 156, 0xB5026F5AA96619E9, 29, 0x5555555555555555),
        *(17, 0x71D67FFFEDA60000, 37, 0xFFF7EEE000000000, 43),
    ],
    np.uint64,
)
_NO_WORDS = np.empty(0, np.uint64)


class Words:
    """A stream of random words, as uint64. `more(n)` gives the next `n` or more."""

    def __init__(self, more: Callable[[int], np.ndarray]) -> None:
        self._more = more
        self._ahead = _NO_WORDS
        self.used = 0

    def peek(self, count: int) -> np.ndarray:
        """At least `count` words. They stay in the stream until they are skipped."""
        if (held := len(self._ahead)) < count:
            fresh = self._more(count - held)
            self._ahead = np.concatenate((self._ahead, fresh)) if held else fresh
        return self._ahead

    def skip(self, count: int) -> None:
        self._ahead = self.peek(count)[count:]
        self.used += count

    def take(self, count: int) -> np.ndarray:
        words = self.peek(count)[:count]
        self.skip(count)
        return words

    def coins(self, count: int) -> np.ndarray:
        """`RandomState.random(count) < 0.5`. A float is two words, the first of which leads."""
        return self.take(2 * count)[::2] < 2**31

    def below(self, limit: int) -> int:
        """`RandomState.randint(limit)`, for a limit of at most 2**32."""
        if limit == 1:
            return 0
        bits = (1 << (limit - 1).bit_length()) - 1
        while (value := self.take(1).item() & bits) >= limit:
            pass
        return value


def _twister(seed: int, size: int, constants: np.ndarray) -> Words:
    from indexed.rng.twister_kernels import fill, seed_state

    state = np.empty(size, np.uint64)
    seed_state(state, np.array([seed % 2**64], np.uint64), constants)

    def more(count: int) -> np.ndarray:
        words = np.empty((-(-count // size), size), np.uint64)
        fill(words, state, constants)
        return words.reshape(-1)

    return Words(more)


def mt19937(seed: int) -> Words:
    return _twister(int(seed), 624, _CONSTANTS_32)


def mt19937_64(seed: int) -> Words:
    return _twister(int(seed), 312, _CONSTANTS_64)


@contextmanager
def borrowed(random_state: Any) -> Iterator[Words]:
    """The words of a `RandomState`, or of `numpy.random`, which is left just past those that were used."""
    start = random_state.get_state(legacy=False)
    if start["bit_generator"] != "MT19937":
        raise OptionError(
            f"a RandomState over {start['bit_generator']} cannot be used: seed it with a number"
        )

    def more(count: int) -> np.ndarray:
        return random_state.randint(2**32, size=count, dtype=np.uint32).astype(np.uint64)

    words = Words(more)
    try:
        yield words
    finally:
        random_state.set_state(start)
        more(words.used)
