"""Finalizing and reading against megatron-core, and merging against cat."""

import filecmp
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from benchmarks.harness import Row, Setting, best_seconds, speedup, time_ratio
from indexed.format.builder import MMapIndexedDatasetBuilder
from indexed.format.merge import merge
from indexed.format.reader import MMapIndexedDataset


def rows(setting: Setting) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder:
        yield _finalize(Path(folder), 5_000_000)
        yield _random_reads(str(Path(folder, "theirs")), 200_000)
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder:
        yield _merge(Path(folder), 50_000)


def _random_documents(count: int, longest: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, longest, count)
    return generator.integers(0, 50257, lengths.sum(), np.uint16), lengths


def _finalize(folder: Path, count: int) -> Row:
    tokens, lengths = _random_documents(count, 32)

    def seconds(builder: Any, name: str) -> float:
        start = time.perf_counter()
        builder.finalize(str(folder / f"{name}.idx"))
        return time.perf_counter() - start

    baseline, best = [], []
    for _ in range(3):
        _remove(folder, "theirs", "ours")
        # The state that add_item and end_document would leave, without the minute they would take.
        theirs = IndexedDatasetBuilder(str(folder / "theirs.bin"), np.uint16)
        theirs.add_document(tokens, lengths.tolist())
        theirs.document_indices = list(range(count + 1))
        baseline.append(seconds(theirs, "theirs"))
        ours = MMapIndexedDatasetBuilder(folder / "ours.bin", np.uint16)
        ours.add_documents(tokens, lengths)
        best.append(seconds(ours, "ours"))
    for suffix in (".bin", ".idx"):
        _require(filecmp.cmp(folder / f"ours{suffix}", folder / f"theirs{suffix}", shallow=False), suffix)
    return speedup(f"Finalize {count:,} sequences", min(baseline), min(best), at_least=30)


def _random_reads(prefix: str, count: int) -> Row:
    theirs, ours = IndexedDataset(prefix), MMapIndexedDataset(prefix)
    order = np.random.default_rng(0).integers(0, len(ours), count).tolist()
    _require(all(np.array_equal(ours[at], theirs[at]) for at in order), "sequences")

    def read_all(data: Any) -> None:
        for at in order:
            data[at]

    baseline, best = best_seconds(lambda: read_all(theirs), lambda: read_all(ours))
    return speedup("Random `data[i]`", baseline / count, best / count, at_least=2)


def _merge(folder: Path, documents_per_part: int) -> Row:
    parts = [folder / f"part{number}" for number in range(8)]
    for number, part in enumerate(parts):
        with MMapIndexedDatasetBuilder(part, np.uint16) as builder:
            builder.add_documents(*_random_documents(documents_per_part, 2048, number))

    def ours() -> None:
        _remove(folder, "merged")
        merge(parts, folder / "merged")

    def cat() -> None:
        _remove(folder, "cat")
        for suffix in (".bin", ".idx"):
            with open(folder / f"cat{suffix}", "wb") as output:
                subprocess.run(["cat", *(f"{part}{suffix}" for part in parts)], stdout=output, check=True)

    baseline, best = best_seconds(cat, ours, rounds=5)
    _require(filecmp.cmp(folder / "cat.bin", folder / "merged.bin", shallow=False), "merged tokens")
    megabytes = (folder / "merged.bin").stat().st_size / 1e6
    return time_ratio(f"Merge {megabytes:.0f} MB, against `cat`", baseline, best, at_most=1.3)


def _remove(folder: Path, *names: str) -> None:
    """Both sides start without old output, since freeing its pages takes time too."""
    for name in names:
        for path in folder.glob(f"{name}.*"):
            path.unlink()


def _require(same: bool, what: str) -> None:
    if not same:
        raise RuntimeError(f"the two sides gave different {what}")
