"""The flags of `indexed retro`. One that is left out keeps the default of the Python call."""

import argparse

from indexed.cli.common_flags import SWITCH, add_executor_flags, add_needless_flags
from indexed.retro.embedder import DEFAULT_MODEL
from indexed.retro.index_settings import INDEX_TYPES

_SAMPLE_COUNTS = {
    "train-samples": "default: one epoch",
    "eval-interval": "the steps between evaluations",
    "eval-iters": "the steps of an evaluation (default: one epoch of valid and of test)",
    "global-batch-size": "the samples of a step",
}
_NEEDLESS = (
    *("num-layers", "hidden-size", "num-attention-heads", "max-position-embeddings", "seq-length"),
    *("micro-batch-size", "tensor-model-parallel-size", "pipeline-model-parallel-size", "tokenizer-type"),
    *("vocab-file", "split", "lr", "min-lr", "lr-decay-style", "lr-decay-samples", "lr-warmup-samples"),
    *("weight-decay", "clip-grad", "distributed-backend", "distributed-timeout-minutes", "dataloader-type"),
    *("bert-embedder-type", "ckpt-format", "seed"),
)
_NEEDLESS_SWITCHES = (
    *("bf16", "fp16", "no-load-optim", "no-load-rng", "exit-on-missing-checkpoint", "no-data-sharding"),
    *(
        "no-gradient-accumulation-fusion",
        "no-async-tensor-model-parallel-allreduce",
        "output-bert-embeddings",
    ),
)


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the training run's data").add_argument
    add("--retro-gpt-data-path", nargs="+", metavar="WORD", help="a prefix, or weights and prefixes in turn")
    add("--retro-gpt-seq-length", type=int, metavar="N", help="the tokens in a sample")
    add("--retro-gpt-chunk-length", type=int, metavar="N", help="default: 64")
    add("--retro-gpt-split", metavar="A,B,C", help="default: 969,30,1")
    add("--retro-gpt-seed", type=int, metavar="N", help="default: 1234")
    add("--retro-gpt-data-cache-path", metavar="FOLDER", help="where sample indices are kept")
    for name, purpose in _SAMPLE_COUNTS.items():
        add(f"--retro-gpt-{name}", f"--{name}", type=int, metavar="N", help=purpose)
    add("--retro-gpt-tokenizer-type", metavar="TYPE", help="default: the tokenizer in the manifest")
    for name in ("gpt-tokenizer-model", "gpt-vocab-file", "gpt-merge-file", "bert-vocab-file"):
        add(f"--retro-{name}", metavar="FILE", help="looked for in the project folder first")
    add("--retro-bert-tokenizer-type", metavar="TYPE", help="decides which chunks are empty")


def _add_index_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("embedding, index and search").add_argument
    add(
        "--retro-embedder", "--load", metavar="MODEL", help=f"a hub name or folder (default: {DEFAULT_MODEL})"
    )
    add("--retro-bert-batch-size", type=int, metavar="N", help="texts embedded at once (default: 128)")
    add(
        "--retro-bert-max-chunk-length", type=int, metavar="N", help="in the embedder's tokens (default: 256)"
    )
    add("--retro-index-type", choices=INDEX_TYPES, help="names the index's folder")
    add("--retro-index-str", metavar="FACTORY", help="a faiss factory string (default: by the chunk count)")
    add("--retro-index-ntrain", type=int, metavar="N", help="chunks to train on (default: by the index)")
    for step in ("train", "add"):
        add(f"--retro-index-{step}-load-fraction", type=float, metavar="P", help="of each block (default: 1)")
    for name in ("training-embeddings", "added-codes"):
        dest = f"retro_index_delete_{name.replace('-', '_')}"
        add(f"--no-retro-index-delete-{name}", dest=dest, action="store_false", help="keep these blocks")
    add("--retro-query-ef-search", type=int, metavar="N", help="for HNSW (default: 256)")
    add("--retro-query-nprobe", type=int, metavar="N", help="lists to search (default: by measured recall)")
    add("--retro-query-num-neighbors-query", type=int, metavar="N", help="before filtering (default: 200)")
    add("--retro-query-num-neighbors-save", type=int, metavar="N", help="after filtering (default: 20)")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tasks")
    add = group.add_argument
    add("--retro-project-dir", required=True, metavar="FOLDER", help="holds all that the tasks make")
    add(
        "--retro-tasks",
        default="build",
        metavar="A,B",
        help="db-build, index-train, index-add, query-neighbors, index-build (the middle two), "
        "or build (all, the default)",
    )
    add("--retro-task-validate", type=float, metavar="P", help="only check this fraction of the blocks")
    add("--retro-block-size", type=int, metavar="N", help="chunks in a block (default: 100000)")
    add("--retro-doc-block-size", type=int, metavar="N", help="documents in a block (default: 100000)")
    add("--shard", metavar="I/N", help="make only this share of one task's blocks")
    add_executor_flags(group)
    add("--json", action="store_true", help="print the results as JSON")
    add = parser.add_argument_group("looking at a finished project").add_argument
    add("--show", type=int, metavar="SAMPLE", help="print a sample's chunks and their neighbours")
    add("--show-split", choices=["train", "valid", "test"], default="train", help="default: train")
    add("--retro-num-neighbors", type=int, default=2, metavar="N", help="neighbours to show (default: 2)")
    _add_data_flags(parser)
    _add_index_flags(parser)
    needless = {name: SWITCH if name in _NEEDLESS_SWITCHES else {} for name in _NEEDLESS + _NEEDLESS_SWITCHES}
    add_needless_flags(parser, {"data-path": {"nargs": "*"}, **needless})
