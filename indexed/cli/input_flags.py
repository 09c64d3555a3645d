"""The flags that say what to read, and how."""

import argparse
from typing import Any

from indexed.text.inputs.options import MAX_RECORD_BYTES
from indexed.text.inputs.sources import FORMATS


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--input", nargs="+", action="extend", metavar="PATH", help="files, folders or globs")
    add(
        "--input-format",
        choices=sorted(set(FORMATS.values())),
        help="default: from the file's ending, else jsonl",
    )
    add(
        "--json-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the fields to encode, each into its own dataset (default: text)",
    )
    add("--encoding", default="utf-8", help="the input's text encoding (default: utf-8)")
    add(
        "--on-error",
        choices=["stop", "skip"],
        default="stop",
        help="at a bad record: stop (default), or skip it and list it in the manifest",
    )
    add(
        "--max-record-bytes",
        type=int,
        default=MAX_RECORD_BYTES,
        metavar="N",
        help="a longer record is a bad one (default: %(default)s)",
    )


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `open_inputs`."""
    return {
        name: getattr(args, name) for name in ("json_keys", "input_format", "encoding", "max_record_bytes")
    }
