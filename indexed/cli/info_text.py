"""The facts of `indexed info`, as lines for a terminal."""

import json
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from indexed.audit.overview import Facts

_BAR_COLUMNS = 40
_LISTED_INPUTS = 3


def _row(label: str, text: str) -> str:
    # Wrapping also keeps a newline in a manifest from starting a row of its own.
    return textwrap.fill(
        text,
        110,
        initial_indent=f"  {label:<11}",
        subsequent_indent=" " * 13,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _percent(share: float) -> str:
    """Only none and all are rounded to 0% and 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def _size(count: int) -> str:
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count} bytes"


def _counts(facts: Facts) -> Iterator[str]:
    for name in ("documents", "sequences", "tokens"):
        empty = (facts.get(f"{name[:-1]}_lengths") or {}).get("empty")
        yield _row(name, f"{facts[name]:,}" + (f", {empty:,} of them empty" if empty else ""))


def _cells(label: str, cells: Iterable[str]) -> str:
    return f"  {label:<13}" + "".join(f" {cell:>9}" for cell in cells)


def _spread(label: str, lengths: Facts) -> str:
    levels = [lengths["min"], *lengths["percentiles"].values(), lengths["max"]]
    return _cells(label, [*(f"{level:,}" for level in levels), f"{lengths['mean']:,.1f}"])


def _lengths(facts: Facts) -> Iterator[str]:
    documents, sequences = facts["document_lengths"], facts.get("sequence_lengths")
    if not documents:
        return
    yield "\n" + _cells(
        "tokens in", ["min", *(f"{each}%" for each in documents["percentiles"]), "max", "mean"]
    )
    yield _spread("a document", documents)
    if sequences and sequences != documents:
        yield _spread("a sequence", sequences)
    tallest = max(row["count"] for row in documents["histogram"])
    yield f"\n  {'length':>21} {'documents':>13} {'tokens':>7}"
    for low, high, count, tokens in map(dict.values, documents["histogram"]):
        span = f"{low:,}" if low == high else f"{low:,}-{high:,}"
        bar = "#" * -(-_BAR_COLUMNS * count // tallest)
        yield f"  {span:>21} {count:>13,} {_percent(tokens / max(facts['tokens'], 1)):>7}  {bar}".rstrip()


def _endings(endings: Facts) -> str:
    read = f"{endings['documents_read']:,}"
    among = f"a sample of {read} documents" if endings["sampled"] else "all documents with tokens"
    commonest = (
        f"the commonest last token, {endings['commonest']}, ends {_percent(endings['commonest_share'])}"
    )
    if endings["eod"] is None:
        return f"unknown (give --eod); {commonest} of {among}"
    text = f"{endings['eod']} ends {_percent(endings['eod_share'])} of {among}"
    return f"{text}; {commonest}" if endings["commonest_share"] > max(endings["eod_share"], 0.5) else text


def _mask(mask: Facts) -> str:
    among = f"a sample of {mask['tokens_read']:,}" if mask["sampled"] else "all"
    return f"{_percent(mask['trained_share'])} of {among} tokens are trained on, by {mask['prefix']}"


def _setting(name: str, value: Any) -> str:
    shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return f"{name}={shown}"


def _origin(manifest: Facts | None) -> Iterator[str]:
    if manifest is None:
        yield _row("manifest", "none, so the tokenizer and the options are unknown")
        return
    tokenizer, inputs = manifest["tokenizer"], manifest["inputs"]
    details = [_setting(key, tokenizer[key]) for key in ("type", "vocab_size", "hash") if tokenizer.get(key)]
    yield _row("tokenizer", " ".join([str(tokenizer.get("name") or "unknown"), *details]))
    options = [_setting(*option) for option in manifest["options"].items() if option[1] is not None]
    yield _row("options", " ".join(options) or "none")
    listed = ", ".join(inputs[:_LISTED_INPUTS]) or "unknown"
    listed += f" and {len(inputs) - _LISTED_INPUTS:,} more" if len(inputs) > _LISTED_INPUTS else ""
    listed += f"; bad records skipped: {manifest['skipped']:,}" if manifest["skipped"] else ""
    yield _row("inputs", listed)
    yield _row("written by", manifest["written_by"])


def dataset_lines(facts: Facts) -> Iterator[str]:
    yield facts["prefix"].replace("\n", "\\n")
    yield _row("format", f"{facts['dialect']}, {facts['dtype']}, {_size(facts['bytes'])}")
    yield from _counts(facts)
    if facts["modes"]:
        yield _row("modes", ", ".join(f"{count:,} of mode {mode}" for mode, count in facts["modes"].items()))
    if facts["endings"]:
        yield _row("EOD", _endings(facts["endings"]))
    if facts["loss_mask"]:
        yield _row("loss mask", _mask(facts["loss_mask"]))
    yield from _origin(facts["manifest"])
    yield from _lengths(facts)


def total_lines(total: Facts, *, unreadable: int) -> Iterator[str]:
    left_out = f", without {unreadable:,} that cannot be read" if unreadable else ""
    yield f"Total of {total['datasets']:,} datasets{left_out}"
    yield _row("size", _size(total["bytes"]))
    yield from _counts(total)
    yield from _lengths(total)
