"""The flags that say what to read, and how."""

import argparse
from typing import Any

from indexed.text.inputs.opening import READING_OPTIONS
from indexed.text.inputs.options import MAX_RECORD_BYTES
from indexed.text.inputs.sources import FORMAT_NAMES


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files, folders, globs, URLs, hf:NAME, or - for standard input",
    )
    add(
        "--input-format",
        choices=FORMAT_NAMES,
        help="default: from the file's ending, else jsonl",
    )
    add(
        "--json-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the fields or columns to encode, such as meta.text, each into its own dataset (default: text)",
    )
    add("--split", help="the split of a Hugging Face dataset (default: train)")
    add("--dataset-config", metavar="NAME", help="the config of a Hugging Face dataset")
    add(
        "--dataset-revision", metavar="REV", help="its branch, tag or commit; the manifest records the commit"
    )
    add(
        "--document-separator",
        default="line",
        metavar="line|blank-line|file|STRING",
        help="what ends a document in plain text (default: line)",
    )
    add("--keep-line-ends", action="store_true", help="plain text: keep each document's last line end")
    add("--keep-blank-lines", action="store_true", help="plain text: keep blank lines between documents")
    add("--csv-delimiter", metavar="CHAR", help="one character, or tab (default: from the format)")
    add("--csv-skip-rows", type=int, default=0, metavar="N", help="the number of lines above the header")
    add("--csv-quoting", choices=["double", "none"], default="double", help="none: quotes are ordinary text")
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
    return {name: getattr(args, name) for name in READING_OPTIONS}
