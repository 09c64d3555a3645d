import pickle

import numpy as np
import pytest

from indexed.errors import OptionError
from indexed.samples import blended
from indexed.samples.blended import BlendedDataset


def numbered(count, start=0):
    return [{"value": start + number} for number in range(count)]


class Batched:
    def __init__(self):
        self.batches = []

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return {"value": index}

    def __getitems__(self, indices):
        self.batches.append(indices)
        return [{"value": index} for index in indices]


def test_items_by_eye():
    blend = BlendedDataset([numbered(9), numbered(9, 100)], [3, 1], num_samples=8)
    assert [item["value"] for item in blend] == [0, 100, 1, 2, 3, 101, 4, 5]
    assert [item["dataset_id"] for item in blend] == [0, 1, 0, 0, 0, 1, 0, 0]
    assert blend.locate(5) == blend.locate(-3) == (1, 1)
    assert blend.demand.tolist() == [6, 2]
    assert blend[0]["dataset_id"].dtype == np.int16
    for fetch in (lambda: blend[8], lambda: blend.__getitems__([0, -9])):
        with pytest.raises(IndexError):
            fetch()


def test_a_batch_asks_each_dataset_once():
    blend = BlendedDataset([Batched(), numbered(50, 100), Batched()])
    indices = [7, 0, -1, 3, 3, 4, 2]
    assert blend.__getitems__(indices) == [blend[index] for index in indices]
    assert (blend.datasets[0].batches, blend.datasets[2].batches) == ([[0, 1, 1]], [[49, 0]])
    assert blend.__getitems__([]) == []


def test_a_batch_honours_overridden_getitem():
    class Negated(Batched):
        def __getitem__(self, index):
            return {"value": -index}

    class Marked(BlendedDataset):
        def __getitem__(self, index):
            return {**super().__getitem__(index), "marked": True}

    assert [item["value"] for item in BlendedDataset([Negated()]).__getitems__([1, 2])] == [-1, -2]
    assert [item["marked"] for item in Marked([Batched()]).__getitems__([1, 2])] == [True, True]


def test_a_restart_builds_nothing_and_a_pickle_holds_no_index(tmp_path, monkeypatch):
    first = BlendedDataset([range(10**5)] * 2, [1, 2], num_samples=10**5, cache_dir=tmp_path)
    monkeypatch.delattr(blended, "weighted_indices")
    again = BlendedDataset([range(10**5)] * 2, [1, 2], num_samples=10**5, cache_dir=tmp_path)
    pickled = pickle.dumps(again)
    assert len(pickled) < 2000
    np.testing.assert_array_equal(pickle.loads(pickled).dataset_index, first.dataset_index)


def test_another_blend_has_another_fingerprint():
    def fingerprint(weights, size, length=50):
        return BlendedDataset([numbered(length)] * 2, weights, num_samples=size).fingerprint

    variants = [([1, 1], 30), ([2, 1], 30), ([1, 1], 31), ([1, 1], 30, 51), (None, 30)]
    assert len({fingerprint(*variant) for variant in variants}) == len(variants)
    assert fingerprint([1, 1], 30) == fingerprint([5, 5], 30)


@pytest.mark.parametrize(
    ("weights", "size", "message"),
    [
        ([1, 3], 12, "9 samples from dataset 1, which has 5.*num_samples=9"),
        ([1, -1], 4, "dataset 1 has weight -1"),
        ([1], 4, "1 weights for 2 datasets"),
        ([1e308, 1e308], 4, "overflows"),
        ([1, 1], None, "give num_samples"),
    ],
)
def test_a_blend_that_cannot_be_read_is_refused_at_once(weights, size, message):
    with pytest.raises(OptionError, match=message):
        BlendedDataset([numbered(5)] * 2, weights, num_samples=size)
