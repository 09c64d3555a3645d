"""What the surrounding Megatron knows: its arguments, tokenizer and ranks. All of it may be absent.

Nothing here imports Megatron. A host that the script has not imported has no state to read.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed


def _ask(module: str, function: str) -> Any:
    answer: Callable[[], Any] | None = getattr(sys.modules.get(module), function, None)
    try:
        return answer() if answer else None
    except AssertionError:  # Megatron's way to say "not initialised yet".
        return None


def get_args() -> Any:
    """The host's arguments, or None."""
    return _ask("megatron", "get_args")


def argument(name: str, default: Any = None) -> Any:
    """One of the host's arguments. If it is missing or None, the default."""
    value = getattr(get_args(), name, None)
    return default if value is None else value


def is_deepspeed() -> bool:
    """Whether the host is Megatron-DeepSpeed, going by an argument that it alone has."""
    return hasattr(get_args(), "train_data_exact_num_epochs")


def get_tokenizer() -> Any:
    """The host's tokenizer, or None."""
    return _ask("megatron", "get_tokenizer")


def data_parallel() -> tuple[int, int]:
    """This process's rank among the copies of the model, and their number."""
    for module in ("megatron.core.parallel_state", "megatron.mpu"):
        if size := _ask(module, "get_data_parallel_world_size"):
            return _ask(module, "get_data_parallel_rank"), size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
