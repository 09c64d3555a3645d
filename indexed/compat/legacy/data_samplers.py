"""Megatron's batch samplers, and the DataLoader that it builds from its arguments."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from indexed.compat.legacy import host
from indexed.errors import OptionError
from indexed.order.sampling import Batching
from indexed.samples.base import whole_number


class _Sampler:
    def __init__(self, total: int, consumed: int, micro_batch_size: int, rank: int, ranks: int) -> None:
        self.total_samples = whole_number("total_samples", total, at_least=1)
        self.consumed_samples = whole_number("consumed_samples", consumed, at_least=0)
        self.micro_batch_size = whole_number("micro_batch_size", micro_batch_size, at_least=1)
        self.data_parallel_size = whole_number("data_parallel_size", ranks, at_least=1)
        self.data_parallel_rank = whole_number("data_parallel_rank", rank, at_least=0, below=ranks)
        self.micro_batch_times_data_parallel_size = self._batching.step_size

    @property
    def _batching(self) -> Batching:
        return Batching(
            length=self.total_samples,
            micro_batch_size=self.micro_batch_size,
            world_size=self.data_parallel_size,
        )

    def __len__(self) -> int:
        """Samples, not batches, as in Megatron."""
        return self.total_samples


class MegatronPretrainingSampler(_Sampler):
    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
    ) -> None:
        super().__init__(
            total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size
        )
        self.drop_last = drop_last
        if consumed_samples >= total_samples:
            raise OptionError(
                f"consumed_samples={consumed_samples} leaves none of the {total_samples} samples: "
                "build the dataset with more, or use the cyclic dataloader"
            )

    def get_start_end_idx(self) -> tuple[int, int]:
        """This rank's part of each step."""
        first = self.data_parallel_rank * self.micro_batch_size
        return first, first + self.micro_batch_size

    def __iter__(self) -> Iterator[list[int]]:
        left, size = range(self.consumed_samples, self.total_samples), self._batching.step_size
        for start in range(0, len(left) - (size - 1 if self.drop_last else 0), size):
            yield list(left[start : start + size][slice(*self.get_start_end_idx())])


class MegatronPretrainingRandomSampler(_Sampler):
    def __init__(
        self,
        dataset: Any,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        data_sharding: bool,
    ) -> None:
        super().__init__(
            total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size
        )
        self.dataset, self.data_sharding = dataset, data_sharding
        self.last_batch_size = total_samples - self._batching.epoch_size

    def __iter__(self) -> Iterator[list[int]]:
        batching = self._batching
        if not batching.epoch_size or self.consumed_samples % batching.step_size:
            raise OptionError(
                f"the cyclic order moves in steps of {batching.step_size} samples, so it needs at least that "
                f"many, not {self.total_samples}, and a multiple consumed, not {self.consumed_samples}"
            )
        self.epoch = self.consumed_samples // batching.epoch_size
        if isinstance(self.dataset, RandomSeedDataset):
            self.dataset.set_epoch(self.epoch)
        for batch in batching.cyclic_batches(
            self.consumed_samples, rank=self.data_parallel_rank, data_sharding=self.data_sharding, uneven=True
        ):
            self.consumed_samples += batching.step_size
            yield batch.tolist()


class RandomSeedDataset(Dataset):
    """Seeds the global generators before each item, so that random augmentation can be repeated."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.base_seed = self.curr_seed = host.argument("seed", 1234)

    def set_epoch(self, epoch: int) -> None:
        self.curr_seed = self.base_seed + epoch

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, idx: int) -> Any:
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(int(self.curr_seed + idx))
        return self.dataset[idx]


class _Repeating:
    """An iterator that starts `loader` again whenever it ends, in the manner of DeepSpeed's."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader, self.data_iter = loader, iter(loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "_Repeating":
        return self

    def __next__(self) -> Any:
        for batch in self.data_iter:
            return batch
        self.data_iter = iter(self.loader)
        return next(self.data_iter)


def build_pretraining_data_loader(dataset: Any, consumed_samples: int) -> Iterable[Any] | None:
    """With no Megatron to ask, the order is `single`, a batch has one sample and there are no workers."""
    if dataset is None:
        return None
    kind = host.argument("dataloader_type", "single")
    shape = (len(dataset), consumed_samples, host.argument("micro_batch_size", 1), *host.data_parallel())
    sampler: Iterable[list[int]]
    if kind == "single":
        sampler = MegatronPretrainingSampler(*shape)
    elif kind == "cyclic":
        sampler = MegatronPretrainingRandomSampler(dataset, *shape, host.argument("data_sharding", True))
    else:
        raise OptionError(f"dataloader_type must be 'single' or 'cyclic', not {kind!r}")
    workers = host.argument("num_workers", 0)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=workers, pin_memory=True)
    return _Repeating(loader) if host.argument("repeated_dataloader") else loader
