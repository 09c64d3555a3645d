"""Finds the documents of a text file in which they span lines."""

import re
from collections.abc import Iterator
from typing import IO

from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import BrokenFile, Row, too_long

_CHUNK = 1 << 20
_LEADING_BLANK_LINES = re.compile(r"\s*\n")


def _paragraphs(text: IO[str], limit: int) -> Iterator[str]:
    """Each with the blank lines that follow it."""
    held: list[str] = []
    length, has_text, has_ended = 0, False, False
    while line := text.readline(limit + 2):
        if line.isspace():
            has_ended = has_text
        else:
            if has_ended:
                yield "".join(held)
                held, length = [], 0
            has_text, has_ended = True, False
        held.append(line)
        if (length := length + len(line)) > limit:
            break
    yield "".join(held)


def _between(text: IO[str], separator: str, limit: int) -> Iterator[str]:
    rest = ""
    while len(rest) <= limit + len(separator) and (chunk := text.read(max(_CHUNK, len(rest)))):
        *whole, rest = (rest + chunk).split(separator)
        yield from whole
    yield rest


def _trimmed(piece: str, options: ReadOptions) -> tuple[int, str]:
    """The number of lines dropped from the front, and the document."""
    dropped = 0
    if not options.keep_blank_lines:
        if blank := _LEADING_BLANK_LINES.match(piece):
            dropped, piece = blank[0].count("\n"), piece[blank.end() :]
        piece = piece[: piece.find("\n", len(piece.rstrip())) + 1 or None]
    return dropped, piece if options.keep_line_ends else piece.removesuffix("\n")


def separated_rows(text: IO[str], options: ReadOptions) -> Iterator[Row]:
    limit, separator = options.max_record_bytes, ""
    if options.document_separator == "file":
        pieces = iter([text.read(limit + 1)])
    elif options.document_separator == "blank-line":
        pieces = _paragraphs(text, limit)
    else:
        separator = options.document_separator
        pieces = _between(text, separator, limit)
    line = 0
    for piece in pieces:
        if len(piece) > limit:
            raise BrokenFile(line, f"{too_long(limit)}, or check `document_separator`")
        if piece and not piece.isspace():
            dropped, document = _trimmed(piece, options)
            yield Row(line + dropped, len(document), (document,))
        line += piece.count("\n") + separator.count("\n")
