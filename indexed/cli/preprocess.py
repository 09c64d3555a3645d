"""`indexed preprocess`."""

import argparse
import dataclasses
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from indexed.cli.flat_flags import run_synthetic, shape_options
from indexed.cli.input_flags import reading_options
from indexed.cli.parser import Parser
from indexed.cli.preprocess_flags import add_flags
from indexed.cli.progress import ProgressDisplay
from indexed.cli.terminal import say, say_json
from indexed.cli.tokenizer_flags import tokenizer_from_flags
from indexed.errors import OptionError
from indexed.pipeline.encoding import OnProgress
from indexed.pipeline.preprocess import preprocess
from indexed.pipeline.summary import Progress, Summary
from indexed.pipeline.yuan import preprocess_yuan

__all__ = ["add_flags", "run"]

_YUAN_ONLY = ("tokenizer_path", "data_idx", "sentence_splitter", "output_path")
_SHARED = ("encoding", "max_record_bytes", "on_error", "workers", "force")
_MEGATRON_ONLY = (
    "split_sentences",
    "keep_newlines",
    "lang",
    "dtype",
    "append_eod",
    "engine",
    "max_documents",
    "max_tokens",
    "shard",
    "executor",
    "ray_address",
    "chat_key",
    "prompt_key",
    "completion_key",
    "chat_template",
)
_HARMLESS_FOR_YUAN = (
    "input",
    "output_prefix",
    "append_eod",
    "engine",
    "json",
    "dataset_impl",
    "log_interval",
    "config",
)


def _picked(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _yuan(args: argparse.Namespace, progress: OnProgress) -> Iterator[Summary]:
    if not (args.tokenizer_path and args.output_path):
        raise OptionError("Yuan's recipe needs both --tokenizer_path and --output_path")
    parser = Parser()
    add_flags(parser)
    for name, value in vars(args).items():
        allowed = name in (*_YUAN_ONLY, *_SHARED, *_HARMLESS_FOR_YUAN, "mean_noise_span_length")
        if not allowed and value != parser.get_default(name):
            raise OptionError(f"--{name.replace('_', '-')} does not apply to Yuan's recipe")
    return preprocess_yuan(args.input, progress=progress, **_picked(args, *_YUAN_ONLY, *_SHARED))


def _summaries(args: argparse.Namespace, progress: OnProgress) -> Iterator[Summary]:
    if not args.input:
        raise OptionError("give --input: files, folders or globs")
    if args.dataset_impl in ("lazy", "cached"):
        raise OptionError(f"--dataset-impl {args.dataset_impl} cannot be written by this tool: use mmap")
    if args.ftfy:
        raise OptionError("--ftfy is not supported: run ftfy over the text first")
    if any(getattr(args, name) is not None for name in _YUAN_ONLY):
        yield from _yuan(args, progress)
        return
    # GPT-NeoX has --dataset-impl too, but not Megatron's older tokenizers.
    is_legacy = args.dataset_impl is not None and args.jsonl_keys is None
    args.json_keys = args.jsonl_keys or args.json_keys
    if args.find_optimal_num_workers:
        args.max_documents = None  # There it sizes Megatron's trial runs.
    yield preprocess(
        args.input,
        args.output_prefix,
        tokenizer=tokenizer_from_flags(args, legacy=is_legacy),
        progress=progress,
        **(reading_options(args) | shape_options(args) | _picked(args, *_SHARED, *_MEGATRON_ONLY)),
    )


def _print(summary: Summary) -> None:
    if summary.already_finished:
        say("This job is already finished, so nothing was done; --force does it again.")
    for dataset in summary.datasets:
        empty = f" ({dataset.empty_documents:,} empty)" if dataset.empty_documents else ""
        say(
            f"{dataset.prefix}: {dataset.documents:,} documents{empty}, {dataset.sequences:,} sequences, "
            f"{dataset.tokens:,} tokens as {dataset.dtype}"
        )
    if summary.already_finished:
        return
    megabytes = summary.bytes_read / 1e6
    say(
        f"Read {megabytes:,.1f} MB from {summary.inputs:,} file(s) in {summary.seconds:.1f} s "
        f"({megabytes / summary.seconds:,.1f} MB/s); skipped {summary.skipped:,} record(s)."
    )
    say(f"Engine: {summary.engine}.")
    for note in summary.notes:
        say(note)
    say(f"Wrote {', '.join(summary.files)}")


def run(args: argparse.Namespace) -> None:
    if args.synthetic:
        run_synthetic(args)
        return
    with closing(ProgressDisplay("B")) as display:

        def show(now: Progress) -> None:
            display.show(
                now.bytes_done, now.bytes_total, f"{now.documents:,} documents, {now.tokens:,} tokens"
            )

        for summary in _summaries(args, show):
            display.close()
            if args.json:
                say_json(dataclasses.asdict(summary) | {"datasets": [d._asdict() for d in summary.datasets]})
            else:
                _print(summary)
