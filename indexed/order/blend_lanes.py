"""A long blend of few datasets, as many stretches side by side.

Each step waits for the one before, so one stretch leaves the processor mostly idle. A lane starts from a
guess at how much each dataset has given, and soon falls in with the true order. It has done so if it
reaches the very counts with which the lane before it ends, so the guess affects speed alone.
"""

import numpy as np

from indexed.compiled import kernel

_LANES = 32


@kernel
def _advance(
    weights: np.ndarray,
    taken: np.ndarray,
    starts: np.ndarray,
    steps: int,
    ids: np.ndarray,
    samples: np.ndarray,
) -> None:
    """`taken` has a row for each dataset and a column for each lane."""
    lanes = len(starts)
    times, lags, winners = np.empty(lanes), np.empty(lanes), np.empty(lanes, np.uint64)
    for step in range(steps):
        for lane in range(lanes):
            times[lane], lags[lane] = max(starts[lane] + step, 1), -np.inf
        for number in range(len(weights)):
            weight = weights[number]
            for lane in range(lanes):
                lag = weight * times[lane] - taken[number, lane]
                winners[lane] = np.uint64(number) if lag > lags[lane] else winners[lane]
                lags[lane] = lag if lag > lags[lane] else lags[lane]
        for lane in range(lanes):
            winner, position = winners[lane], np.uint64(starts[lane] + step)
            ids[position], samples[position] = winner, taken[winner, lane]
            taken[winner, lane] += 1.0


def fill_by_lanes(weights: np.ndarray, ids: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Fill the start of both arrays, and return how many samples each dataset gives in that part."""
    overlap = len(ids) // (8 * _LANES)
    span = (len(ids) - overlap) // _LANES
    starts = np.arange(_LANES) * span
    due = np.outer(weights, starts)
    taken = np.floor(due)
    taken += (taken - due).argsort(axis=0).argsort(axis=0) < starts - taken.sum(axis=0)
    _advance(weights, taken, starts, overlap, ids, samples)
    joined = taken.copy()
    # At its end, a lane writes over the overlap of the next.
    _advance(weights, taken, starts + overlap, span, ids, samples)
    follows = (joined[:, 1:] == taken[:, :-1]).all(axis=0)
    return taken[:, np.append(follows, False).argmin()].astype(np.int64)
