"""The db-build task: each dataset's blocks, their counts, and the merged tables."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from indexed.errors import OptionError
from indexed.executors.base import Executor
from indexed.format.shards import Shard
from indexed.retro.blocks import Blocks, OnBlocks, open_hdf5, stored_key, write_hdf5
from indexed.retro.chunks import database_key, table_path
from indexed.retro.db_blocks import Chunking, individual_blocks
from indexed.retro.db_text import ChunkDecoder
from indexed.retro.project import Project
from indexed.samples.base import whole_number
from indexed.storage.atomic import atomic_write
from indexed.storage.cache import content_key
from indexed.text.engines import choose_engine

Info = dict[str, Any]
TrainingSize = int | Callable[[int], int] | None


def build_db(
    project: Project,
    *,
    ntrain: TrainingSize = None,
    executor: Executor | None = None,
    shard: Shard | None = None,
    validate: float | None = None,
    progress: OnBlocks | None = None,
) -> list[Info] | None:
    """Make what is missing, and return each dataset's counts.

    `ntrain` is the size of the sampled table, or a function from the number of train chunks to a size to
    aim for. None takes them all. A `shard` makes only its own blocks, and `validate` only checks that
    fraction of the blocks: both return None.
    """
    if ntrain is not None and not callable(ntrain):
        ntrain = whole_number("`index_ntrain`", ntrain, at_least=0)
    all_blocks = individual_blocks(project)
    if validate is not None or any(blocks.missing(shard) for blocks in all_blocks):
        tools = ChunkDecoder(project.gpt), choose_engine(project.bert)
        how: dict[str, Any] = {"executor": executor, "shard": shard, "progress": progress}
        for data, blocks in zip(project.datasets, all_blocks, strict=True):
            task = Chunking(data, project.chunk_length, project.eod, *tools)
            if validate is None:
                blocks.run(task, **how)
            else:
                blocks.validate(task, validate, task_name="db-build", **how)
    return merge_db(project, ntrain=ntrain) if validate is None and shard is None else None


def merge_db(project: Project, *, ntrain: TrainingSize = None) -> list[Info]:
    """From complete blocks to the infos and the merged tables. Tables that are up to date stay."""
    all_blocks = individual_blocks(project)
    infos = [
        {"ratio": ratio, "prefix": prefix, **_count(blocks, train.stop)}
        for (prefix, ratio), blocks, train in zip(
            project.data.items(), all_blocks, project.documents("train"), strict=True
        )
    ]
    sampled = _sampled_counts(infos, ntrain)
    for info, count in zip(infos, sampled, strict=True):
        info["n_chunks_sampled"] = count
    key = database_key(project)
    tables = {
        "sampled": (key + content_key(sampled), [range(count) for count in sampled]),
        "valid": (key, [range(info["n_chunks_train"], info["n_chunks"]) for info in infos]),
        "train": (key, [range(info["n_chunks_train"]) for info in infos]),
    }
    for name, (table_key, parts) in tables.items():
        if stored_key(path := table_path(project, name)) != table_key:
            with write_hdf5(path, table_key) as file:
                count = sum(map(len, parts))
                _fill(file.create_dataset("chunks", (count, 5), np.uint32), _chunk_rows(all_blocks, parts))
                file["n_written"] = np.array([count], np.uint64)
                if name == "train":
                    ends = [info["n_docs_train"] for info in infos]
                    offsets = file.create_dataset("doc_offsets", (sum(ends), 3), np.uint64)
                    _fill(offsets, _offset_rows(all_blocks, ends))
    with atomic_write(project.db_dir / "indexed_dataset_infos.json") as file:
        file.write(json.dumps(infos, indent=4).encode())
    return infos


def _count(blocks: Blocks, train_documents: int) -> Info:
    blocks.require("db-build")
    valid = train = invalid = 0
    for block in blocks:
        with open_hdf5(block.path) as file:
            valid += len(file["chunks_valid"])
            invalid += len(file["chunks_invalid"])
            if block.start < train_documents:
                train += int(file["doc_offsets"][min(block.end, train_documents) - block.start - 1, 1])
    return {
        "n_docs": blocks.total,
        "n_docs_train": train_documents,
        "n_chunks": valid,
        "n_chunks_train": train,
        "n_chunks_invalid": invalid,
    }


def _sampled_counts(infos: list[Info], ntrain: TrainingSize) -> list[int]:
    available = [info["n_chunks_train"] for info in infos]
    if not sum(available):
        raise OptionError("the training documents hold no text to retrieve: give more data, or check `split`")
    size = ntrain(sum(available)) if callable(ntrain) else ntrain
    if size is None or (callable(ntrain) and size >= sum(available)):
        return available
    total = sum(info["ratio"] for info in infos)
    counts = [int(size * info["ratio"] / total) for info in infos]
    if callable(ntrain):  # What a small dataset or the rounding leaves open, the others make up for.
        counts = list(map(min, counts, available))
        for at, limit in enumerate(available):
            counts[at] = min(limit, counts[at] + size - sum(counts))
    for info, count, limit in zip(infos, counts, available, strict=True):
        if count > limit:
            raise OptionError(
                f"`index_ntrain={size}` takes {count:,} chunks from {info['prefix']}, which has "
                f"{limit:,} for training: lower it, or leave it out"
            )
    return counts


def _fill(table: Any, pieces: Iterator[np.ndarray]) -> None:
    start = 0
    for rows in filter(len, pieces):
        table[start : start + len(rows)] = rows
        start += len(rows)


def _chunk_rows(all_blocks: list[Blocks], parts: list[range]) -> Iterator[np.ndarray]:
    for number, (blocks, part) in enumerate(zip(all_blocks, parts, strict=True)):
        seen = 0
        for block in blocks:
            if seen >= part.stop:
                break
            rows = blocks.read(block, "chunks_valid").reshape(-1, 4)
            yield np.insert(rows[max(0, part.start - seen) : part.stop - seen], 0, number, axis=1)
            seen += len(rows)


def _offset_rows(all_blocks: list[Blocks], ends: list[int]) -> Iterator[np.ndarray]:
    chunks_before = np.uint64(0)
    for number, (blocks, end) in enumerate(zip(all_blocks, ends, strict=True)):
        for block in blocks:
            if block.start >= end:
                break
            rows = blocks.read(block, "doc_offsets")[: end - block.start]
            rows[:, 1] += chunks_before
            chunks_before = rows[-1, 1]
            yield np.insert(rows, 0, number, axis=1)
