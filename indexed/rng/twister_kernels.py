"""The Mersenne Twister recurrence, for either word size. Everything here is uint64."""

import numpy as np

from indexed.compiled import kernel


@kernel
def seed_state(state: np.ndarray, seed: np.ndarray, constants: np.ndarray) -> None:
    word_mask, multiplier, shift = constants[0], constants[1], constants[2]
    word = seed[0] & word_mask
    for at in range(len(state)):
        state[at] = word
        word = (multiplier * (word ^ (word >> shift)) + np.uint64(at + 1)) & word_mask


@kernel
def fill(words: np.ndarray, state: np.ndarray, constants: np.ndarray) -> None:
    """Fill each row of `words` with the output of one more turn of `state`."""
    size, middle, matrix = len(state), np.int64(constants[3]), constants[4]
    u, d, s, b = constants[5], constants[6], constants[7], constants[8]
    t, c, last_shift = constants[9], constants[10], constants[11]
    one, low_bits = np.uint64(1), np.uint64(0x7FFFFFFF)
    for turn in range(len(words)):
        for at in range(size):
            following = at + 1 if at + 1 < size else 0
            far = at + middle if at + middle < size else at + middle - size
            joined = (state[at] & ~low_bits) | (state[following] & low_bits)
            state[at] = state[far] ^ (joined >> one) ^ ((joined & one) * matrix)
        for at in range(size):
            word = state[at]
            word ^= (word >> u) & d
            word ^= (word << s) & b
            word ^= (word << t) & c
            words[turn, at] = word ^ (word >> last_shift)
