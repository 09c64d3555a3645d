"""`indexed info`."""

import argparse
from collections.abc import Sequence
from typing import Any

from indexed.audit.lengths import Lengths
from indexed.audit.overview import Facts, describe, length_facts
from indexed.cli.info_text import dataset_lines, total_lines
from indexed.cli.plots import new_figure, save_histograms
from indexed.cli.terminal import say, say_json, tell
from indexed.errors import IndexedError, OptionError, TokenizerError
from indexed.format.discovery import find_remains, without_masks

_MOST_PANELS = 6
_TITLE_CHARACTERS = 70


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prefixes", nargs="+", metavar="PREFIX", help="prefixes, folders or globs")
    add("--plot", metavar="FILE", help="save a picture of the documents' lengths")
    add("--json", action="store_true", help="print the facts as JSON")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--eod", type=int, metavar="ID", help="the id that ends a document (default: as recorded)")
    add("--tokenizer", metavar="NAME_OR_PATH", help="take that id from this tokenizer")


def _eod(args: argparse.Namespace) -> int | None:
    if args.tokenizer is None:
        return args.eod
    from indexed.text.tokenizer import load_tokenizer

    if (eod := load_tokenizer(args.tokenizer).eod) is None:
        raise TokenizerError(f"{args.tokenizer} has no EOD token: give --eod instead")
    return eod


def _prefixes(names: Sequence[str], errors: dict[str, str]) -> list[str]:
    """Each dataset once, though a shell's glob names all its files."""
    found: dict[str, None] = {}
    for name in names:
        try:
            found |= dict.fromkeys(find_remains(name))
        except (IndexedError, OSError) as error:
            errors[name] = str(error)
    return without_masks(found)


def _total(datasets: list[Facts], lengths: Lengths) -> Facts:
    sums = {key: sum(each[key] for each in datasets) for key in ("documents", "sequences", "tokens", "bytes")}
    return {"datasets": len(datasets), **sums, "document_lengths": length_facts(lengths)}


def _plot(figure: Any, path: str, panels: dict[str, Lengths], total: Lengths) -> None:
    if not total.number:
        raise OptionError(f"there are no documents to draw in {path}")
    edges = total.edges(fineness=4)
    edges = edges[edges > 0] if total.is_wide else edges  # A logarithmic axis has no 0.
    histograms = {}
    for name, lengths in panels.items():
        title = ascii(name)[1:-1]  # The font may lack the rest.
        title = title if len(title) <= _TITLE_CHARACTERS else f"...{title[-_TITLE_CHARACTERS:]}"
        title += f"\ntokens: {lengths.tokens:,}   documents: {lengths.number:,}"
        title += f"   empty: {lengths.empty:,}" if lengths.empty else ""
        histograms[title] = lengths.binned(edges)[0], edges
    save_histograms(figure, path, histograms, x="tokens in a document", y="documents", log=total.is_wide)


def run(args: argparse.Namespace) -> int:
    figure, eod = args.plot and new_figure(args.plot), _eod(args)
    errors: dict[str, str] = {}
    prefixes = _prefixes(args.prefixes, errors)
    datasets, panels, all_lengths = [], {}, Lengths.of([])
    for prefix in prefixes:
        try:
            facts, lengths = describe(prefix, eod=eod)
        except (IndexedError, OSError) as error:
            errors[prefix] = str(error)
            continue
        datasets.append(facts)
        all_lengths = all_lengths.plus(lengths)
        if len(prefixes) <= _MOST_PANELS:
            panels[prefix] = lengths
        if not args.json:
            say("\n".join(dataset_lines(facts)) + "\n" * (len(prefixes) > 1))
    total = _total(datasets, all_lengths)
    if args.json:
        failures = [{"prefix": prefix, "error": error} for prefix, error in errors.items()]
        say_json({"datasets": datasets, "total": total, "errors": failures})
    elif len(datasets) > 1:
        say("\n".join(total_lines(total, unreadable=len(errors))))
    for error_text in errors.values():
        tell(f"error: {error_text}")
    if figure and datasets:
        together = {} if len(panels) == 1 else {f"All {len(datasets):,} datasets": all_lengths}
        _plot(figure, args.plot, panels | together, all_lengths)
    return int(bool(errors))
