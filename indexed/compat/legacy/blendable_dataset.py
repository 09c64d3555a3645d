"""Several datasets, interleaved by weight."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from indexed.errors import IndexedWarning, OptionError
from indexed.order.blend import Numbers, normalized
from indexed.samples.base import Item, whole_number
from indexed.samples.blended import cached_legacy_blend, gather
from indexed.storage.atomic import StrPath


class BlendableDataset(Dataset):
    """Each item is a child's, with `dataset_idx` added. Without `size`, as long as all children together.

    Megatron rounds `size` up, so a child may run out among the last samples, where Megatron fails.
    Here the child starts again from its first.
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Numbers,
        size: int | None = None,
        *,
        data_cache_path: StrPath | None = None,
    ) -> None:
        given = np.array(weights, np.float64)
        if given.shape != (len(datasets),) or not 0 < given.sum() < np.inf or given.min() < 0:
            raise OptionError(
                f"{len(datasets)} datasets need a weight each, none negative and one above 0, not {given}"
            )
        self.datasets = datasets
        self._lengths = np.array([max(len(dataset), 1) for dataset in datasets])
        size = sum(map(len, datasets)) if size is None else size
        self.size = whole_number("size", size, at_least=0, below=2**53)
        self._shares = shares = np.array(normalized(given))
        if (short := np.flatnonzero(shares * self.size > self._lengths + len(datasets))).size:
            message = f"dataset {short[0]} is too short for its share of this blend, so its samples repeat"
            warnings.warn(message, IndexedWarning, stacklevel=2)
        prefix = getattr(getattr(datasets[0], "indexed_dataset", None), "path_prefix", None)
        self._indices = cached_legacy_blend(prefix, shares, self.size, data_cache_path or None)
        if self.size:
            self[self.size - 1]  # As Megatron does, which moves the generator of Yuan's fill-in-the-middle.

    @property
    def desc(self) -> str:
        children = "".join(f"{dataset.desc}\n\n" for dataset in self.datasets)
        return f"Blendable dataset\n\nDatasets:\n{children}Weights: {self._shares}\nSize: {self.size}\n"

    @property
    def dataset_index(self) -> np.ndarray:
        return self._indices["ids"]

    @property
    def dataset_sample_index(self) -> np.ndarray:
        return self._indices["samples"]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, idx: int) -> Item:
        number = self.dataset_index[idx]
        sample = self.dataset_sample_index.item(idx) % self._lengths.item(number)
        return {"dataset_idx": number, **self.datasets[number][sample]}

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        if type(self).__getitem__ is not BlendableDataset.__getitem__:
            return [self[idx] for idx in indices]
        at = list(indices)
        owners = self.dataset_index[at]
        samples = self.dataset_sample_index[at] % self._lengths[owners]
        return gather(self.datasets, owners, samples, key="dataset_idx")
