"""Run benchmarks beside their baselines, and print the table of docs/performance.md."""

import argparse
import compileall
import importlib
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, Setting, print_table

GROUPS = [
    "preprocess",
    "classic",
    "inputs",
    "scaling",
    "format",
    "gpt",
    "shards",
    "masked",
    "blend",
    "samplers",
    "adapters",
    "masked_adapters",
    "curriculum",
    "retro_db",
    "retro_index",
    "info",
    "verify",
    "trace",
    "fine_tuning",
]


def ten_shuffled_passes(corpus: Path, path: Path) -> Path:
    lines, rng = [line + b"\n" for line in corpus.read_bytes().splitlines()], random.Random(0)
    with open(path, "wb") as file:
        for _ in range(10):
            rng.shuffle(lines)
            file.writelines(lines)
    return path


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        large = args.large_corpus or ten_shuffled_passes(args.corpus, Path(folder, "large.jsonl"))
        for group in args.groups or GROUPS:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                setting = Setting(args.corpus.absolute(), large.absolute(), Path(scratch), args.rounds)
                yield from importlib.import_module(f"benchmarks.{group}").rows(setting)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)} (default: all)")
parser.add_argument("--corpus", type=Path, required=True, help="JSONL with a text key, about 150 MB")
parser.add_argument("--large-corpus", type=Path, help="default: ten shuffled passes over --corpus")
parser.add_argument("--scratch", default="/dev/shm", help="where output goes (default: %(default)s)")
parser.add_argument("--rounds", type=int, default=3, help="the best of this many runs counts")
# As pip does on installing. Else every process would compile us again where Python writes no bytecode.
compileall.compile_dir(Path(__file__).parents[1] / "indexed", quiet=1)
print_table(all_rows(parser.parse_args()))
