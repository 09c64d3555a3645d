"""What `megatron.core.datasets.utils` offers: the splits, and blends as a command line gives them."""

import logging
from enum import Enum
from typing import Any

import torch

from indexed.order.blend import Numbers, normalized
from indexed.order.blend_spec import parse_blend

Blend = tuple[list[str], list[float] | None]


class Split(Enum):
    train = 0
    valid = 1
    test = 2


def compile_helpers() -> None:
    """Succeeds without a compiler, as our helpers need no build step."""


def log_single_rank(logger: logging.Logger, *args: Any, rank: int = 0, **kwargs: Any) -> None:
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == rank:
        logger.log(*args, **kwargs)


def normalize(weights: Numbers) -> list[float]:
    return normalized(weights)


def get_blend_from_list(blend: list[str] | None) -> Blend | None:
    """Prefixes and weights from ["30", "a", "70", "b"]. Any other list is all prefixes."""
    if blend is None:
        return None
    prefixes, weights = parse_blend(blend)
    return prefixes, weights
