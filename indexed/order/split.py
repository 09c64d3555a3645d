"""From a split string such as "98,1,1" to the ranges of train, valid and test."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from indexed.errors import OptionError

SPLIT_NAMES = ("train", "valid", "test")


def split_fractions(split: str, *, legacy: bool = False) -> list[float]:
    """Three fractions that sum to 1. `legacy` is megatron/data, which ignores a fourth number."""
    try:
        shares = [float(word) for word in _words(split, legacy)]
    except (ValueError, TypeError):
        raise OptionError(
            f"split must be a string of plain, unsigned numbers such as '98,1,1', not {split!r}"
        ) from None
    if len(shares) > 3 and not legacy:
        raise OptionError(f"split {split!r} has {len(shares)} numbers: give at most train, valid and test")
    train, valid, test = shares = [*shares, 0.0, 0.0, 0.0][:3]
    total = train + valid + test  # Not sum(), whose rounding changed in Python 3.12.
    if min(shares) < 0 or not 0 < total < math.inf:
        raise OptionError(f"split {split!r} must have finite shares, none negative and one above 0")
    return [share / total for share in shares]


def _words(split: str, legacy: bool) -> list[str]:
    if legacy:
        return re.split("[,/]", split)
    # megatron-core skips all but digits and points, so it reads -1 as 1, and 1e-3 as two numbers.
    if re.search(r"-|[\d.][eE]\+?\d|nan|inf|^\s*,|,\s*,", split):
        raise ValueError(split)
    return re.findall(r"[\d.]+", split)


def split_intervals(fractions: Sequence[float]) -> list[tuple[float, float] | None]:
    """Each split's part of [0, 1], or None if it has no share: megatron-core's split matrix."""
    return [(low, high) if low < high else None for low, high in pairwise(accumulate(fractions, initial=0.0))]


def interval_range(interval: tuple[float, float], count: int) -> range:
    return range(round(interval[0] * count), round(interval[1] * count))


def legacy_bounds(fractions: Sequence[float], count: int) -> list[int]:
    """The four edges as megatron/data rounds them, except that its edge of -1 becomes 0."""
    ends = list(accumulate(round(fraction * count) for fraction in fractions))
    return [0, *(max(0, end + count - ends[-1]) for end in ends)]


def split_ranges(fractions: Sequence[float], count: int, *, legacy: bool = False) -> list[range | None]:
    """What each split gets of `count` things.

    None is a split that Megatron leaves out: one with no share, or with `legacy` any empty one.
    """
    if legacy:
        return [range(*edges) or None for edges in pairwise(legacy_bounds(fractions, count))]
    return [interval_range(part, count) if part else None for part in split_intervals(fractions)]
