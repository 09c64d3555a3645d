"""A folder of shards against the same documents in one pair: time an item, and memory in a loader worker."""

import gc
import multiprocessing
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import indexed
from benchmarks.harness import Row, Setting, best_seconds, time_ratio

MORE_MEMORY_MB = 25
SEQ_LENGTH = 512


def rows(
    setting: Setting, *, shards: int = 1000, documents: int = 20_000_000, items: int = 10_000
) -> Iterator[Row]:
    folder = _random_shards(setting.scratch / "shards", shards, documents)
    pair = indexed.merge(folder, setting.scratch / "pair")
    for name, (kind, options) in _kinds().items():
        make = partial(kind, seq_length=SEQ_LENGTH, cache_dir=setting.scratch / "cache", **options)
        single, sharded = make(pair), make(folder)
        order = np.random.default_rng(0).integers(0, len(single), items).tolist()
        for at in order[:100]:
            np.testing.assert_equal(sharded[at], single[at])
        job = f"{name} from {shards:,} shards, against one pair"
        reads = [partial(_read, dataset, order) for dataset in (single, sharded)]
        baseline, best = best_seconds(*reads, rounds=setting.rounds + 1)  # The first round maps the pages.
        yield time_ratio(f"{job}: an item", baseline / items, best / items, at_most=1.5)
        for method in ("fork", "spawn"):
            # New datasets, which like a training run's have read nothing when the workers start.
            before, after = (_worker_megabytes(method, make(data), order) for data in (pair, folder))
            yield Row(
                f"{job}: private memory of a worker, {method}",
                f"{before:.0f} MB",
                f"{after:.0f} MB",
                f"{after - before:.0f} MB more",
                f"at most {MORE_MEMORY_MB} MB",
                after - before <= MORE_MEMORY_MB,
            )


def _kinds() -> dict[str, tuple[Any, dict[str, Any]]]:
    tokenizer = indexed.load_tokenizer("bytes", extra_ids=100)
    bert_ids, t5_ids = {"cls": 1, "sep": 2, "mask": 3}, {"bos": 1, "eos": 2}
    return {
        "GPT": (indexed.GPTDataset, {}),
        "Packed": (indexed.PackedDataset, {}),
        "Span corruption": (indexed.SpanCorruptionDataset, {"tokenizer": tokenizer}),
        "BERT": (
            indexed.BERTDataset,
            {"tokenizer": tokenizer, "special_ids": bert_ids, "classification_head": False},
        ),
        "T5": (indexed.T5Dataset, {"tokenizer": tokenizer, "special_ids": t5_ids, "decoder_seq_length": 256}),
    }


def _random_shards(folder: Path, shards: int, documents: int) -> Path:
    """Short documents, which are the hard case: an item has dozens of pieces, each from another shard."""
    rng = np.random.default_rng(0)
    for number in range(shards):
        lengths = rng.integers(4, 36, documents // shards)
        with indexed.MMapIndexedDatasetBuilder(folder / f"{number:05}", np.uint16) as builder:
            builder.add_documents(rng.integers(4, 256, lengths.sum(), np.uint16), lengths)
    return folder


def _read(dataset: Any, order: list[int]) -> None:
    for at in order:
        dataset[at]


def _worker_megabytes(method: str, dataset: Any, order: list[int]) -> float:
    context: Any = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_read_and_report, args=(dataset, order, sender))
    # A full collection in a forked worker copies the parent's whole heap, whatever the dataset.
    gc.collect()
    worker.start()
    sender.close()
    megabytes = receiver.recv()
    worker.join()
    return megabytes


def _read_and_report(dataset: Any, order: list[int], sender: Any) -> None:
    """Counts the pages that are this process's alone and belong to no file."""
    _read(dataset, order)
    kilobytes, is_anonymous = 0, False
    for words in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not words[0].endswith(":"):
            is_anonymous = words[4] == "0"
        elif is_anonymous and words[0] == "Private_Dirty:":
            kilobytes += int(words[1])
    sender.send(kilobytes * 1024 / 1e6)
