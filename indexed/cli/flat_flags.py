"""The flags for flat and npy output."""

import argparse
from dataclasses import fields
from typing import Any

from indexed.cli.terminal import say, say_json
from indexed.errors import OptionError
from indexed.format.convert import FORMATS
from indexed.format.npy import build_files
from indexed.pipeline.shape import Shape
from indexed.pipeline.synthetic import build_synthetic


def add_flat_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("flat token files").add_argument
    add(
        "--output-format",
        choices=FORMATS,
        default="indexed",
        help="flat writes PREFIX.bin alone; npy writes train.npy, val.npy and meta.json in the folder PREFIX",
    )
    add("--per-file", action="store_true", help="an output for each input, under the folder PREFIX")
    add("--seq-length", type=int, metavar="N", help="npy: the ids in a row; otherwise no effect")
    add("--val-input", nargs="+", action="extend", metavar="PATH", help="npy: the text of val.npy")
    add("--val-split", metavar="SPLIT", help="npy: the split of the hf: input that makes val.npy")
    add("--val-fraction", type=float, metavar="F", help="npy: put this last share of the rows in val.npy")
    add("--max-val-tokens", type=int, metavar="N", help="npy: as --max-tokens, for val.npy")
    add("--synthetic", action="store_true", help="npy: draw ids below --vocab-size from a Zipf law")
    add("--seed", type=int, metavar="N", help="the seed of --synthetic (default: 0)")


def shape_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {field.name: getattr(args, field.name) for field in fields(Shape)}
    # Megatron-DeepSpeed's tool takes --seq-length too.
    return options | {"seq_length": None} if args.output_format == "indexed" else options


def run_synthetic(args: argparse.Namespace) -> None:
    if args.output_format != "npy" or args.output_prefix is None or args.seq_length is None:
        raise OptionError("--synthetic needs --output-format npy, --output-prefix and --seq-length")
    for name in ("input", "val_input", "val_split", "val_fraction", "per_file", "shard", "dtype"):
        if getattr(args, name):
            raise OptionError(f"--{name.replace('_', '-')} does not apply to --synthetic")
    names = ("seq_length", "vocab_size", "max_tokens", "max_val_tokens", "seed", "force")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    meta, files = build_synthetic(args.output_prefix, **options), build_files(args.output_prefix)
    if args.json:
        say_json(
            {"files": files, "train_sequences": meta.train_sequences, "val_sequences": meta.val_sequences}
        )
    else:
        say(f"{meta.train_sequences:,} training and {meta.val_sequences:,} validation rows.")
        say(f"Wrote {', '.join(files)}")
