"""The db-build task: each dataset's blocks, their counts, and the merged tables."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from indexed.errors import OptionError
from indexed.executors.base import Executor
from indexed.format.shards import Shard
from indexed.retro.blocks import Blocks, OnBlocks, stored_key, write_hdf5
from indexed.retro.chunks import database_key, table_path
from indexed.retro.db_blocks import Chunking, individual_blocks
from indexed.retro.db_text import ChunkDecoder
from indexed.retro.project import Project
from indexed.retro.publishing import Changes, work_folder, work_root
from indexed.samples.base import whole_number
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
    """Make what is missing, in work folders, and return each dataset's counts.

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
    tables = {
        "sampled": [range(count) for count in sampled],
        "valid": [range(info["n_chunks_train"], info["n_chunks"]) for info in infos],
        "train": [range(info["n_chunks_train"]) for info in infos],
    }
    for name, parts in tables.items():
        key, path = _table_key(project, name, infos), find_table(project, name, infos)
        if stored_key(path) != key:
            with write_hdf5(path, key) as file:
                count = sum(map(len, parts))
                _fill(file.create_dataset("chunks", (count, 5), np.uint32), _chunk_rows(all_blocks, parts))
                file["n_written"] = np.array([count], np.uint64)
                if name == "train":
                    ends = [info["n_docs_train"] for info in infos]
                    offsets = file.create_dataset("doc_offsets", (sum(ends), 3), np.uint64)
                    _fill(offsets, _offset_rows(all_blocks, ends))
    return infos


def _table_key(project: Project, name: str, infos: list[Info]) -> str:
    if name == "sampled":
        return database_key(project) + content_key([info["n_chunks_sampled"] for info in infos])
    return database_key(project)


def find_table(project: Project, name: str, infos: list[Info] | None) -> Path:
    """The published table if it fits `infos`, or if there are none. Else its place in a work folder."""
    final = table_path(project, name)
    if infos is None or stored_key(final) == (key := _table_key(project, name, infos)):
        return final
    return work_folder(project, "db-build", key) / final.name


def has_unpublished_db(project: Project) -> bool:
    """Whether a run that did not finish has left a whole database for this project's settings."""
    is_begun = work_root(project, "db-build").exists()
    return is_begun and not any(blocks.missing() for blocks in individual_blocks(project))


def db_changes(project: Project, infos: list[Info]) -> Changes:
    """What publishes the database that `merge_db` described with `infos`."""
    text = json.dumps(infos, indent=4).encode()
    changes = Changes(texts={project.db_dir / "indexed_dataset_infos.json": text})
    for blocks in individual_blocks(project):
        changes |= blocks.changes()
    for name in ("sampled", "valid", "train"):
        if (path := find_table(project, name, infos)) != table_path(project, name):
            changes.moves[path] = table_path(project, name)
    return changes


def _count(blocks: Blocks, train_documents: int) -> Info:
    blocks.require("db-build")
    valid = train = invalid = 0
    for block in blocks:
        with blocks.open(block) as file:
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
