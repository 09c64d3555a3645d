"""`torch.randperm` on a seeded CPU generator, without torch."""

import numpy as np

from indexed.compiled import kernel

# From this size on, torch draws 64 bits for each element and shuffles in another way.
WIDE_DRAWS_FROM = (2**32 - 1) // 20
_BLOCK = 1 << 16


@kernel
def _swap(order: np.ndarray, start: int, partners: np.ndarray) -> None:
    for step in range(len(partners)):
        here, there = start + step, partners[step]
        order[here], order[there] = order[there], order[here]


def randperm(size: int, seed: int) -> np.ndarray:
    """The values of `torch.randperm(size, generator=torch.Generator().manual_seed(seed))`."""
    # Both libraries seed a Mersenne Twister alike, and torch keeps only the seed's low 32 bits.
    twister = np.random.RandomState(seed % 2**32)
    order = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    for start in range(0, size, _BLOCK):
        places = np.arange(start, min(start + _BLOCK, size), dtype=np.uint64)
        if size < WIDE_DRAWS_FROM:
            draws = twister.randint(2**32, size=len(places), dtype=np.uint32)
            partners = places + draws % (np.uint64(size) - places)
        else:
            partners = twister.randint(2**64, size=len(places), dtype=np.uint64) % (places + np.uint64(1))
        _swap(order, start, partners.view(np.int64))
    return order
