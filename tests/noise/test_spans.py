from collections import Counter
from itertools import groupby, product

import numpy as np
import pytest

from indexed.errors import OptionError
from indexed.noise.spans import corrupt_spans, noise_counts, random_spans_noise_mask, window_length


def as_mask(spans, length):
    return tuple(any(start <= at < end for start, end in spans) for at in range(length))


def allowed_masks(length, density, mean):
    noise = sorted([1, round(length * density), length - 1])[1]
    count = min(max(1, round(noise / mean)), noise, length - noise)
    return {
        mask
        for mask in product([False, True], repeat=length)
        if sum(mask) == noise and [kind for kind, _ in groupby(mask)] == [False, True] * count
    }


def test_draws_exactly_the_allowed_masks():
    rng = np.random.default_rng(0)
    for length, density, mean in product(range(2, 9), [0, 0.15, 0.5, 0.8, 1], [0.5, 1, 2, 50]):
        allowed = allowed_masks(length, density, mean)
        drawn = [random_spans_noise_mask(length, density, mean, rng=rng) for _ in range(20 * len(allowed))]
        assert {as_mask(spans.tolist(), length) for spans in drawn} == allowed


def test_all_masks_are_equally_likely():
    rng, allowed = np.random.default_rng(1), allowed_masks(11, 0.45, 1.7)
    seen = Counter(as_mask(random_spans_noise_mask(11, 0.45, 1.7, rng=rng).tolist(), 11) for _ in range(6000))
    assert set(seen) == allowed
    assert len(allowed) == 60
    assert sum((count - 100) ** 2 / 100 for count in seen.values()) < 99  # Chi-squared, p = 0.001.


def test_lengths_of_the_t5_paper():
    assert window_length(512, 0.15, 3.0) == 568
    assert noise_counts(568, 0.15, 3.0) == (85, 28)


def test_window_is_the_longest_that_fits():
    for density, mean in product([0.05, 0.15, 0.5, 0.8], [1, 3, 8]):
        longest = {}
        for length in range(2, 400):
            noise, spans = noise_counts(length, density, mean)
            longest[length - noise + spans + 1] = length
        for wanted in range(1, 40):
            if wanted in longest:
                assert window_length(wanted, density, mean) == longest[wanted]
            else:
                with pytest.raises(OptionError, match="no window"):
                    window_length(wanted, density, mean)


def test_corruption_by_hand():
    inputs, targets = corrupt_spans(
        np.arange(8), np.array([[1, 3], [4, 5], [7, 8]]), np.array([90, 91, 92]), 50
    )
    assert inputs.tolist() == [0, 90, 3, 91, 5, 6, 92, 50]
    assert targets.tolist() == [90, 1, 2, 91, 4, 92, 7, 50]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("length", 1),
        ("length", 9.5),
        ("noise_density", 15),
        ("noise_density", float("nan")),
        ("mean_noise_span_length", 0),
        ("rng", np.random.RandomState(0)),
    ],
)
def test_bad_arguments(name, value):
    with pytest.raises(OptionError, match=f"^{name} must"):
        random_spans_noise_mask(**{"length": 10, "rng": np.random.default_rng(0), name: value})
