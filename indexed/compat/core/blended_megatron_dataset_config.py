"""The settings that all of megatron-core's datasets share."""

from dataclasses import dataclass, field
from typing import Any

from indexed.compat.core.utils import Blend, Split
from indexed.errors import OptionError
from indexed.order.blend import SURPLUS
from indexed.order.split import split_fractions, split_intervals

SplitMatrix = list[tuple[float, float] | None]


@dataclass
class BlendedMegatronDatasetConfig:
    """The data is `blend` cut by `split`, or `blend_per_split`, or with neither a mock."""

    random_seed: int
    sequence_length: int
    blend: Blend | None = None
    blend_per_split: list[Blend | None] | None = None
    multiple_validation_sets: bool | None = None
    full_validation: bool | None = None
    split: str | None = None
    split_matrix: SplitMatrix | None = field(init=False, default=None)
    num_dataset_builder_threads: int = 1
    path_to_cache: str | None = None
    mmap_bin_files: bool = True
    mock: bool = field(init=False, default=False)
    tokenizer: Any = None
    mid_level_dataset_surplus: float = SURPLUS
    allow_ambiguous_pad_tokens: bool | None = False
    fast_cache_load: bool = False
    defer_npy_index_mmap: bool = False

    def __post_init__(self) -> None:
        for name in ("fast_cache_load", "defer_npy_index_mmap"):
            if getattr(self, name) and self.path_to_cache is None:
                raise OptionError(f"{name} needs path_to_cache (--data-cache-path)")
        if self.fast_cache_load and self.blend is not None:
            raise OptionError("fast_cache_load does not go with blend (--data-path): give blend_per_split")
        for prefixes, weights in filter(None, [self.blend, *(self.blend_per_split or [])]):
            if weights is not None and len(weights) != len(prefixes):
                raise OptionError(f"{len(weights)} weights for the datasets {prefixes}: give one for each")
        if self.blend_per_split and any(self.blend_per_split):
            if self.blend is not None or self.split is not None:
                raise OptionError("blend_per_split takes the place of blend and split: leave both out")
            if len(self.blend_per_split) != len(Split):
                raise OptionError(
                    f"blend_per_split has {len(self.blend_per_split)} entries: give train, valid and test"
                )
            return
        if self.blend is None:
            self.mock, self.split = True, "1,1,1"
        if self.split is None:
            raise OptionError("blend needs a split, such as '98,1,1'")
        self.split_matrix = convert_split_vector_to_split_matrix(parse_and_normalize_split(self.split))


def parse_and_normalize_split(split: str) -> list[float]:
    return split_fractions(split)


def convert_split_vector_to_split_matrix(
    vector_a: list[float], vector_b: list[float] | None = None
) -> SplitMatrix:
    """Each split's part of [0, 1]; with two vectors, the part that both give it."""
    matrix: SplitMatrix = []
    others = split_intervals(vector_a if vector_b is None else vector_b)
    for a, b in zip(split_intervals(vector_a), others, strict=False):
        low, high = (max(a[0], b[0]), min(a[1], b[1])) if a and b else (0, 0)
        matrix.append((low if low else 0, high) if low < high else None)  # Descriptions spell it 0, not 0.0.
    return matrix
