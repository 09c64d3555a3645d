"""A training run, as far as it decides which data is read when."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from indexed.audit.lengths import check_lengths
from indexed.audit.runs.schedule import BatchSchedule
from indexed.errors import OptionError
from indexed.order.blend import SURPLUS, check_weights
from indexed.order.split import SPLIT_NAMES
from indexed.order.split_plan import SplitPlan, plan_own_split, plan_shared_splits
from indexed.samples.data import Data, cached_indices, open_data, shards_of
from indexed.samples.gpt import GPTDataset
from indexed.samples.packed import PackedDataset
from indexed.samples.splits import Sources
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
                    "share in --split" + ("" if name == "train" else ", or set it to 0")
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
    legacy: bool = False
    surplus: float = SURPLUS
    exact_epochs: int | None = None
    shuffle_each_epoch: bool = False
    long_documents: str | None = None  # Given for `PackedDataset`, and only for it.
    cyclic: bool = False

    @property
    def packed(self) -> bool:
        return self.long_documents is not None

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
            data = open_data(name)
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
            raise OptionError(
                "the run has no training data: give it a share in --split, or --train-data-path"
            )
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
                "a blend by weights has no length of its own: give --train-iters or --train-samples"
            )
