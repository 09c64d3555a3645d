from pathlib import Path

import pytest

from indexed.errors import OptionError
from indexed.order.blend import check_weights
from indexed.order.blend_spec import blend_of, parse_blend, parse_data_path


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["30", " a", 0.5, Path("b")], (["a", Path("b")], [30, 0.5])),
        (["a", "b"], (["a", "b"], None)),
        (["1", "a", "b", "c"], (["1", "a", "b", "c"], None)),
        (["1", "a", "2"], (["1", "a", "2"], None)),
        (["1 a 2 b"], (["1 a 2 b"], None)),
    ],
)
def test_megatrons_lists(words, expected):
    assert parse_blend(words) == expected


def test_a_last_weight_can_be_refused():
    with pytest.raises(OptionError, match="1 a 2 ends in a weight"):
        parse_blend([1, "a", 2], strict=True)


def test_a_data_path_may_be_one_string():
    assert parse_data_path(["1 a 2 b"]) == (["a", "b"], [1, 2])
    assert parse_data_path(["my data"]) == (["my data"], None)


def test_pythons_shapes():
    assert [blend_of(data) for data in ("a", ("1", "a"), {"a": 2})] == [
        (["a"], None),
        (["1", "a"], None),
        (["a"], [2]),
    ]


def test_only_the_older_generation_takes_a_weight_of_zero():
    check_weights([0, 1], "ab", legacy=True)
    for weights, legacy in (([0, 1], False), ([0, 0], True)):
        with pytest.raises(OptionError, match="a has weight 0"):
            check_weights(weights, "ab", legacy=legacy)
