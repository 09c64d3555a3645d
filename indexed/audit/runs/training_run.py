"""A training run's data settings, its splits, and the sample indices that it trains from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from indexed.audit.inspecting.lengths import check_lengths
from indexed.audit.runs.schedule import BatchSchedule
from indexed.errors import OptionError
from indexed.order.blend import SURPLUS, check_weights, normalized
from indexed.order.split import SPLIT_NAMES
from indexed.order.split_plan import SplitPlan, plan_own_split, plan_shared_splits
from indexed.samples.blended import BlendedDataset, cached_blend, cached_legacy_blend
from indexed.samples.data import Data, cached_indices, open_data, shards_of
from indexed.samples.gpt import GPTDataset
from indexed.samples.packed import PackedDataset
from indexed.samples.splits import Sources, build_split
from indexed.samples.windows import Windows
from indexed.storage.array_cache import Arrays


def _check_indices(data: Data) -> Arrays:
    for shard in shards_of(data):
        check_lengths(shard.index)
    return {}


class Blend(NamedTuple):
    names: list[str]
    weights: list[float] | None


class Split(NamedTuple):
    plan: SplitPlan
    sources: Sources
    requested: int | None  # None is one epoch.

    def check_not_empty(self) -> None:
        name = self.plan.name
        for part, label in zip(self.plan.parts, self.sources.labels, strict=True):
            if not part.documents:
                raise OptionError(
                    f"the {name} split of {label} is empty, as its share rounds to no document: raise that "
                    "share in `split`" + ("" if name == "train" else ", or set it to 0")
                )


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """`data` is one blend for `split` to cut, or a blend for each split."""

    data: Blend | dict[str, Blend]
    split: str
    num_samples: Sequence[int | None]
    steps: int | None  # None is as many as one epoch gives.
    schedule: BatchSchedule
    eval_batch_size: int
    seq_length: int
    seed: int = 1234
    cache_dir: str | None = None
    mmap: bool = True
    legacy: bool = False
    surplus: float = SURPLUS
    exact_epochs: int | None = None
    shuffle_each_epoch: bool = False
    packed: bool = False  # Whether the samples are `PackedDataset`'s, and not `GPTDataset`'s.
    long_documents: str = "split"
    cyclic: bool = False

    def order_options(self, split_name: str) -> dict[str, Any]:
        """What `Windows` or `PackedDataset` takes, beside the data and the part of it."""
        options = {"seq_length": self.seq_length, "seed": self.seed}
        if self.packed:
            return {**options, "long_documents": self.long_documents}
        epochs = self.exact_epochs if split_name == "train" else None
        return {**options, "shuffle_each_epoch": self.shuffle_each_epoch, "exact_epochs": epochs}

    def open_splits(self, *, train_only: bool = False, remember_check: bool = False) -> list[Split]:
        """The splits that have data, train first. Nothing is built.

        Each index is read whole to check it, unless `remember_check` finds that done in the cache.
        """
        kind = PackedDataset if self.packed else GPTDataset
        wanted = [self.num_samples[0], 0, 0] if train_only else self.num_samples
        sizing: dict[str, Any] = {"legacy": self.legacy, "surplus": self.surplus}

        @cache
        def opened(name: str) -> Data:
            data = open_data(name, mmap=self.mmap)
            if remember_check:
                cached_indices("sound", data, None, partial(_check_indices, data), self.cache_dir)
            else:
                _check_indices(data)
            return data

        def open_blend(blend: Blend) -> tuple[Sources, list[int]]:
            self._check_blend(blend)
            data = list(map(opened, blend.names))
            return Sources(data, *blend), list(map(kind.splittable_count, data))

        splits = []
        if isinstance(self.data, Blend):
            sources, counts = open_blend(self.data)
            plans = plan_shared_splits(counts, sources.weights, self.split, wanted, **sizing)
            splits = [Split(plan, sources, size) for plan, size in zip(plans, wanted, strict=True) if plan]
        else:
            for name, size in zip(SPLIT_NAMES[:1] if train_only else SPLIT_NAMES, wanted, strict=False):
                if name in self.data:
                    sources, counts = open_blend(self.data[name])
                    plan = plan_own_split(name, counts, sources.weights, size, **sizing)
                    splits.append(Split(plan, sources, size))
        if not splits or splits[0].plan.name != "train":
            raise OptionError("the run has no training data: give it a share in `split`, or data of its own")
        for split in splits:
            if split.requested != 0:
                split.check_not_empty()
        return splits

    def _check_blend(self, blend: Blend) -> None:
        names, weights = blend
        if not names:
            raise OptionError("a list of data paths is empty: give at least one prefix")
        if weights is None:
            if self.legacy and len(names) > 1:
                raise OptionError("the older generation blends only by weights: put one before each prefix")
            return
        # The older generation accepts a weight of 0 beside others.
        kept = [at for at, weight in enumerate(weights) if weight or not (self.legacy and any(weights))]
        check_weights([weights[at] for at in kept], [names[at] for at in kept])
        if self.num_samples[0] is None and (len(names) > 1 or self.legacy or isinstance(self.data, Blend)):
            raise OptionError(
                "a blend by weights has no length of its own: give `train_iters` or `train_samples`"
            )


class SplitIndices(NamedTuple):
    """A split's sample indices. `blend` has each item's dataset and sample, or is None for one dataset."""

    datasets: Sequence[Any]
    blend: tuple[np.ndarray, np.ndarray] | None

    @property
    def length(self) -> int:
        return len(self.datasets[0] if self.blend is None else self.blend[0])

    def locate(self, index: int) -> tuple[int, int]:
        if self.blend is None:
            return 0, index
        owner = self.blend[0].item(index)
        # In the older generation's blend, a dataset that runs out starts again.
        return owner, self.blend[1].item(index) % len(self.datasets[owner])


def _legacy_indices(run: TrainingRun, split: Split) -> SplitIndices:
    """`build_split` would rebuild a dataset that falls short among the spare samples, in another order."""
    plan, options = split.plan, run.order_options(split.plan.name)
    datasets = [
        Windows(
            data, documents=part.documents, num_samples=part.num_samples, cache_dir=run.cache_dir, **options
        )
        for data, part in zip(split.sources.data, plan.parts, strict=True)
    ]
    if plan.weights is None or plan.size is None:
        return SplitIndices(datasets, None)
    shares = np.array(normalized(plan.weights))
    blend = cached_legacy_blend(datasets[0].data.path_prefix, shares, plan.size, run.cache_dir)
    return SplitIndices(datasets, (blend["ids"], blend["samples"]))


def open_indices(run: TrainingRun, split: Split) -> SplitIndices:
    """Opens the cache entries that training itself uses, and builds those that are missing."""
    if run.legacy:
        return _legacy_indices(run, split)
    kind, options = PackedDataset if run.packed else Windows, run.order_options(split.plan.name)
    built = build_split(kind, split.plan, split.sources, run.cache_dir, True, options)
    if isinstance(built, BlendedDataset):
        return SplitIndices(built.datasets, (built.dataset_index, built.dataset_sample_index))
    return SplitIndices([built], None)


def build_cache(run: TrainingRun, split: Split) -> None:
    """Every entry that `build_splits` or this generation's drop-in would otherwise build."""
    plan, has_drop_in = split.plan, not (run.packed or run.shuffle_each_epoch)
    # A split of 0 samples is built only by the drop-ins, and by the older one only if it is no blend.
    if split.requested == 0 and not (
        has_drop_in and all(part.documents for part in plan.parts) and not (run.legacy and plan.blended)
    ):
        return
    indices = open_indices(run, split)
    if plan.blended and has_drop_in and not run.legacy:
        # megatron-core's drop-in does not look beside the data, and cuts any blend short by weights.
        lengths = [len(dataset) for dataset in indices.datasets]
        shares = lengths if plan.size is None else normalized(plan.weights or lengths)
        cached_blend(None, np.array(shares), indices.length, run.cache_dir, True)
