"""The flags of `indexed preprocess`."""

import argparse
from typing import Any

from indexed.cli.common_flags import SWITCH, add_executor_flags, add_needless_flags
from indexed.cli.flat_flags import add_flat_flags
from indexed.cli.input_flags import add_input_flags
from indexed.cli.tokenizer_flags import add_tokenizer_flags


def _add_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add(
        "--output-prefix",
        metavar="PREFIX",
        help="writes PREFIX_KEY_document.bin/.idx (default: the input's name, in the current folder)",
    )
    add("--append-eod", action="store_true", help="end each document with the end-of-document token")
    add("--split-sentences", action="store_true", help="store a sequence for each sentence, as BERT needs")
    add("--keep-newlines", action="store_true", help="keep the white space that follows a sentence")
    add("--lang", default="english", help="the language of the sentence splitter (default: english)")
    add(
        "--dtype",
        choices=["uint8", "int8", "int16", "uint16", "int32", "int64"],
        help="default: uint16 for a vocabulary under 65,500, else int32",
    )
    add("--max-documents", type=int, metavar="N", help="stop after this many documents")
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="stop before the document that would pass this many tokens",
    )
    add("--force", action="store_true", help="replace existing output, or another job's unfinished work")
    add("--json", action="store_true", help="print the summary as JSON")


def _add_running_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    add = group.add_argument
    add("--config", metavar="FILE", help="a YAML file of these options; flags given beside it win")
    add("--shard", metavar="I/N", help="do part I, from 0, of N; `indexed merge` joins the parts")
    add_executor_flags(group)
    add(
        "--engine",
        choices=["auto", "reference"],
        default="auto",
        help="auto (default) uses a faster tokenizer where it is known to give the same ids",
    )


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("conversations, which also get a loss mask").add_argument
    add("--chat-key", metavar="KEY", help="the field that holds a list of messages")
    add("--prompt-key", metavar="KEY", help="the field that holds the prompt of a pair")
    add("--completion-key", metavar="KEY", help="the field that holds its completion")
    add("--chat-template", metavar="JINJA_OR_FILE", help="default: the tokenizer's")


def _add_yuan_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Yuan 2.0's recipe, chosen by any of these").add_argument
    add("--tokenizer-path", metavar="FOLDER", help="the folder of Yuan's tokenizer.model")
    add("--output-path", metavar="FOLDER", help="gets a dataset for each input file")
    add("--data-idx", metavar="I|A-B", help="which of the sorted files, from 0, without B (default: all)")
    add("--sentence-splitter", metavar="STRING", help="cut each document into sentences at this string")


def _add_compatibility_flags(parser: argparse.ArgumentParser) -> None:
    numbers = ("partitions", "chunk-size", "log-interval", "num-docs", "mean-noise-span-length")
    needless: dict[str, Any] = {name: {"type": int} for name in numbers}
    needless["workers-to-check"] = {"type": int, "nargs": "+"}
    needless |= {"find-optimal-num-workers": SWITCH, "keep-sequential-samples": SWITCH}
    add = add_needless_flags(parser, needless).add_argument
    add(
        "--dataset-impl",
        choices=["mmap", "infer", "lazy", "cached"],
        help="only mmap is written; implies --legacy-tokenizer",
    )
    add("--jsonl-keys", nargs="+", metavar="KEY", help="GPT-NeoX's spelling of --json-keys")
    add("--ftfy", action="store_true", help="refused, since it would change the text")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_input_flags(parser)
    _add_output_flags(parser)
    add_flat_flags(parser)
    _add_running_flags(parser)
    _add_chat_flags(parser)
    add_tokenizer_flags(parser, default="GPT-2")
    _add_yuan_flags(parser)
    _add_compatibility_flags(parser)
