"""Parses plain text, a document a line."""

import codecs

from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import Records, undecodable


class PlainTextParser:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options

    def __call__(self, lines: list[bytes]) -> Records:
        # Files joined with `cat` have a BOM in the middle.
        lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
        bare = [line.rstrip(b"\r\n") for line in lines]
        if self._options.keep_line_ends:
            bare = [text + b"\n" * (len(text) < len(line)) for text, line in zip(bare, lines, strict=True)]
        lines = bare
        try:
            texts = list(map(bytes.decode, lines))
        except UnicodeDecodeError:
            if not self._options.drop_undecodable:
                return Records.one_by_one(enumerate(lines), self._one, keys=1, line_count=len(lines))
            kept = [line.decode(errors="ignore").encode() for line in lines]
            records = self(kept)
            records.dropped_bytes = sum(map(len, lines)) - sum(map(len, kept))
            return records
        if self._options.keep_blank_lines:
            return Records([texts], range(len(lines)), len(lines))
        numbers = [number for number, text in enumerate(texts) if text and not text.isspace()]
        return Records([list(map(texts.__getitem__, numbers))], numbers, len(lines))

    def _one(self, line: bytes) -> tuple[str] | None:
        try:
            text = line.decode()
        except UnicodeDecodeError:
            raise undecodable(self._options.encoding) from None
        return (text,) if text.strip() or self._options.keep_blank_lines else None
