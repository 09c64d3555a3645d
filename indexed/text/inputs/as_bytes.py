"""Finds a unit's texts without making a `str` of any, for an engine that reads UTF-8.

Each function gives the records that the format's own parser would give, or None to leave the unit to it.
"""

from typing import Any

import numpy as np

from indexed.native import NativeKernel
from indexed.text.inputs.kernels import BLOCK, TOO_MANY, UNUSUAL
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import Records
from indexed.text.kernels import PADDING
from indexed.text.utf8 import Utf8Texts

_json_texts = NativeKernel("indexed.text.inputs.kernels.jsonl", "json_texts")
_line_texts = NativeKernel("indexed.text.inputs.kernels.plain", "line_texts")
_USUAL_LINES = 1 << 16


def _found(kernel: NativeKernel, data: bytes, *arguments: Any) -> Utf8Texts | None:
    source = np.frombuffer(data if data.endswith(b"\n") else data + b"\n", np.uint8)
    out = np.empty(len(source) + max(BLOCK, PADDING), np.uint8)
    room, count = _USUAL_LINES, TOO_MANY
    while count == TOO_MANY:
        offsets = np.empty(room + 1, np.int64)
        count = kernel(source, len(source), out, offsets, room, *arguments)
        room *= 8
    offsets[0] = 0
    return None if count == UNUSUAL else Utf8Texts(out, offsets[: count + 1])


def json_records(data: bytes, options: ReadOptions) -> Records | None:
    columns: list[Any] = []
    for key in options.keys:
        spelling = np.frombuffer(key.encode(errors="surrogatepass"), np.uint8)
        if (texts := _found(_json_texts, data, spelling, len(spelling))) is None:
            return None
        columns.append(texts)
    return Records(columns, range(len(columns[0])), len(columns[0]))


def plain_records(data: bytes, options: ReadOptions) -> Records | None:
    if options.keep_line_ends and not data.endswith(b"\n"):
        return None
    if (lines := _found(_line_texts, data, options.keep_line_ends, options.keep_blank_lines)) is None:
        return None
    if options.keep_blank_lines:
        return Records([lines], range(len(lines)), len(lines))
    kept = np.flatnonzero(np.diff(lines.offsets))
    texts = Utf8Texts(lines.data, np.concatenate([[0], lines.offsets[kept + 1]]))
    return Records([texts], kept.tolist(), len(lines))


def table_records(table: Any) -> Records | None:
    columns: list[Any] = []
    for column in table.columns:
        if (texts := _arrow_texts(column)) is None:
            return None
        columns.append(texts)
    return Records(columns, range(len(table)), len(table))


def _arrow_texts(column: Any) -> Utf8Texts | None:
    import pyarrow

    offset_types = {pyarrow.string(): np.int32, pyarrow.large_string(): np.int64}
    if column.type not in offset_types or column.null_count:
        return None
    try:
        column.validate(full=True)  # Nothing has checked yet that the strings are UTF-8.
    except pyarrow.ArrowInvalid:
        return None
    parts, offsets = [], [np.zeros(1, np.int64)]
    for chunk in filter(len, column.chunks):
        _, stored, text = chunk.buffers()
        edges = np.frombuffer(stored, offset_types[column.type], chunk.offset + len(chunk) + 1)[
            chunk.offset :
        ]
        parts.append(memoryview(text or b"")[edges[0] : edges[-1]])
        offsets.append(edges[1:].astype(np.int64) - edges[0] + offsets[-1][-1])
    return Utf8Texts(np.frombuffer(b"".join([*parts, bytes(PADDING)]), np.uint8), np.concatenate(offsets))
