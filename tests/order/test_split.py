import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets import blended_megatron_dataset_config as core

from indexed.errors import OptionError
from indexed.order.split import legacy_bounds, split_fractions, split_intervals, split_ranges
from indexed.order.split_plan import Part, plan_own_split, plan_shared_splits

shares = st.lists(st.integers(0, 1000) | st.floats(0.001, 99), min_size=1, max_size=3).filter(any)


@given(shares, st.sampled_from([",", ", ", "/", " "]))
def test_fractions_and_intervals_are_megatron_cores(numbers, separator):
    split = separator.join(map(str, numbers))
    fractions = split_fractions(split)
    assert fractions == core.parse_and_normalize_split(split)
    assert split_intervals(fractions) == core.convert_split_vector_to_split_matrix(fractions)


@given(shares, st.integers(0, 50) | st.integers(0, 2**40), st.booleans())
def test_ranges_cover_everything_once(numbers, count, legacy):
    fractions = split_fractions(",".join(map(str, numbers)), legacy=legacy)
    ranges = [part for part in split_ranges(fractions, count, legacy=legacy) if part]
    assert [0, *(part.stop for part in ranges)] == [*(part.start for part in ranges), count]


def test_the_generations_round_differently():
    thirds = split_fractions("1,1,1")
    assert split_ranges(thirds, 10) == [range(3), range(3, 7), range(7, 10)]
    assert legacy_bounds(thirds, 10) == [0, 4, 7, 10]
    assert split_ranges(split_fractions("0/1/1/9", legacy=True), 3, legacy=True) == [
        None,
        range(1),
        range(1, 3),
    ]


@pytest.mark.parametrize("split", ["", "0,0,0", "9,-1,1", "1,1e-3", "1,,1", "1,1,1,1", "1.2.3", "1,nan", 0.9])
def test_a_split_that_could_be_misread_is_refused(split):
    with pytest.raises(OptionError, match="split"):
        split_fractions(split)


def test_a_plan_needs_only_counts():
    train, valid, test = plan_shared_splits([10, 20], [1, 2], "9,1", (100, 3, 0), legacy=True)
    assert (train.parts, train.size) == ([Part(range(9), 34), Part(range(18), 67)], 101)
    assert (valid.parts, valid.size, test) == ([Part(range(9, 10), 2), Part(range(18, 20), 3)], 5, None)
    assert plan_own_split("train", [10], [1], 100).parts == [Part(range(10), 100)]
    assert plan_own_split("train", [10], [1], 100, legacy=True).parts == [Part(range(10), 101)]
