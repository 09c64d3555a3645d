"""The flags that describe a training run, for `plan` and `trace`."""

import argparse
from collections.abc import Callable

from indexed.audit.runs.dealing import Loader
from indexed.cli.foreign_flags import add_foreign_flags
from indexed.cli.tokenizer_flags import add_tokenizer_flags
from indexed.order.blend import SURPLUS
from indexed.order.packing import LONG_DOCUMENTS
from indexed.order.split import SPLIT_NAMES

DEFAULT_SPLIT = "969,30,1"


def at_least(low: int, below: int = 2**48) -> Callable[[str], int]:
    def whole_number(word: str) -> int:
        if not low <= (value := int(word)) < below:
            raise argparse.ArgumentTypeError(f"must be from {low} to {below - 1:,}, not {word}")
        return value

    return whole_number


def _add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the data").add_argument
    add("--data-path", nargs="+", metavar="WORD", help="prefixes, or weights and prefixes in turn")
    add("--data-args-path", metavar="FILE", help="a file of those words")
    add("--split", metavar="A,B,C", help=f"the shares of train, valid and test (default: {DEFAULT_SPLIT})")
    for name in SPLIT_NAMES:
        add(f"--{name}-data-path", nargs="+", metavar="WORD", help=f"the {name} split's own data")
    add("--per-split-data-args-path", metavar="FILE", help="those three, as JSON")
    add("--seq-length", type=at_least(1, 2**27), required=True, metavar="N")
    add("--seed", type=at_least(0, 2**32), default=1234, metavar="N", help="default: %(default)s")
    add("--data-cache-path", metavar="FOLDER", help="where sample indices are kept")
    add(
        "--generation",
        choices=["legacy", "core"],
        default="core",
        help="whose order: megatron/data's or megatron-core's (default: core)",
    )
    add("--mid-level-dataset-surplus", type=float, default=SURPLUS, metavar="X", help="default: %(default)s")
    add("--train-data-exact-num-epochs", type=at_least(1), metavar="N", help="as in Megatron-DeepSpeed")
    add("--shuffle-each-epoch", action="store_true", help="GPTDataset's option of that name")
    add("--packed", action="store_true", help="samples of whole documents, as PackedDataset makes them")
    add("--long-documents", choices=LONG_DOCUMENTS, help="with --packed (default: split)")


def _add_length_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the run's length, which affects the order (default: one epoch)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--train-iters", type=at_least(1), metavar="N")
    add("--train-samples", type=at_least(1), metavar="N")
    add = group.add_argument
    add("--eval-interval", type=at_least(1), default=1000, metavar="N", help="default: %(default)s")
    add("--eval-iters", type=at_least(0), default=100, metavar="N", help="default: %(default)s")
    add("--eval-global-batch-size", type=at_least(1), metavar="N", help="default: --global-batch-size")
    add("--start-eval-at-iter", type=at_least(0), default=0, metavar="N")
    add("--full-validation", action="store_true", help="validate on one epoch")
    for name in SPLIT_NAMES[1:]:
        add(f"--{name}-samples", type=at_least(0), metavar="N", help="as given to build_splits")


def _add_batch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batches").add_argument
    size = at_least(1, 2**31)
    add("--global-batch-size", type=size, metavar="N", help="default: one micro-batch on each rank")
    add("--micro-batch-size", type=size, metavar="N")
    add("--data-parallel-size", type=size, metavar="N", help="GPUs, divided by all other parallel sizes")
    add("--rampup-batch-size", type=at_least(1), nargs=3, metavar=("START", "INCREMENT", "SAMPLES"))
    add("--step-batch-size-schedule", metavar="'TOKENS:SIZE ...'")
    add("--dataloader-type", choices=["single", "cyclic"], default="single", help="default: single")
    add("--no-data-sharding", action="store_true", help="in the cyclic order, let ranks share all samples")
    add("--sampler-seed", type=at_least(0, 2**32), default=0, metavar="N", help="PretrainingSampler's seed")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    _add_data_flags(parser)
    _add_length_flags(parser)
    _add_batch_flags(parser)
    add_tokenizer_flags(parser)
    add_foreign_flags(parser)


def loader_from_flags(args: argparse.Namespace) -> Loader:
    return Loader(
        micro_batch_size=args.micro_batch_size,
        world_size=args.data_parallel_size,
        data_sharding=not args.no_data_sharding,
        seed=args.sampler_seed,
    )
