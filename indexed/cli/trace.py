"""`indexed trace`."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache

import numpy as np

from indexed.audit.runs.findings import Outcome, Search, pieces_of
from indexed.audit.runs.tracing import Trace
from indexed.audit.words import counted
from indexed.cli.data_flags import names_a_tokenizer
from indexed.cli.progress import ProgressDisplay
from indexed.cli.records import as_json
from indexed.cli.run_flags import add_run_flags, at_least, loader_from_flags
from indexed.cli.run_from_flags import run_from_flags
from indexed.cli.terminal import say, say_json, tell
from indexed.cli.tokenizer_flags import tokenizer_from_flags
from indexed.cli.trace_page import write_page
from indexed.cli.trace_text import TracedSample, print_sample, summary, unread_heading, unread_title
from indexed.errors import OptionError, TokenizerError
from indexed.format.paths import DATASET_ENDINGS
from indexed.samples.data import Data, checked_tokenizer, recorded_tokenizer
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.recorded import reload_tokenizer

_SEARCH_LIMIT = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to trace")
    add = group.add_argument
    add("--step", type=int, nargs="+", metavar="N", help="show these steps' samples; the first step is 1")
    add("--rank", type=at_least(0), metavar="R", help="only this data-parallel rank's")
    search = group.add_mutually_exclusive_group().add_argument
    search("--text", metavar="PHRASE", help="find the steps that train on this text")
    search(
        "--document", type=int, nargs="+", metavar="N", help="find the steps that train on these documents"
    )
    add("--dataset", metavar="NAME", help="where to search: a prefix, its last part, or its number from 0")
    add(
        "--limit",
        type=at_least(0),
        metavar="N",
        help=f"show the first N samples; 0 is all (default: all of a step, {_SEARCH_LIMIT} of a search)",
    )
    add("--ids", action="store_true", help="show ids in place of text")
    output = group.add_mutually_exclusive_group().add_argument
    output("--json", action="store_true", help="print the results as JSON")
    output("--html", metavar="FILE", help="write the samples to a page")
    add_run_flags(parser)


def _check(args: argparse.Namespace, searches: bool) -> None:
    if not (args.step or searches):
        raise OptionError("say what to trace: give --step, --text or --document")
    if args.dataset is not None and not searches:
        raise OptionError("--dataset says where to search: give it with --text or --document")
    if args.rank is not None and not (args.micro_batch_size and args.data_parallel_size):
        raise OptionError("a rank's samples depend on --micro-batch-size and --data-parallel-size: give both")
    if args.rank is not None and args.rank >= args.data_parallel_size:
        raise OptionError(
            f"there is no --rank {args.rank} among {args.data_parallel_size}: ranks count from 0"
        )
    if args.html and os.path.isdir(args.html):
        raise OptionError(f"--html {args.html} is a folder: give a file's name")
    if args.html and args.html.endswith(DATASET_ENDINGS):
        raise OptionError(f"--html {args.html} has the name of a dataset's file: end it in .html")


def _tokenizers(args: argparse.Namespace) -> Callable[[Data], Tokenizer | None]:
    """The flags' tokenizer for all datasets, or each one's own. Only a search for text must have one."""
    if names_a_tokenizer(args):
        named = cache(lambda: tokenizer_from_flags(args, legacy=args.generation == "legacy"))
        return cache(lambda data: checked_tokenizer(named(), data))
    loaded: dict[str | None, Tokenizer | None] = {}

    @cache
    def recorded(data: Data) -> Tokenizer | None:
        identity = recorded_tokenizer(data)
        if (key := identity.hash) not in loaded:
            try:
                loaded[key] = reload_tokenizer(identity)
            except TokenizerError as error:
                if args.text is not None:
                    raise TokenizerError(f"cannot search {data.path_prefix}, since {error}") from None
                tell(f"Showing ids for {data.path_prefix}, since {error}.")
                loaded[key] = None
        return loaded[key]

    return recorded


def _searched(args: argparse.Namespace, trace: Trace) -> list[Data]:
    name = args.dataset
    entries = list(enumerate(zip(trace.labels, trace.data, strict=True)))
    found = [data for _, (label, data) in entries if name in (None, label)] or [
        data for at, (label, data) in entries if name in (str(at), os.path.basename(label.rstrip("/")))
    ]
    chosen = list(dict.fromkeys(found))
    if not chosen or (len(chosen) > 1 and (args.document or name is not None)):
        listed = ", ".join(f"{at} for {label}" for at, (label, _) in entries[:5]) + ", ..." * (
            len(entries) > 5
        )
        raise OptionError(f"--dataset must name one of the train split's datasets: {listed}")
    return chosen


def _search(
    args: argparse.Namespace, trace: Trace, search: Search, tokenizer_of: Callable[[Data], Tokenizer | None]
) -> Outcome:
    datasets = _searched(args, trace)
    if args.document:
        search.add_documents(datasets[0], args.document)
    else:
        done, total = 0, sum(data.token_count for data in datasets)

        def scanned(tokens: int) -> None:
            nonlocal done
            display.show(done := done + tokens, total)

        tokenizers = {data: tokenizer for data in datasets if (tokenizer := tokenizer_of(data))}
        with closing(ProgressDisplay("tokens")) as display:
            search.add_phrase(args.text, tokenizers, scanned)
        for stored in sorted(set(search.phrases.values()) - {args.text}):
            tell(f"The tokenizer makes {stored!r} of the phrase, so that is what was sought.")
    return search.outcome(args.step, args.rank, _SEARCH_LIMIT if args.limit is None else args.limit or None)


def _title(args: argparse.Namespace) -> str:
    parts = [] if args.text is None else [f"“{args.text}”"]
    for noun, numbers in (("document", args.document), ("step", args.step)):
        if numbers:
            parts.append(f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}")
    return f"Trace of {', '.join(parts)}" + ("" if args.rank is None else f", rank {args.rank}")


def run(args: argparse.Namespace) -> None:
    searches = args.text is not None or bool(args.document)
    _check(args, searches)
    trace, tokenizer_of = Trace(run_from_flags(args), loader_from_flags(args)), _tokenizers(args)
    search, outcome, steps = Search(trace), None, list(map(trace.positions_of, args.step or ()))
    if searches:
        outcome = _search(args, trace, search, tokenizer_of)
        is_narrowed = bool(args.step) or args.rank is not None
        positions, notes = outcome.positions, list(summary(outcome, args.text, is_narrowed=is_narrowed))
    else:
        positions = np.concatenate(steps)
        positions = positions[trace.choose(None, args.rank, positions)]
        total, positions = len(positions), positions[: args.limit or None]
        notes = [
            f"{counted(total, 'sample')}." + f" The first {args.limit} follow." * (len(positions) < total)
        ]
    unread = (
        [unread_heading(outcome), *map(unread_title, outcome.unread)] if outcome and outcome.unread else []
    )

    def samples() -> Iterator[TracedSample]:
        for sample in trace.samples(positions):
            pieces = pieces_of(
                trace, sample, None if args.ids else tokenizer_of(trace.data[sample.dataset]), search
            )
            padding = max(0, trace.run.seq_length - sum(piece.length for piece in pieces))
            yield TracedSample(*sample[:-1], trace.labels[sample.dataset], padding, pieces)

    if args.json:
        found = outcome and {name: value for name, value in as_json(outcome).items() if name != "positions"}
        say_json({"search": found, "samples": as_json(list(samples()))})
    elif args.html:
        write_page(args.html, _title(args), notes + unread, samples())
        say(f"Wrote {counted(len(positions), 'sample')} to {args.html}.")
    else:
        say("\n".join(notes))
        for sample in samples():
            print_sample(sample, only_matches=searches)
        if unread:
            say("\n" + "\n  ".join(unread))
