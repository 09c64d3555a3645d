"""From a config to the train, valid and test datasets, as megatron-core builds them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import numpy as np
import torch

from indexed.compat.core.blended_dataset import BlendedDataset
from indexed.compat.core.blended_megatron_dataset_config import BlendedMegatronDatasetConfig, SplitMatrix
from indexed.compat.core.megatron_dataset import LowLevelDataset, MegatronDataset
from indexed.compat.core.utils import Blend, Split
from indexed.errors import OptionError
from indexed.order.blend import check_weights
from indexed.order.split import interval_range
from indexed.order.split_plan import Sizing, size_split

MidLevelDataset = MegatronDataset
TopLevelDataset = BlendedDataset | MidLevelDataset
DistributedDataset = TopLevelDataset | LowLevelDataset | torch.utils.data.Dataset


class _SizeMissingError(OptionError, AssertionError):
    """Megatron's callers know this fault as an AssertionError."""


def _rank_zero_first(build: Callable[[], Any], synchronize: bool) -> Any:
    if not (synchronize and torch.distributed.is_initialized()):
        return build()
    if torch.distributed.get_rank() != 0:
        torch.distributed.barrier()
        return build()
    built = build()
    torch.distributed.barrier()
    return built


def _is_wanted(is_built_on_rank: Callable[[], bool]) -> bool:
    return not torch.distributed.is_initialized() or is_built_on_rank()


class BlendedMegatronDatasetBuilder:
    """Builds `sizes` samples of each split with `cls`, on the ranks where `is_built_on_rank()`.

    Our own classes need no barrier, since any rank may build their indices. Other classes may rely on
    rank 0 going first, so for them every rank must call `build`, as in Megatron.
    """

    def __init__(
        self,
        cls: type[MegatronDataset],
        sizes: Sequence[int | None],
        is_built_on_rank: Callable[[], bool],
        config: BlendedMegatronDatasetConfig,
    ) -> None:
        self.cls, self.sizes, self.is_built_on_rank, self.config = cls, sizes, is_built_on_rank, config
        for split, blend in zip(Split, config.blend_per_split or [config.blend] * len(Split), strict=True):
            if blend is not None and blend[1] is not None:
                check_weights(blend[1], blend[0])
                if sizes[split.value] is None:
                    raise _SizeMissingError(
                        f"the {split.name} split is a blend by weights, which has no length of its own: "
                        "give it a size, or list the datasets without weights"
                    )

    def build(self) -> list[Any]:
        """Train, valid and test, each None if it has no data or this rank does not build."""
        is_ours = self.cls.__module__.startswith(f"{__package__}.")
        return _rank_zero_first(
            self._build_blended_dataset_splits, not (is_ours or self.config.fast_cache_load)
        )

    @staticmethod
    def build_generic_dataset(
        cls: Callable[..., Any], is_built_on_rank: Callable[[], bool], synchronize_ranks: bool, *args: Any
    ) -> Any:
        return _rank_zero_first(
            lambda: cls(*args) if _is_wanted(is_built_on_rank) else None, synchronize_ranks
        )

    def _build_blended_dataset_splits(self) -> list[Any]:
        config = self.config
        if config.split_matrix is None:
            blends = zip(Split, config.blend_per_split or (), strict=True)
            return [None if blend is None else self._own_split(split, blend) for split, blend in blends]
        if config.blend is None:
            return self._build_megatron_dataset_splits(None, config.split_matrix, self.sizes)
        prefixes, weights = config.blend
        if len(prefixes) == 1 and weights is None:
            return self._build_megatron_dataset_splits(prefixes[0], config.split_matrix, self.sizes)
        return self._blends(config.blend, config.split_matrix)

    def _own_split(self, split: Split, blend: Blend) -> Any:
        prefixes, at = blend[0], split.value
        whole: SplitMatrix = [(0.0, 1.0) if other is split else None for other in Split]
        if len(prefixes) == 1:
            return self._build_megatron_dataset_splits(prefixes[0], whole, self.sizes)[at]
        if not (split is Split.valid and self.config.multiple_validation_sets):
            return self._blends(blend, whole)[at]
        if self.config.full_validation and self.sizes[at] is not None:
            raise OptionError(
                f"full_validation reads each set once: its size must be None, not {self.sizes[at]}"
            )
        return [self._build_megatron_dataset_splits(prefix, whole, self.sizes)[at] for prefix in prefixes]

    def _blends(self, blend: Blend, matrix: SplitMatrix) -> list[Any]:
        if not _is_wanted(self.is_built_on_rank):
            return [None] * len(Split)
        (prefixes, weights), surplus = blend, self.config.mid_level_dataset_surplus
        plans = [
            size_split(split.name, len(prefixes), weights, size, surplus=surplus) if part else None
            for split, part, size in zip(Split, matrix, self.sizes, strict=False)
        ]
        requests = [[plan.requests[at] if plan else None for plan in plans] for at in range(len(prefixes))]
        with ThreadPoolExecutor(self.config.num_dataset_builder_threads) as pool:
            jobs = [
                pool.submit(copy_context().run, self._build_megatron_dataset_splits, prefix, matrix, sizes)
                for prefix, sizes in zip(prefixes, requests, strict=True)
            ]
        parts = zip(*(job.result() for job in jobs), strict=True)
        return [
            None if plan is None else self._blend(list(datasets), plan)
            for datasets, plan in zip(parts, plans, strict=False)
        ]

    def _blend(self, datasets: list[Any], plan: Sizing) -> BlendedDataset:
        if plan.weights is not None:
            return BlendedDataset(datasets, plan.weights, plan.size, self.config)
        lengths = [len(dataset) for dataset in datasets]
        size = None if plan.size is None else min(plan.size, sum(lengths))
        return BlendedDataset(datasets, lengths, size, self.config)

    def _build_megatron_dataset_splits(
        self, dataset_path: str | None, split: SplitMatrix, sizes: Sequence[int | None]
    ) -> list[Any]:
        built: list[Any] = [None] * len(Split)
        if not _is_wanted(self.is_built_on_rank):
            return built
        data = self.cls.build_low_level_dataset(dataset_path, self.config)
        count = self.cls.numel_low_level_dataset(data)
        for name, part, size in zip(Split, split, sizes, strict=False):
            if part is not None:
                span = interval_range(part, count)
                indices = np.arange(span.start, span.stop, dtype=np.int32 if span.stop <= 2**31 else np.int64)
                built[name.value] = self.cls(data, dataset_path, indices, size, name, self.config)
        return built
