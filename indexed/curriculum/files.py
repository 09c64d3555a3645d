"""The analyzer's result files, under DeepSpeed's names."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from indexed.errors import OutputExistsError
from indexed.format.header import MAGIC
from indexed.format.paths import bin_path, idx_path, manifest_path
from indexed.format.reader import MMapIndexedDataset
from indexed.format.writer import StagedDataset
from indexed.storage.atomic import StrPath
from indexed.storage.commit import Staging
from indexed.storage.places import refuse_inputs

SUM = "metric_value"
RANKING = "index_to_sample"
MERGED = "_percentile_merged"
RESULT_FILES = (SUM, "sample_to_metric", "index_to_metric", RANKING, RANKING + MERGED)


def metric_prefix(save: StrPath, metric: str, what: str) -> str:
    return str(Path(save, metric, f"{metric}_{what}"))


def open_numbers(prefix: StrPath) -> MMapIndexedDataset:
    """One of these files, whoever wrote it. In them, dtype code 7 is DeepSpeed's uint32."""
    data = MMapIndexedDataset(prefix)
    return MMapIndexedDataset(prefix, dtype=np.uint32) if data.dtype == np.float32 else data


def read_numbers(prefix: StrPath) -> np.ndarray:
    data = open_numbers(prefix)
    return data.read(0, data.token_count)


class Table(NamedTuple):
    """The content of one pair of files."""

    numbers: np.ndarray
    lengths: np.ndarray | Sequence[int]
    # As int32 or int64, since Megatron and DeepSpeed disagree on the codes of unsigned types.
    always_int64: bool = False
    # DeepSpeed joins some files from parts, which leaves an empty document at the end.
    ends_in_empty_document: bool = False

    def write(self, prefix: Path) -> None:
        limits = np.iinfo(np.int32)
        fits = limits.min <= self.numbers.min(initial=0) and self.numbers.max(initial=0) <= limits.max
        dtype = np.int32 if fits and not self.always_int64 else np.int64
        documents = [len(self.lengths), 0] if self.ends_in_empty_document else [len(self.lengths)]
        with ExitStack() as resources:
            dataset = StagedDataset(prefix, dtype, multimodal=False, resources=resources)
            dataset.add_documents(self.numbers, self.lengths, documents)
            dataset.write_index()


def ranking_tables(values: np.ndarray) -> dict[str, Table]:
    """The files of a metric that has a value for each sample."""
    order = np.argsort(values, kind="stable")
    ascending = values[order]
    starts = np.flatnonzero(np.concatenate([[True], ascending[1:] != ascending[:-1]]))
    distinct = ascending[starts]
    del ascending
    merged_starts = starts[:: max(1, len(starts) // 100)]
    joined = partial(Table, ends_in_empty_document=True)
    return {
        "sample_to_metric": joined(values, np.ones(len(values), np.int32)),
        "index_to_metric": joined(distinct, np.ones(len(distinct), np.int32)),
        RANKING: joined(order, np.diff(starts, append=len(values))),
        RANKING + MERGED: Table(order, np.diff(merged_starts, append=len(values))),
    }


def check_replaceable(prefix: str, inputs: Collection[str]) -> None:
    """Refuse to write over an input, or over anything but an analyzer's file."""
    refuse_inputs([bin_path(prefix), idx_path(prefix)], inputs)
    start = b""
    with suppress(FileNotFoundError), open(idx_path(prefix), "rb") as file:
        start = file.read(len(MAGIC))
    # A file that was cut short is still ours. Only datasets of tokens have a manifest.
    if not MAGIC.startswith(start) or os.path.exists(manifest_path(prefix)):
        raise OutputExistsError(
            f"{idx_path(prefix)} is not an analyzer's result, and would be replaced: "
            "move it, or choose another `save`"
        )


class StampedFiles:
    """Tables and their stamps, which replace the earlier ones in one commit when the block ends.

    The stamps' paths are the names that the commit locks.
    """

    def __init__(self, *stamps: Path) -> None:
        self._staging = Staging(*stamps)
        self._files: dict[Path, StrPath] = {}
        self._indices: dict[Path, StrPath] = {}
        self._stale: list[str] = []

    def __enter__(self) -> "StampedFiles":
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        with self._staging:
            if error_type is None:
                self._staging.commit(self._files, last=self._indices, remove=self._stale)

    def add_table(self, prefix: str, table: Table) -> None:
        table.write(staged := self._staged(prefix))
        self._files[Path(bin_path(staged))] = bin_path(prefix)
        self._indices[Path(idx_path(staged))] = idx_path(prefix)

    def add_stamp(self, path: Path, stamp: bytes) -> None:
        self._staged(path).write_bytes(stamp)
        self._files[self._staged(path)] = path

    def remove_table(self, prefix: str) -> None:
        self._stale += [bin_path(prefix), idx_path(prefix)]

    def _staged(self, path: StrPath) -> Path:
        return self._staging.folder_beside(path) / Path(path).name
