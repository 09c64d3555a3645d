"""Several datasets, interleaved by weight."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from indexed.errors import IndexedWarning, OptionError
from indexed.order.blend import Numbers, check_weights, normalized
from indexed.order.blend_spec import BlendSpec, parse_blend
from indexed.order.split_plan import plan_split
from indexed.samples.base import Item, whole_number
from indexed.samples.blended import cached_legacy_blend, check_blend, gather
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
        check_blend(datasets)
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


def weighted_prefixes(words: Sequence[Any]) -> tuple[list[str], list[float]]:
    """The prefixes and weights of `[weight, prefix, ...]`. This generation blends only by weights."""
    names, weights = parse_blend(words) if np.iterable(words) else ([], None)
    if not weights:
        raise OptionError(f"a blend is a list such as [0.7, PREFIX, 0.3, PREFIX], not {words!r}")
    prefixes = list(map(str, names))
    check_weights(weights, prefixes, legacy=True)
    return prefixes, weights


def blend_from(words: Sequence[Any]) -> BlendSpec:
    """`[prefix]` or `[weight, prefix, ...]`."""
    if isinstance(words, str):
        raise OptionError(f"data prefixes come as a list: pass [{words!r}]")
    return BlendSpec(list(words), None) if len(words) == 1 else BlendSpec(*weighted_prefixes(words))


def build_legacy_split(
    name: str,
    blend: BlendSpec,
    ranges: Sequence[range],
    num_samples: int,
    build_dataset: Callable[[int, range, Any], Any],
    cache_dir: StrPath | None = None,
) -> Any:
    """None if the split has no documents. `build_dataset` gets a dataset's number, documents and size."""
    if not any(ranges):
        return None
    if empty := [prefix for prefix, documents in zip(blend.names, ranges, strict=True) if not documents]:
        raise OptionError(
            f"the {name} split of {empty[0]} is empty, as the split leaves it no {name} documents: "
            f"give {name} a larger share, or take that data out of the blend"
        )
    plan = plan_split(name, ranges, blend.weights, num_samples, legacy=True)
    return plan.assemble(
        lambda number, part: build_dataset(number, part.documents, part.num_samples),
        lambda children: BlendableDataset(children, plan.weights or [], plan.size, data_cache_path=cache_dir),
    )
