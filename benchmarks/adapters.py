"""The GPT and blend targets again, through megatron-core's names."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import blend, gpt
from benchmarks.harness import Row, Setting
from indexed.compat.core import gpt_dataset, helpers_cpp


def rows(
    setting: Setting, *, documents: int = 30_000_000, items: int = 20_000, scale: float = 1.0
) -> Iterator[Row]:
    for row in (
        *gpt.comparisons(setting, _ours, documents=documents, items=items),
        *blend.comparisons(setting, scale, helpers_cpp),
    ):
        yield replace(row, job=f"Drop-in: {row.job}")


def _ours(prefix: str, cache: Path) -> Any:
    return gpt.core_dataset(prefix, cache, gpt_dataset)
