"""`indexed merge`."""

import argparse

from indexed.cli.parser import SWITCH, add_needless_flags
from indexed.cli.terminal import say
from indexed.format.merge import merge
from indexed.format.reader import MMapIndexedDataset

FLAG_ALIASES = {"inputs": "--input"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        required=True,
        metavar="PATH",
        help="prefixes, folders or globs; a folder or glob is taken in sorted order",
    )
    add("--output-prefix", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    add("--force", action="store_true", help="replace existing output")
    add_needless_flags(parser, {"multimodal": SWITCH})


def run(args: argparse.Namespace) -> None:
    prefix = merge(args.input, args.output_prefix, force=args.force)
    data = MMapIndexedDataset(prefix)
    documents = data.index.document_count
    say(f"{prefix}: {documents:,} documents, {len(data):,} sequences, {data.token_count:,} tokens")
