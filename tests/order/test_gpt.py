import numpy as np
import pytest
from megatron.core.datasets.helpers import build_sample_idx

from indexed.errors import FormatError, OptionError
from indexed.order import gpt


@pytest.mark.parametrize("seed", range(20))
def test_partial_sample_count_follows_float32_as_in_megatron(seed):
    rng = np.random.default_rng(seed)
    length, count = int(rng.integers(50_000, 100_000)), int(rng.integers(1000, 9000))
    tokens = length * count + 1 + seed % 3
    lengths, order = np.array([tokens - 9, 9], np.int32), np.arange(2, dtype=np.int32)
    samples = gpt.count_samples(tokens, length, drop_last=False)
    theirs = build_sample_idx(lengths, order, length, 1, tokens, False)
    np.testing.assert_array_equal(gpt.sample_index(lengths, order, length, samples), theirs, strict=True)


def test_float32_loses_a_short_tail_but_never_adds_two_samples():
    assert gpt.count_samples(2**25 + 2, 2**10, drop_last=False) == 2**15
    # float32 rounds this count up by 3, where Megatron aborts.
    assert gpt.count_samples(2 * (2**26 + 5) + 1, 2, drop_last=False) == 2**26 + 6


@pytest.mark.parametrize(
    ("limit", "types"),
    [(36, "i4 i4 u4"), (35, "i4 i8 u4"), (12, "i4 i8 i8"), (11, "i4 i8 i8"), (10, "i8 i8 i8")],
)
def test_each_index_widens_only_when_it_must(limit, types):
    lengths, epochs = np.full(12, 3, np.int32), gpt.plan_epochs(36, 4, 24)
    narrow = gpt.build_indices(lengths, range(12), epochs, seq_length=4, seed=1)
    wide = gpt.build_indices(lengths, range(12), epochs, seq_length=4, seed=1, limit=limit)
    assert [array.dtype.str[1:] for array in wide.values()] == types.split()
    for name in narrow:
        np.testing.assert_array_equal(wide[name], narrow[name])


@pytest.mark.parametrize("documents", [range(2**31 - 2, 2**31 + 2), np.arange(2**31 - 2, 2**31 + 2)])
def test_document_numbers_past_int32(documents):
    assert sorted(gpt.document_index(documents, (0, 1), np.random.RandomState(0))) == list(documents)


def test_token_counts_past_int32():
    lengths = np.full(5, 2**31 - 1, np.int32)
    epochs = gpt.plan_epochs(gpt.count_tokens(lengths, range(5)), 2**30, None)
    index = gpt.build_indices(lengths, range(5), epochs, seq_length=2**30, seed=0)["sample_index"]
    assert index.tolist() == [list(divmod(sample * 2**30, 2**31 - 1)) for sample in range(10)]


def test_epoch_counts_are_exact():
    assert [gpt.plan_epochs(100, 10, wanted).count for wanted in (None, 0, 9, 10, 19, 20)] == [
        1,
        1,
        1,
        2,
        2,
        3,
    ]
    assert gpt.plan_epochs(100, 10, 10).samples_per_epoch == 9
    assert gpt.plan_epochs(100, 10, 15).sample_edges == [0, 9, 19]
    assert gpt.plan_epochs(100, 10, 16).sample_edges == [0, 19]
    assert gpt.plan_epochs(100, 10, 20, exact_epochs=2).sample_edges == [0, 19]
    assert gpt.plan_epochs(100, 10, 3, exact_epochs=4).sample_edges == [0, 29, 39]


def test_impossible_input_is_refused():
    lengths = np.array([5, 5], np.int32)
    for order, samples in ([0, 2], 2), ([0, -1], 2), ([0, 1], 4), ([], 1):
        with pytest.raises(OptionError, match="document index"):
            gpt.sample_index(lengths, np.array(order, np.int32), 4, samples)
    with pytest.raises(FormatError, match="-5"):
        gpt.count_tokens(-lengths, range(2))
    with pytest.raises(OptionError, match="lower num_samples"):
        gpt.plan_epochs(10, 2048, 2**62)
