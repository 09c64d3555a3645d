"""The analyzer's result files, under DeepSpeed's names."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from indexed.format.builder import MMapIndexedDatasetBuilder
from indexed.format.reader import MMapIndexedDataset
from indexed.storage.atomic import StrPath

MERGED = "_percentile_merged"


def metric_prefix(save: StrPath, metric: str, what: str) -> str:
    return str(Path(save, metric, f"{metric}_{what}"))


def open_numbers(prefix: StrPath) -> MMapIndexedDataset:
    """One of these files, whoever wrote it. In them, dtype code 7 is DeepSpeed's uint32."""
    data = MMapIndexedDataset(prefix)
    return MMapIndexedDataset(prefix, dtype=np.uint32) if data.dtype == np.float32 else data


def read_numbers(prefix: StrPath) -> np.ndarray:
    data = open_numbers(prefix)
    return data.read(0, data.token_count)


def write_items(
    prefix: str, numbers: np.ndarray, lengths: np.ndarray | Sequence[int], *, wide: bool = False
) -> None:
    """As int32 or int64, since Megatron and DeepSpeed disagree on the codes of unsigned types."""
    limits = np.iinfo(np.int32)
    fits = not wide and limits.min <= numbers.min(initial=0) and numbers.max(initial=0) <= limits.max
    # DeepSpeed joins these three from parts, which leaves an empty document at the end.
    is_joined = not wide and prefix.endswith(("sample_to_metric", "index_to_metric", "index_to_sample"))
    with MMapIndexedDatasetBuilder(f"{prefix}.bin", np.int32 if fits else np.int64) as builder:
        builder.add_documents(numbers, lengths, sequences_per_document=[len(lengths)] + [0] * is_joined)


def write_accumulated(save: StrPath, metric: str, total: np.ndarray) -> tuple[str, np.ndarray]:
    """Returns the file's prefix and numbers."""
    write_items(prefix := metric_prefix(save, metric, "metric_value"), total, [len(total)])
    return prefix, total


def write_per_sample(save: StrPath, metric: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    """Returns the prefix and numbers of the ranking."""
    order = np.argsort(values, kind="stable")
    ascending = values[order]
    starts = np.flatnonzero(np.concatenate([[True], ascending[1:] != ascending[:-1]]))
    distinct = ascending[starts]
    del ascending
    merged_starts = starts[:: max(1, len(starts) // 100)]
    files = {
        "sample_to_metric": (values, np.ones(len(values), np.int32)),
        "index_to_metric": (distinct, np.ones(len(distinct), np.int32)),
        "index_to_sample": (order, np.diff(starts, append=len(values))),
        f"index_to_sample{MERGED}": (order, np.diff(merged_starts, append=len(values))),
    }
    # The files are read together, so no old one may outlast the first new one.
    for what in files:
        Path(f"{metric_prefix(save, metric, what)}.idx").unlink(missing_ok=True)
    for what, (numbers, lengths) in files.items():
        write_items(metric_prefix(save, metric, what), numbers, lengths)
    return metric_prefix(save, metric, "index_to_sample"), order
