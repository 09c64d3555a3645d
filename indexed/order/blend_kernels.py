"""The loop that interleaves a blend.

Step t goes to the first dataset with the largest lag, `weight * max(t, 1) - taken`, in float64.
Rounding is monotonic, so a lag never falls until its dataset is chosen. A dataset whose lag at the
end of a block is still below some floor therefore loses to any that has reached the floor. Each
block scans only the others. The floor is a guess: a step whose winner is below it is done again
with a lower one, so the guess affects speed alone.
"""

import numpy as np

from indexed.compiled import kernel

_SHORT_LIST = 24
_MAGNITUDE = 2**63 - 1


@kernel
def interleave(
    weights: np.ndarray,
    limits: np.ndarray,
    block: int,
    ids: np.ndarray,
    samples: np.ndarray,
    demand: np.ndarray,
) -> None:
    """Fill `ids` and `samples`, going on from `demand`. A dataset drops out once it has given its limit."""
    sets, size = len(weights), len(ids)
    taken = np.empty(sets)  # Infinite for a dataset that has dropped out.
    for number in range(sets):
        taken[number] = demand[number] if limits[number] else np.inf
    listed, ranks = np.empty(sets, np.uint64), np.empty(sets, np.int64)
    listed_weights, listed_taken = np.zeros(sets + 1), np.empty(sets + 1)
    step, floor, margin = int(demand.sum()), -np.inf, 0.5
    while step < size:
        stop = min(step + block, size)
        length = 0
        for number in range(sets):
            if weights[number] * stop - taken[number] >= floor:
                listed[length] = number
                listed_weights[length], listed_taken[length] = weights[number], taken[number]
                length += 1
        listed_taken[length] = np.inf  # An odd one out is paired with a sure loser.
        lowest = np.inf
        while step < stop:
            time = float(max(step, 1))
            lag, winner = -np.inf, 0
            if length <= _SHORT_LIST:
                # In pairs, which halves the chain of comparisons that wait for each other.
                for pair in range((length + 1) >> 1):
                    at = 2 * pair
                    first = listed_weights[at] * time - listed_taken[at]
                    second = listed_weights[at + 1] * time - listed_taken[at + 1]
                    ahead = second if second > first else first
                    winner = at + (second > first) if ahead > lag else winner
                    lag = ahead if ahead > lag else lag
            else:
                # As integers in the same order, because only their maximum is vectorised exactly.
                top = -_MAGNITUDE
                for at in range(length):
                    bits = np.float64(listed_weights[at] * time - listed_taken[at]).view(np.int64)
                    rank = bits ^ ((bits >> 63) & _MAGNITUDE)
                    ranks[at] = rank
                    top = rank if rank > top else top  # type: ignore[assignment]
                for winner in range(length):
                    if ranks[winner] == top:
                        break
                lag = listed_weights[winner] * time - listed_taken[winner]
            if lag < floor:
                break
            lowest = lag if lag < lowest else lowest
            slot, position = np.uint64(winner), np.uint64(step)  # Unsigned indices need no wrapping.
            chosen = listed[slot]
            ids[position], samples[position] = chosen, demand[chosen]
            demand[chosen] += 1
            listed_taken[slot] += 1.0
            step += 1
            taken[chosen] = listed_taken[slot]
            if taken[chosen] >= limits[chosen]:
                taken[chosen] = listed_taken[slot] = np.inf
        if step < stop:
            margin *= 2.0
            floor -= margin
        else:
            margin = 0.9 * margin + 0.1 / sets
            floor = lowest - margin
