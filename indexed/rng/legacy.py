"""A faster twin of `numpy.random.RandomState.shuffle`: the same order, and the same state afterwards."""

import numpy as np

# A shorter array fits the processor's cache, where numpy is quick enough.
COMPILED_FROM = 1 << 15
# Past this length numpy draws 64-bit words.
_COMPILED_UP_TO = 1 << 32


def shuffle(values: np.ndarray, rng: np.random.RandomState) -> None:
    """Shuffle in place, exactly as `rng.shuffle(values)` would."""
    plain = values.ndim == 1 and values.dtype.kind in "iu" and values.itemsize in (4, 8)
    if plain and values.flags.carray and COMPILED_FROM <= len(values) <= _COMPILED_UP_TO:
        state = rng.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            from indexed.rng.legacy_kernels import shuffle_with_twister

            twister = state["state"]
            signed = values.view(f"i{values.itemsize}")  # One compilation serves both signs.
            twister["pos"] = shuffle_with_twister(signed, twister["key"], twister["pos"])
            rng.set_state(state)
            return
    rng.shuffle(values)
