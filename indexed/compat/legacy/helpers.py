"""The functions of Megatron's C++ extension. All but one are the same in megatron-core."""

import numpy as np

from indexed.compat.core import helpers_cpp
from indexed.compat.core.helpers_cpp import build_blending_indices, build_blocks_mapping, build_mapping
from indexed.compat.legacy import host

__all__ = ["build_blending_indices", "build_blocks_mapping", "build_mapping", "build_sample_idx"]


def build_sample_idx(
    sizes: np.ndarray, doc_idx: np.ndarray, seq_length: int, num_epochs: int, tokens_per_epoch: int
) -> np.ndarray:
    build = helpers_cpp.build_sample_idx_int64 if host.is_deepspeed() else helpers_cpp.build_sample_idx_int32
    return build(sizes, doc_idx, seq_length, num_epochs, tokens_per_epoch)
