"""Units of the text formats whose records can be found only from the front. Positions count records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from indexed.errors import InputError
from indexed.text.inputs.delimited import delimited_rows
from indexed.text.inputs.json_array import json_rows
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import RECORD_OVERHEAD, BrokenFile, Row, Span
from indexed.text.inputs.separated import separated_rows
from indexed.text.inputs.sources import Source
from indexed.text.inputs.streams import open_text

_FINDERS: dict[str, Callable[[IO[str], ReadOptions], Iterator[Row]]] = {
    "csv": partial(delimited_rows, delimiter=","),
    "tsv": partial(delimited_rows, delimiter="\t"),
    "json": json_rows,
    "text": separated_rows,
}


@dataclass(frozen=True)
class FramedUnit(Span):
    items: list[Any]
    lines: list[int]  # Counted from the line of the record before, as the file's lines add up that way.


def is_framed(source: Source, options: ReadOptions) -> bool:
    return source.format in _FINDERS and (source.format != "text" or options.document_separator != "line")


def _rows(source: Source, options: ReadOptions) -> Iterator[tuple[Row, int]]:
    newline = "" if source.format in ("csv", "tsv") else None  # A quoted line end is data.
    try:
        with open_text(source, options.encoding, newline) as (text, counted):
            for row in _FINDERS[source.format](text, options):
                yield row, counted.count
    except BrokenFile as error:
        raise InputError(f"{source.label}:{error.line + 1}: {error.cause}") from None


def count_records(source: Source, options: ReadOptions) -> int:
    return sum(1 for _ in _rows(source, options))


def framed_units(
    source: Source, options: ReadOptions, size: int, start: int, stop: int | None
) -> Iterator[FramedUnit]:
    items: list[Any] = []
    lines: list[int] = []
    base = held = done = 0
    for number, (row, done) in enumerate(_rows(source, options)):
        if number == stop:
            break
        if number < start:
            base = row.line
            continue
        items.append(row.item)
        lines.append(row.line - base)
        if (held := held + row.size + RECORD_OVERHEAD) >= size:
            yield FramedUnit(source, start, number + 1, done, items, lines)
            items, lines, held, start, base = [], [], 0, number + 1, row.line
    if items:
        yield FramedUnit(source, start, start + len(items), done, items, lines)
