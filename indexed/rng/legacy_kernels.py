"""MT19937 and numpy's Fisher-Yates shuffle, a block of words at a time."""

import numpy as np

from indexed.compiled import kernel

_WORDS = 624
_LAG = 397


@kernel
def _renew(key: np.ndarray, twisted: np.ndarray) -> None:
    # Loops of fixed length, with no wrapping subscript, become vector instructions.
    for at in range(_WORDS - 1):
        joined = (key[at] & 0x80000000) | (key[at + 1] & 0x7FFFFFFF)
        twisted[at] = (joined >> 1) ^ (-(joined & 1) & 0x9908B0DF)
    for at in range(_WORDS - _LAG):
        key[at] = key[at + _LAG] ^ twisted[at]
    for at in range(_LAG - 1):
        key[at + _WORDS - _LAG] = key[at] ^ twisted[at + _WORDS - _LAG]
    joined = (key[_WORDS - 1] & 0x80000000) | (key[0] & 0x7FFFFFFF)
    key[_WORDS - 1] = key[_LAG - 1] ^ (joined >> 1) ^ (-(joined & 1) & 0x9908B0DF)


@kernel
def shuffle_with_twister(values: np.ndarray, key: np.ndarray, used: int) -> int:
    """Advances `key`, of which `used` words are spent, and returns how many are spent afterwards."""
    words = np.empty(_WORDS, np.uint32)
    partners = np.empty(_WORDS, np.uint32)
    top, mask = len(values) - 1, 0xFFFFFFFF
    while top > 0:
        if used >= _WORDS:
            _renew(key, words)
            used = 0
        for at in range(_WORDS):
            word = np.uint32(key[at] ^ (key[at] >> 11))
            word = np.uint32(word ^ ((word << 7) & 0x9D2C5680))
            word = np.uint32(word ^ ((word << 15) & 0xEFC60000))
            words[at] = word ^ (word >> 18)
        while top <= mask >> 1:
            mask >>= 1
        # Rejection has no branch to mispredict: the next draw overwrites a rejected one.
        low = top
        while used < _WORDS and low > mask >> 1:
            draw = words[np.uint64(used)] & mask
            partners[np.uint64(top - low)] = draw
            low -= draw <= low
            used += 1
        # With the partners known in advance, the cache misses of these swaps overlap.
        for step in range(top - low):
            here, there = np.uint64(top - step), partners[step]
            values[here], values[there] = values[there], values[here]
        top = low
    return used
