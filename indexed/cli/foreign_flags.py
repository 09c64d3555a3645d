"""Training flags that `plan` and `trace` do not act on. Those that would change the answer are refused."""

import argparse
from typing import Any

from indexed.cli.common_flags import SWITCH, add_needless_flags
from indexed.errors import OptionError

_NEEDLESS_SWITCHES = (
    *("eod-mask-loss", "reset-position-ids", "reset-attention-mask", "dataloader-inter-document-masking"),
    *("no-create-attention-mask-in-dataloader", "allow-ambiguous-pad-tokens", "no-mmap-bin-files"),
    *("mmap-warmup", "dataloader-fast-cache-load", "dataloader-defer-npy-index-mmap", "return-data-index"),
)
_NEEDLESS_VALUES = (
    *("data-impl", "num-workers", "num-dataset-builder-threads", "per-dataset-sequences-path"),
    *("object-storage-cache-path", "eval-micro-batch-size", "max-position-embeddings", "exit-interval"),
    *("tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size"),
)

# What each flag does, and what to do about it.
_REFUSED = {
    "reads other data than .bin/.idx files": ("mock-data", "sft", "retro-project-dir"),
    "changes the blend during the run. Ask about each phase as a run of its own": (
        "phase-transition-iterations",
    ),
    "changes the batch size. Give the size that the run's log shows": ("decrease-batch-size-if-needed",),
    "deals samples to ranks by length. Without it, each step has the same samples": (
        "hybrid-context-parallel",
    ),
    "leaves steps untrained. Without it, each step has the same samples": ("iterations-to-skip",),
    "rearranges text within samples. Without it, you get them as they were before that": (
        "fim-data",
        "fim-rate",
    ),
    "keeps validation sets apart. Without it, the train split is the same": ("multiple-validation-sets",),
    "ends the run by another count. Give --train-iters or --train-samples": ("train-tokens",),
    "starts the loader again when it ends. Without it, the first pass is the same": ("repeated-dataloader",),
    "trains on nothing": ("skip-train",),
    "orders or cuts samples by difficulty": (
        "curriculum-learning-legacy",
        "data-efficiency-curriculum-learning",
    ),
    "takes the order from files": ("train-doc-idx-path", "train-sample-idx-path", "train-shuffle-idx-path"),
}


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        raise OptionError(f"{option_string} is not supported: it {self.const}")


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # An unknown training flag must not pass for the start of one of ours.
    needless = {**dict.fromkeys(_NEEDLESS_SWITCHES, SWITCH), **{name: {} for name in _NEEDLESS_VALUES}}
    add_needless_flags(parser, needless)
    for reason, names in _REFUSED.items():
        for name in names:
            parser.add_argument(f"--{name}", action=_Refuse, nargs="*", const=reason, help=argparse.SUPPRESS)
