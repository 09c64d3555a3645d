import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.datasets import write_dataset


@pytest.fixture
def host_args(monkeypatch):
    """Give the `megatron` package a `get_args` that knows only these arguments."""
    import megatron

    def set_arguments(**values):
        monkeypatch.setattr(
            sys.modules[megatron.__name__], "get_args", lambda: SimpleNamespace(**values), False
        )

    return set_arguments


@pytest.fixture
def prefixes(tmp_path):
    """Two datasets of 10 sequences, each ending in 1. Ids of the second start at 500."""
    sizes = np.random.RandomState(0).randint(3, 30, (2, 10)).tolist()
    return [
        write_dataset(
            tmp_path / name, [[[*range(low + 30 * at, low + 30 * at + n), 1]] for at, n in enumerate(row)]
        )
        for name, low, row in zip("ab", (10, 500), sizes, strict=True)
    ]
