"""megatron-core's index builders."""

import numpy as np

from indexed.compat.core.helpers_cpp import *  # noqa: F403
from indexed.compat.core.helpers_cpp import build_sample_idx_int32


def build_sample_idx(
    sizes: np.ndarray,
    document_indices: np.ndarray,
    sequence_length: int,
    num_epochs: int,
    tokens_per_epoch: int,
    drop_last_partial_sequence: bool = True,
    add_extra_token_to_sequence: bool = True,
) -> np.ndarray:
    """The sample index, in 32 bits where they suffice."""
    options = drop_last_partial_sequence, add_extra_token_to_sequence
    return build_sample_idx_int32(
        sizes, document_indices, sequence_length, num_epochs, tokens_per_epoch, *options
    )
