import numpy as np
import pytest
from megatron.core.datasets import helpers_cpp

from indexed.errors import FormatError, OptionError
from indexed.order.sentences import block_map, sentence_map

USUAL = {"max_length": 20, "seed": 1, "min_sentences": 2}


@pytest.mark.parametrize("case", range(150))
def test_both_maps_equal_the_cpp(case, monkeypatch):
    rng = np.random.default_rng(case)
    monkeypatch.setattr("indexed.order.sentences._BLOCK", int(rng.choice([1, 50, 1 << 15])))
    edges = np.cumsum(rng.integers(0, rng.choice([2, 4, 30]), rng.integers(2, 200)))
    lengths = rng.integers(0, rng.choice([3, 40, 530]), edges[-1] + 2, np.int32)
    titles = rng.integers(0, 30, len(edges), np.int32)
    epochs, samples, longest, least = rng.integers([1, 0, 2, 1], [12, 3000, 300, 3]).tolist()
    seed = int(rng.integers(1, 2**31)) if case % 10 else 2**31 - 1
    short = float(rng.choice([0, 0.1, 0.4, 1, 1e-9]))
    options = {"epochs": epochs, "max_samples": samples, "max_length": longest, "seed": seed}
    np.testing.assert_array_equal(
        sentence_map(edges[:-1], edges[1:], lengths, short_probability=short, min_sentences=least, **options),
        helpers_cpp.build_mapping(edges, lengths, epochs, samples, longest, short, seed, False, least),
        strict=True,
    )
    np.testing.assert_array_equal(
        block_map(edges, lengths, titles, min_sentences=least, **options),
        helpers_cpp.build_blocks_mapping(
            edges, lengths, titles, epochs, samples, longest, seed, False, least == 1
        ),
        strict=True,
    )


def test_data_without_samples_gives_an_empty_map_however_many_epochs():
    edges, lengths = np.arange(1001), np.full(1000, 5)
    assert sentence_map(edges[:-1], edges[1:], lengths, short_probability=0.1, **USUAL).shape == (0, 3)
    assert block_map(edges, lengths, lengths, **USUAL).shape == (0, 4)


def test_an_impossible_number_of_samples_is_refused():
    edges, lengths = np.array([0, 2]), np.array([5, 5])
    with pytest.raises(OptionError, match="does not fit in memory"):
        sentence_map(edges[:-1], edges[1:], lengths, max_samples=10**17, short_probability=0, **USUAL)
    with pytest.raises(OptionError, match="does not fit in memory"):
        block_map(edges, lengths, lengths, max_samples=10**17, **USUAL)


@pytest.mark.parametrize("edges", [[0, 3], [-1, 2], [0, 2, 1]])
def test_a_damaged_document_index_is_not_followed(edges):
    edges = np.array(edges)
    with pytest.raises(FormatError, match="damaged"):
        sentence_map(edges[:-1], edges[1:], np.array([5, 5]), epochs=1, short_probability=0, **USUAL)
