"""A split's indices, opened from the very cache entries that training uses, or built into them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from indexed.audit.runs.training_run import Split, TrainingRun
from indexed.order.blend import normalized
from indexed.samples.blended import BlendedDataset, cached_blend, cached_legacy_blend
from indexed.samples.packed import PackedDataset
from indexed.samples.splits import build_split
from indexed.samples.windows import Windows


class Served(NamedTuple):
    """`blend` is each item's dataset and its sample there. None where one dataset is the split itself."""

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


def _serve_older(run: TrainingRun, split: Split) -> Served:
    """`build_split` would rebuild a dataset that falls short among the spare samples, in another order."""
    plan, options = split.plan, run.order_options(split.plan.name)
    datasets = [
        Windows(
            data, documents=part.documents, num_samples=part.num_samples, cache_dir=run.cache_dir, **options
        )
        for data, part in zip(split.sources.data, plan.parts, strict=True)
    ]
    if plan.weights is None or plan.size is None:
        return Served(datasets, None)
    shares = np.array(normalized(plan.weights))
    blend = cached_legacy_blend(datasets[0].data.path_prefix, shares, plan.size, run.cache_dir)
    return Served(datasets, (blend["ids"], blend["samples"]))


def serve(run: TrainingRun, split: Split) -> Served:
    if run.legacy:
        return _serve_older(run, split)
    kind, options = PackedDataset if run.packed else Windows, run.order_options(split.plan.name)
    built = build_split(kind, split.plan, split.sources, run.cache_dir, True, options)
    if isinstance(built, BlendedDataset):
        return Served(built.datasets, (built.dataset_index, built.dataset_sample_index))
    return Served([built], None)


def build_cache(run: TrainingRun, split: Split) -> None:
    """Every entry that `build_splits` or this generation's drop-in would otherwise build."""
    plan, has_drop_in = split.plan, not (run.packed or run.shuffle_each_epoch)
    # A split of 0 samples is built only by the drop-ins, and by the older one only if it is no blend.
    if split.requested == 0 and not (
        has_drop_in and all(part.documents for part in plan.parts) and not (run.legacy and plan.blended)
    ):
        return
    served = serve(run, split)
    if plan.blended and has_drop_in and not run.legacy:
        # megatron-core's drop-in does not look beside the data, and cuts any blend short by weights.
        lengths = [len(dataset) for dataset in served.datasets]
        shares = lengths if plan.size is None else normalized(plan.weights or lengths)
        cached_blend(None, np.array(shares), served.length, run.cache_dir, True)
