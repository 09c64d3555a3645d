"""`megatron.data.dataset_utils`: splits, blend sizes, and the builder of BERT, T5 and ICT datasets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from indexed.errors import OptionError
from indexed.order.blend import blend_sizes, check_weights
from indexed.order.split import legacy_bounds, split_fractions


def compile_helper() -> None:
    """There is nothing to compile."""


def get_train_valid_test_split_(splits_string: str, size: int) -> list[int]:
    """The four edges that cut `size` things into train, valid and test."""
    return legacy_bounds(split_fractions(splits_string, legacy=True), int(size))


def get_datasets_weights_and_num_samples(
    data_prefix: Sequence[Any], train_valid_test_num_samples: Any
) -> tuple[list[str], list[float], list[Any]]:
    """The prefixes of `[weight, prefix, ...]`, their shares, and what each is asked for: one size or several."""
    try:
        pairs = list(zip(map(float, data_prefix[::2]), data_prefix[1::2], strict=True))
    except (ValueError, TypeError):
        pairs = []
    if not pairs:
        raise OptionError(f"a blend is a list such as [0.7, PREFIX, 0.3, PREFIX], not {data_prefix!r}")
    weights, prefixes = [weight for weight, _ in pairs], [str(prefix).strip() for _, prefix in pairs]
    # This generation accepts a weight of 0, so long as another is above it.
    weighted = [pair for pair in pairs if pair[0]] or pairs
    check_weights([weight for weight, _ in weighted], [prefix for _, prefix in weighted])
    shares = blend_sizes(weights, 0, legacy=True).weights
    if not np.ndim(train_valid_test_num_samples):
        return prefixes, shares, blend_sizes(weights, train_valid_test_num_samples, legacy=True).requests
    by_split = [blend_sizes(weights, size, legacy=True).requests for size in train_valid_test_num_samples]
    return prefixes, shares, [list(requests) for requests in zip(*by_split, strict=True)]
