"""Finds the records of CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import BadRecord, BrokenFile, Row, listed, too_long

_DELIMITERS = {",": "','", ";": "';'", "\t": "'tab'", "|": "'|'"}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_HEAD_LINES = 30


def _lines(text: IO[str], limit: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limit + 3), "")):
        if len(line) > limit + 2:
            raise BrokenFile(number, too_long(limit))
        yield line


def _remedy(head: list[str], keys: tuple[str, ...], delimiter: str, header_line: int) -> str:
    """Looks for the header further down, and with other delimiters."""
    for number, line in enumerate(head):
        for other in dict.fromkeys([delimiter, *_DELIMITERS]):
            if set(keys) <= {name.strip().strip('"') for name in line.split(other)}:
                causes, options = [], []
                if other != delimiter:
                    causes.append(f"the delimiter seems to be {_DELIMITERS[other]}")
                    options.append(f"`csv_delimiter={_DELIMITERS[other]}`")
                if number != header_line:
                    causes.append(f"the header seems to be line {number + 1}")
                    options.append(f"`csv_skip_rows={number}`")
                if options:
                    return f"{' and '.join(causes)}: give {' and '.join(options)}"
    return "choose with `json_keys`"


def _is_padded(lines: list[str], delimiter: str) -> bool:
    """Whether the header, and the first row that has no quote right there, are typed as `id, text`."""
    bare = re.sub(r'"[^"]*"', '""', "".join(lines)).splitlines()
    seconds = [line.partition(delimiter)[2] for line in bare if line.strip()]
    telling = [*seconds[:1], *(cell for cell in seconds[1:] if not cell.startswith('"'))][:2]
    return len(telling) == 2 and all(cell.startswith(" ") for cell in telling)


def _cells(
    lines: Iterator[str], delimiter: str, first: int, *, quoted: bool, padded: bool
) -> Iterator[tuple[int, list[str]]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, line = (
        csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True),
        first,
    )
    try:
        for cells in reader:
            # Spreadsheets save an empty row as its delimiters.
            if cells == [""] or any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise BrokenFile(line, too_long(csv.field_size_limit())) from None
        cause = "the file is cut short inside quotes" if "end of data" in str(error) else str(error)
        remedy = "check `csv_delimiter`, or give `csv_quoting='none'` if quotes are ordinary text here"
        raise BrokenFile(line, f"{cause}; {remedy}") from None


def delimited_rows(text: IO[str], options: ReadOptions, *, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
    lines, skipped = _lines(text, options.max_record_bytes), options.csv_skip_rows
    head = list(islice(lines, _HEAD_LINES))
    if head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
        delimiter, skipped = declared[1], max(skipped, 1)
    delimiter = options.csv_delimiter or delimiter
    quoted, padded = options.csv_quoting != "none", _is_padded(head[skipped:], delimiter)
    rows = _cells(islice(chain(head, lines), skipped, None), delimiter, skipped, quoted=quoted, padded=padded)
    try:
        line, header = next(rows)
    except StopIteration:
        return
    except BrokenFile as error:
        remedy = _remedy(head, options.keys, delimiter, error.line)
        raise BrokenFile(error.line, remedy if "`csv_" in remedy else error.cause) from None
    names = [name.strip() for name in header]
    for key in options.keys:
        if key not in names:
            remedy = _remedy(head, options.keys, delimiter, line)
            raise BrokenFile(line, f"no column {key!r}; the columns are {listed(names)}; {remedy}")
        if names.count(key) > 1:
            raise BrokenFile(line, f"{names.count(key)} columns are named {key!r}: rename all but one")
    wanted = [names.index(key) for key in options.keys]
    for line, cells in rows:
        if len(cells) != len(names):
            cause = (
                f"{len(cells)} field(s) where the header has {len(names)}; check quotes and `csv_delimiter`"
            )
            yield Row(line, len(cause), BadRecord(cause))
        # Files joined with `cat` repeat their header.
        elif len(names) == 1 or [cells[0].removeprefix("\ufeff"), *cells[1:]] != header:
            values = tuple(cells[column] for column in wanted)
            yield Row(line, sum(map(len, values)), values)
