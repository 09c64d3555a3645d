"""Turns a unit into records, in the worker."""

import codecs
import io
import re
from collections.abc import Callable

from indexed.errors import InputError
from indexed.text.inputs.jsonl import JsonLinesParser
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.plain import PlainTextParser
from indexed.text.inputs.records import Problem, Records
from indexed.text.inputs.sources import Source
from indexed.text.inputs.units import Unit

_SIGNATURES = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "is UTF-32: give --encoding utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is UTF-16: give --encoding utf-16",
    (b"\x1f\x8b",): "is compressed with gzip: its name must end in .gz",
    (b"\x28\xb5\x2f\xfd",): "is compressed with zstd: its name must end in .zst",
    (b"\xfd7zXZ\x00",): "is compressed with xz: unpack it",
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): "is compressed with bzip2: unpack it",
    (codecs.BOM_UTF8.decode("latin-1").encode(),): "starts with UTF-8's BOM: leave out --encoding",
    (b"PK\x03\x04",): "is a zip archive or an office document: unpack it, or save it as text",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data: run `git lfs pull`",
}
_JSON_OBJECT = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:')
_NOT_ONE_OBJECT_A_LINE = re.compile(rb'\s*(\[\s*[{\]]|\{[ \t]*[\r\n]+\s*")')


def _refuse_other_kind_of_file(source: Source, start: bytes) -> None:
    """These faults spoil every line, so skipping lines is no remedy."""
    for signatures, cause in _SIGNATURES.items():
        if start.startswith(signatures):
            raise InputError(f"{source.path} {cause}")
    # Without a BOM, UTF-16 of Latin letters is valid UTF-8, and would be tokenized as nonsense.
    if start[:64].count(0) * 4 > len(start[:64]):
        raise InputError(f"{source.path} is binary, or UTF-16: if so, give --encoding utf-16-le or utf-16-be")
    if source.format == "text" and not source.format_was_given and _JSON_OBJECT.match(start):
        raise InputError(f"{source.path} is named as text but looks like JSONL: give --input-format")
    if source.format == "jsonl" and _NOT_ONE_OBJECT_A_LINE.match(start):
        raise InputError(
            f"{source.path}:1: this is pretty-printed JSON or a JSON array, not one object a line; "
            "convert it with `jq -c .` or `jq -c '.[]'`"
        )


def _split_lines(data: bytes) -> list[bytes]:
    """The lines with their ends."""
    # readlines is several times faster, but knows no carriage returns.
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


class UnitReader:
    def __init__(self, options: ReadOptions) -> None:
        self._limit = options.max_record_bytes
        self._parsers: dict[str, Callable[[list[bytes]], Records]] = {
            "jsonl": JsonLinesParser(options),
            "text": PlainTextParser(options),
        }

    def __call__(self, unit: Unit) -> Records:
        data, then_oversized = unit.read(self._limit + len(codecs.BOM_UTF8))
        if unit.start == 0:
            data = data.removeprefix(codecs.BOM_UTF8)
            _refuse_other_kind_of_file(unit.source, data)
        lines = _split_lines(data)
        oversized = []
        if len(data) > self._limit:
            oversized = [
                number for number, line in enumerate(lines) if len(line.rstrip(b"\r\n")) > self._limit
            ]
        if then_oversized:
            oversized.append(len(lines))
            lines.append(b"")
        for number in oversized:
            lines[number] = b""
        records = self._parsers[unit.source.format](lines)
        cause = f"a record of more than {self._limit:,} bytes; raise --max-record-bytes to read it"
        records.problems = sorted(records.problems + [Problem(number, cause) for number in oversized])
        return records
