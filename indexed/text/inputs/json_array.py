"""Finds the records of a JSON array, or of a series of objects, without holding the file."""

import json
import re
from collections.abc import Iterator
from typing import IO

from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import BrokenFile, Row, too_long

_CHUNK = 1 << 20
# A literal or an escape that the end of the buffer has cut fails within this distance of it.
_MARGIN = 16
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_DECODER = json.JSONDecoder(parse_int=float)


class _Scanner:
    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit = text, limit
        self._buffer, self._at, self.line = "", 0, 0

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > self._limit + _MARGIN:
            raise BrokenFile(self.line, too_long(self._limit))
        if chunk := self._text.read(max(_CHUNK, held)):
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return bool(chunk)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def takes(self, mark: str) -> bool:
        if is_next := self.peek() == mark:
            self._at += 1
        return is_next

    def value(self) -> Row:
        self.peek()
        while True:
            try:
                end = _DECODER.raw_decode(self._buffer, self._at)[1]
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._buffer) - _MARGIN or error.msg.startswith("Unterminated")
                if is_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                cause = "the file is cut short, or ends in invalid JSON" if is_cut else "invalid JSON"
                raise BrokenFile(self.line, f"{cause}: {error.msg.removesuffix(' at')}") from None
            except RecursionError:
                raise BrokenFile(self.line, "JSON that is nested too deeply") from None
            if end < len(self._buffer) - _MARGIN or not self._read_more():
                data = self._buffer[self._at : end].encode(errors="surrogatepass")
                row = Row(self.line, len(data), data)
                self._move_to(end)
                return row


def json_rows(text: IO[str], options: ReadOptions) -> Iterator[Row]:
    scanner = _Scanner(text, options.max_record_bytes)
    while scanner.peek():
        if not scanner.takes("["):
            yield scanner.value()
            continue
        while not scanner.takes("]"):
            yield scanner.value()
            if not scanner.takes(",") and scanner.peek() != "]":
                cause = "expected ',' or ']'" if scanner.peek() else "the file is cut short: no ']' ends it"
                raise BrokenFile(scanner.line, cause)
