"""Best-fit-decreasing in linear time. Sizes are small numbers, so both sorts only count."""

import numpy as np

from indexed.compiled import kernel


@kernel
def _group_starts(keys: np.ndarray, groups: int) -> np.ndarray:
    starts = np.zeros(groups + 1, np.int64)
    for key in keys:
        starts[key + 1] += 1
    return np.cumsum(starts)


@kernel
def best_fit(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The items, window by window, and where each window starts. Sizes are from 1 to `capacity`."""
    size_starts = _group_starts(sizes, capacity + 1)
    by_size, places = np.empty(len(sizes), np.int64), size_starts.copy()
    for item, size in enumerate(sizes):
        by_size[places[size]] = item
        places[size] += 1

    # Windows with equal room form a stack. `stacked` counts them in blocks of 64 rooms, to skip empty ones.
    top, below = np.full(capacity + 65, -1, np.int64), np.empty(len(sizes), np.int64)
    stacked = np.zeros(capacity // 64 + 2, np.int64)
    window_of, windows = np.empty(len(sizes), np.int64), 0
    for size in range(capacity, 0, -1):
        lowest = size  # No window has a room from `size` up to this.
        for place in range(size_starts[size], size_starts[size + 1]):
            while lowest < capacity and top[lowest] < 0:
                lowest = lowest + 1 if stacked[lowest >> 6] else (lowest | 63) + 1
            if lowest < capacity:
                room, window = lowest, top[lowest]
                top[room] = below[window]
                stacked[room >> 6] -= 1
            else:
                room, window = capacity, windows
                windows += 1
            window_of[place] = window
            room -= size
            below[window], top[room] = top[room], window
            stacked[room >> 6] += 1
            if room >= size:
                lowest = room

    starts = _group_starts(window_of, windows)
    packed, places = np.empty(len(sizes), np.int64), starts.copy()
    for place in range(len(sizes) - 1, -1, -1):
        packed[places[window_of[place]]] = by_size[place]
        places[window_of[place]] += 1
    return packed, starts
