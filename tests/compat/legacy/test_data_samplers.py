import random
from itertools import islice

import numpy as np
import pytest
import torch

from indexed.compat.legacy import data_samplers as legacy
from indexed.errors import OptionError

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def shuffled(count, epoch):
    return torch.randperm(count, generator=torch.Generator().manual_seed(epoch)).tolist()


def test_sequential():
    assert list(legacy.MegatronPretrainingSampler(12, 1, 2, 1, 2)) == [[3, 4], [7, 8]]
    assert list(legacy.MegatronPretrainingSampler(12, 1, 2, 1, 2, False)) == [[3, 4], [7, 8], [11]]
    assert list(legacy.MegatronPretrainingSampler(8, 0, 2, 0, 2)) == [[0, 1], [4, 5]]
    with pytest.raises(OptionError, match="leaves none"):
        legacy.MegatronPretrainingSampler(12, 12, 2, 1, 2)


def test_cyclic_with_sharding():
    sampler = legacy.MegatronPretrainingRandomSampler(None, 13, 4, 2, 1, 2, True)
    assert (np.ravel(list(sampler)) - 6).tolist() == shuffled(6, 0)[2:]
    assert (np.ravel(list(sampler)) - 6).tolist() == shuffled(6, 1)
    with pytest.raises(OptionError, match="steps of 4"):
        list(legacy.MegatronPretrainingRandomSampler(None, 13, 3, 2, 1, 2, True))


def test_cyclic_without_sharding_lets_the_first_rank_read_on():
    sampler = legacy.MegatronPretrainingRandomSampler(None, 7, 0, 1, 0, 2, False)
    assert np.ravel(list(sampler)).tolist() == shuffled(7, 0)[::2]
    assert np.ravel(list(sampler)).tolist() == shuffled(7, 1)[2::2]


def test_random_seed_dataset(host_args):
    class Draws:
        def __getitem__(self, idx):
            return random.random(), np.random.rand(), torch.initial_seed()

    host_args(seed=10)
    dataset = legacy.RandomSeedDataset(Draws())
    next(iter(legacy.MegatronPretrainingRandomSampler(dataset, 4, 8, 1, 0, 1, True)))
    assert dataset[3] == (random.Random(15).random(), np.random.RandomState(15).rand(), 15)


def test_loader(host_args):
    assert legacy.build_pretraining_data_loader(None, 0) is None
    assert [batch.tolist() for batch in legacy.build_pretraining_data_loader(range(3), 1)] == [[1], [2]]
    host_args(micro_batch_size=2, repeated_dataloader=True)
    batches = islice(legacy.build_pretraining_data_loader(range(5), 0), 3)
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [0, 1]]
    host_args(dataloader_type="other")
    with pytest.raises(OptionError, match="'other'"):
        legacy.build_pretraining_data_loader(range(5), 0)
