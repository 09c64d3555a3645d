"""Writing a repaired dataset's index, in the dialect that it had, and its manifest."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from indexed.audit.damage.outline import Outline
from indexed.audit.damage.record import Record
from indexed.audit.damage.remains import Remains, running_sums
from indexed.format.dtypes import MEGATRON_CODES
from indexed.format.header import MAGIC, MEGATRON_HEADER, TNT_HEADER, TNT_MAGIC, Header, read_header
from indexed.format.manifest import Input, LineMark, Tables, file_blocks, write_manifest
from indexed.format.paths import bin_path, idx_path, manifest_path
from indexed.storage.source import LocalFile

REPAIRED_OPTION = (
    "repaired"  # It also keeps `preprocess` from taking the dataset for its own finished output.
)


def outline_index(outline: Outline) -> Remains:
    """The outline as an index of one byte a token."""
    path = Path(outline.folder, "index")
    with closing(outline.spool()) as spool:
        spool.write_index(path, np.uint8)
    source = LocalFile(str(path))
    return Remains(source, read_header(source), None)


def write_index(path: str, plain: Remains, dtype: np.dtype, like: Header | None) -> None:
    """`like` gives the dialect and the dtype's code. Without it, both are Megatron's."""
    code, count = like.dtype_code if like else MEGATRON_CODES[dtype], plain.sequences
    entries, zero = plain.stored("documents"), [np.zeros(1, np.int64)]
    columns: list[Iterator[np.ndarray]]
    if like and like.is_tnt:
        header = TNT_HEADER.pack(TNT_MAGIC, 1, code, dtype.itemsize, count, count, entries)
        shape_starts = (np.arange(*span) for span in plain.spans(0, count + 1))
        columns = [shape_starts, chain(zero, running_sums(plain.length_blocks())), plain.length_blocks()]
    else:
        header = MEGATRON_HEADER.pack(MAGIC, 1, code, count, entries)
        pointers = (block * dtype.itemsize for block in plain.blocks("pointers"))
        columns = [(block.astype(np.int32) for block in plain.length_blocks()), pointers]
    if like and like.dialect.startswith("fairseq"):
        header = header[:-8]
    else:
        columns.append(plain.blocks("documents"))
    if like and like.dialect == "multimodal":
        columns.append(block.astype(np.int8) for block in plain.blocks("modes"))
    with open(path, "wb") as file:
        file.write(header)
        file.writelines(block.data for block in chain.from_iterable(columns))


def _first_inputs(inputs: list[Input], documents: int) -> Iterator[Input]:
    for each in inputs:
        if documents > 0:
            yield msgspec.structs.replace(each, documents=min(each.documents, documents))
        documents -= each.documents


def write_new_manifest(staged: str, record: Record, plain: Remains, origin: Input | None) -> None:
    """The old manifest, with the staged files' totals and checksums.

    `origin` stands in for the inputs if documents have new numbers, which no longer lead to their lines.
    """
    old, documents = record.manifest, plain.documents
    if origin:
        inputs, skipped, marks = [origin], [], [LineMark(0, 1, False)]
    else:
        inputs = list(_first_inputs(old.inputs, documents))
        skipped = [row for row in record.tables.skipped if row.input < len(inputs)]
        marks = [mark for mark in record.tables.line_marks if mark.document < documents]
    empty, before = 0, 0
    for ends in plain.document_ends():
        empty, before = empty + int(np.count_nonzero(np.diff(ends, prepend=before) == 0)), ends[-1]
    counts = {"documents": documents, "sequences": plain.sequences, "tokens": plain.tokens}
    totals = msgspec.structs.replace(old.totals, **counts, empty_documents=empty, skipped=len(skipped))
    options = {**old.options, REPAIRED_OPTION: True}
    tables = Tables(skipped, marks, file_blocks(bin_path(staged)), file_blocks(idx_path(staged)))
    with open(manifest_path(staged), "wb") as file:
        write_manifest(
            file, msgspec.structs.replace(old, totals=totals, options=options, inputs=inputs), tables
        )
