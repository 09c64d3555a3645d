"""Running an index backwards: from values to the places that hold them."""

from collections.abc import Iterable, Iterator

import numpy as np

_BLOCK = 1 << 20


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[first : first + _BLOCK] for first in range(0, len(array), _BLOCK))


def spread(firsts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number in each of these ranges, and the range that it comes from."""
    counts = np.maximum(stops - firsts, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (firsts - (counts.cumsum() - counts))[owners], owners


def find_all(index: Iterable[np.ndarray], wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a place in `index`, which comes in blocks, and a place in `wanted` with the same value.

    No value may be negative. The pairs are ordered by their place in `index`.
    """
    if not len(wanted):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    ranking = wanted.argsort(kind="stable")
    ranked = wanted[ranking]
    is_wanted = np.zeros(ranked[-1] + 2, bool)  # Larger values are clipped to the last entry.
    is_wanted[ranked] = True
    places, owners, passed = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
    for block in index:
        found = np.flatnonzero(is_wanted.take(block, mode="clip"))
        ranks, which = spread(ranked.searchsorted(block[found]), ranked.searchsorted(block[found], "right"))
        places.append(found[which] + passed)
        owners.append(ranking[ranks])
        passed += len(block)
    return np.concatenate(places), np.concatenate(owners)
