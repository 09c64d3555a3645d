"""Recognises a file that is not what its name or the options say."""

import codecs
import re

from indexed.errors import InputError
from indexed.text.inputs.sources import Source

SIGNATURE_BYTES = 512
_SIGNATURES = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "is UTF-32: give `encoding='utf-32'`",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is UTF-16: give `encoding='utf-16'`",
    (b"\x1f\x8b",): "is compressed with gzip: its name must end in .gz",
    (b"\x28\xb5\x2f\xfd",): "is compressed with zstd: its name must end in .zst",
    (b"\xfd7zXZ\x00",): "is compressed with xz: its name must end in .xz",
    tuple(
        b"BZh%d1AY&SY" % level for level in range(1, 10)
    ): "is compressed with bzip2: its name must end in .bz2",
    (codecs.BOM_UTF8.decode("latin-1").encode(),): "starts with UTF-8's BOM: leave out `encoding`",
    (b"PAR1\x15",): "is Parquet: give `input_format='parquet'`",
    (b"ARROW1\0\0", b"\xff\xff\xff\xff"): "is Arrow: give `input_format='arrow'`",
    (b"PK\x03\x04",): "is a zip archive or an office document: unpack it, or save it as text",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data: run `git lfs pull`",
}
_JSON_OBJECT = re.compile(rb'\s*\{\s*"[^"\n]*"\s*:')
NOT_ONE_OBJECT_A_LINE = re.compile(rb'\s*(\[\s*[{\]]|\{[ \t]*[\r\n]+\s*")')


def refuse_other_kind_of_file(source: Source, start: bytes) -> None:
    """These faults spoil every line, so skipping lines is no remedy."""
    if start.startswith((b"ustar\0", b"ustar  \0"), 257):
        raise InputError(f"{source.label} is a tar archive: unpack it, and give the folder")
    for signatures, cause in _SIGNATURES.items():
        if start.startswith(signatures):
            raise InputError(f"{source.label} {cause}")
    # Without a BOM, UTF-16 of Latin letters is valid UTF-8, and would be tokenized as nonsense.
    if start[:64].count(0) * 4 > len(start[:64]):
        raise InputError(
            f"{source.label} is binary, or UTF-16: if so, give `encoding='utf-16-le'` or 'utf-16-be'"
        )
    if source.format == "text" and not source.format_was_given and _JSON_OBJECT.match(start):
        raise InputError(f"{source.label} is named as text but looks like JSONL: give `input_format`")
    if source.format == "jsonl" and NOT_ONE_OBJECT_A_LINE.match(start):
        raise InputError(
            f"{source.label}:1: this is pretty-printed JSON or a JSON array, not one object a line; "
            "give `input_format='json'`"
        )
