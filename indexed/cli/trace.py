"""`indexed trace`, which prints samples as text or JSON, or writes them to an HTML page."""

import argparse
import html
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache

from indexed.audit.runs.search import (
    Piece,
    Search,
    SearchResult,
    TracedSample,
    UnreadDocument,
    datasets_to_search,
    traced_sample,
)
from indexed.audit.runs.trace import Trace
from indexed.audit.runs.training_run import TrainingRun
from indexed.audit.sidecars import files_behind, tokenizer_files
from indexed.audit.wording import counted
from indexed.cli.run_flags import RUN_ALIASES, add_run_flags, at_least, run_from_flags, sampler_from_flags
from indexed.cli.terminal import (
    ProgressDisplay,
    as_json,
    bracketed,
    escape_brackets,
    printable,
    say,
    say_json,
    tell,
)
from indexed.cli.tokenizer_flags import names_a_tokenizer, tokenizer_from_flags, tokenizer_paths
from indexed.errors import OptionError, TokenizerError
from indexed.format.paths import DATASET_ENDINGS
from indexed.samples.data import Data, checked_tokenizer, recorded_tokenizer
from indexed.storage.atomic import atomic_write
from indexed.storage.places import refuse_inputs
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.recorded import reload_tokenizer

_CONTEXT = 60
_LONGEST_MATCH = 160
_MATCHES_SHOWN = 3

_HTML_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: color-mix(in srgb, CanvasText 62%, Canvas) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: .5rem }
body > p { margin: .2rem 0; color: var(--faint) }
details { margin-top: 1.5rem; content-visibility: auto; contain-intrinsic-size: auto 40rem }
summary { font-weight: 600; cursor: pointer }
.bar { display: flex; gap: 2px; height: 8px; margin: .5rem 0 }
.bar i { min-width: 1px; background: var(--hue); border-radius: 2px }
section, .bar i { --hue: #3b82c4 }
section:nth-of-type(3n+2), .bar i:nth-of-type(3n+2) { --hue: #2a9d78 }
section:nth-of-type(3n), .bar i:nth-of-type(3n) { --hue: #a064c8 }
.bar i.padding { background: #8884 }
section { margin: .5rem 0; padding: .5rem .8rem; border-left: 4px solid var(--hue); border-radius: 4px;
  background: color-mix(in srgb, var(--hue) 7%, Canvas) }
h2 { margin: 0 0 .3rem; font-size: .8rem; font-weight: 500; color: var(--faint) }
.text { font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap; overflow: clip;
  unicode-bidi: plaintext }
mark { background: #ffd84d; color: #000; border-radius: 2px }
</style>
"""

_SEARCH_LIMIT = 20

FLAG_ALIASES = RUN_ALIASES


def sample_title(sample: TracedSample) -> str:
    rank = "" if sample.rank is None else f", rank {sample.rank}"
    padding = f", {counted(sample.padding, 'token')} of padding" if sample.padding else ""
    return f"step {sample.step}{rank}, item {sample.item}, from {sample.dataset}{padding}"


def piece_title(piece: Piece) -> str:
    parts = [f"document {piece.document}", f"tokens {piece.offset}:{piece.offset + piece.length}"]
    if piece.trained is not None:
        parts.append(f"{piece.trained} trained")
    if piece.source is not None:
        parts.append(str(piece.source))
    if not all(match.whole for match in piece.matches):
        parts.append("holds only part of it")
    return ", ".join(parts)


def unread_title(unread: UnreadDocument) -> str:
    source = f", {unread.source}" if unread.source else ""
    return f"document {unread.document} of {unread.dataset}{source}: {unread.reason}"


def search_summary(result: SearchResult, phrase: str | None, *, is_narrowed: bool) -> Iterator[str]:
    if phrase is not None:
        times, documents = counted(result.occurrences, "time"), counted(result.documents, "document")
        yield f"{phrase!r} occurs {times}, in {documents}."
    if result.occurrences:
        shown = len(result.positions)
        more = f" The first {shown:,} follow; --limit sets how many." if shown < result.samples else ""
        samples, steps = counted(result.samples, "sample"), counted(result.steps, "step")
        reader = "The chosen steps and ranks read" if is_narrowed else "Training reads"
        yield f"{reader} it in {samples}, at {steps}.{more}"


def unread_heading(result: SearchResult) -> str:
    return f"Never trained on, in {counted(result.unread_documents, 'document')}:"


def segments(piece: Piece) -> list[str]:
    """The piece's text or ids, cut so that every second segment is a match. Those that overlap are joined."""
    words = [f"{value} " for value in piece.ids or ()]
    content = words if piece.text is None else piece.text
    cuts = [0]
    for start, stop in sorted(match.characters or match.tokens for match in piece.matches):
        if len(cuts) > 1 and start <= cuts[-1]:
            cuts[-1] = max(cuts[-1], stop)
        else:
            cuts += [start, stop]
    return ["".join(content[low:high]) for low, high in zip(cuts, [*cuts[1:], len(content)], strict=True)]


def _excerpts(piece: Piece) -> Iterator[str]:
    parts = [escape_brackets(part) for part in segments(piece)]
    places = range(1, len(parts), 2)
    for at in places[:_MATCHES_SHOWN]:
        before, match, after = "".join(parts[:at]), parts[at], "".join(parts[at + 1 :])
        if len(before) > _CONTEXT:
            before = f"…{before[-_CONTEXT:]}"
        if len(match) > _LONGEST_MATCH:
            match = f"{match[:_LONGEST_MATCH]}…"
        if len(after) > _CONTEXT:
            after = f"{after[:_CONTEXT]}…"
        yield f"{before}{bracketed(match)}{after}".replace("\n", "\\n")
    if len(places) > _MATCHES_SHOWN:
        yield f"and {len(places) - _MATCHES_SHOWN:,} more"


def print_sample(sample: TracedSample, *, only_matches: bool) -> None:
    """Corpus text is set behind a bar, so that none of it can pass for a heading."""
    lines = ["", sample_title(sample)]
    for piece in sample.pieces:
        if piece.matches or not only_matches:
            body = _excerpts(piece) if only_matches else segments(piece)[0].split("\n")
            lines += [f"  {piece_title(piece)}", *(f"  | {line}" for line in body)]
    say("\n".join(lines))


def _html_text(text: str) -> str:
    return html.escape(printable(text))


def _html_sample(sample: TracedSample) -> Iterator[str]:
    yield f'<details open><summary>{_html_text(sample_title(sample))}</summary>\n<div class="bar">'
    yield from (f'<i style="flex:{piece.length}"></i>' for piece in sample.pieces)
    if sample.padding:
        yield f'<i class="padding" style="flex:{sample.padding}"></i>'
    yield "</div>\n"
    for piece in sample.pieces:
        yield f'<section><h2>{_html_text(piece_title(piece))}</h2><div class="text">'
        for number, segment in enumerate(map(_html_text, segments(piece))):
            yield f"<mark>{segment}</mark>" if number % 2 else segment
        yield "</div></section>\n"
    yield "</details>\n"


def write_page(path: str, title: str, notes: Sequence[str], samples: Iterable[TracedSample]) -> None:
    with atomic_write(path) as file:
        file.write(f"{_HTML_HEAD}<title>{_html_text(title)}</title>\n<h1>{_html_text(title)}</h1>\n".encode())
        file.writelines(f"<p>{_html_text(note)}</p>\n".encode() for note in notes)
        file.writelines("".join(_html_sample(sample)).encode() for sample in samples)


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
    add("--dataset", metavar="PREFIX", help="where to search: a prefix, its last part, or its number from 0")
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


def _input_files(args: argparse.Namespace, training: TrainingRun) -> Iterator[str]:
    yield from filter(None, [args.data_args_path, args.per_split_data_args_path])
    yield from tokenizer_files(tokenizer_paths(args))
    yield from files_behind(training.dataset_names)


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


def _search(
    args: argparse.Namespace, trace: Trace, search: Search, tokenizer_of: Callable[[Data], Tokenizer | None]
) -> SearchResult:
    datasets = datasets_to_search(trace, args.dataset, just_one=bool(args.document))
    if args.document:
        search.add_documents(datasets[0], args.document)
    else:
        tokenizers = {data: tokenizer for data in datasets if (tokenizer := tokenizer_of(data))}
        with closing(ProgressDisplay("tokens")) as display:
            search.add_phrase(args.text, tokenizers, display.show)
        for stored in sorted(set(search.phrases.values()) - {args.text}):
            tell(f"The tokenizer makes {stored!r} of the phrase, so that is what was sought.")
    return search.result(args.step, args.rank, _SEARCH_LIMIT if args.limit is None else args.limit or None)


def _title(args: argparse.Namespace) -> str:
    parts = [] if args.text is None else [f"“{args.text}”"]
    for noun, numbers in (("document", args.document), ("step", args.step)):
        if numbers:
            label = noun if len(numbers) == 1 else f"{noun}s"
            parts.append(f"{label} {', '.join(map(str, numbers))}")
    return f"Trace of {', '.join(parts)}" + ("" if args.rank is None else f", rank {args.rank}")


def run(args: argparse.Namespace) -> None:
    searches = args.text is not None or bool(args.document)
    _check(args, searches)
    training = run_from_flags(args)
    if args.html:
        refuse_inputs([args.html], _input_files(args, training))
    trace, tokenizer_of = Trace(training, sampler_from_flags(args)), _tokenizers(args)
    search, result = Search(trace), None
    if args.step:
        positions = trace.positions_of(args.step, args.rank)  # This also refuses a step that the run lacks.
    if searches:
        result = _search(args, trace, search, tokenizer_of)
        is_narrowed = bool(args.step) or args.rank is not None
        positions, notes = result.positions, list(search_summary(result, args.text, is_narrowed=is_narrowed))
    else:
        total, positions = len(positions), positions[: args.limit or None]
        more = f" The first {args.limit} follow." if len(positions) < total else ""
        notes = [f"{counted(total, 'sample')}.{more}"]
    unread = [unread_heading(result), *map(unread_title, result.unread)] if result and result.unread else []

    def samples() -> Iterator[TracedSample]:
        for sample in trace.samples(positions):
            tokenizer = None if args.ids else tokenizer_of(trace.data[sample.dataset])
            yield traced_sample(trace, sample, tokenizer, search)

    if args.json:
        found = result and {name: value for name, value in as_json(result).items() if name != "positions"}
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
