"""The same texts in every format, written by each format's usual library."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq

from indexed.text.inputs.opening import open_inputs
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.units import plan_units

TEXTS = [f'{n} "naïve", a;b\t[x]\n\nend{"!" * (n % 7) ** 3}' for n in range(60)]
NAMES = ["a.jsonl", "a.jsonl.xz", "a.jsonl.bz2", "a.json", "a.json.gz", "a.csv", "a.tsv.gz"]
NAMES += ["a.parquet", "a.arrow", "a.feather"]


def write(path, texts=TEXTS, *, rows=None, group=7):
    rows = rows or [{"id": n, "text": text} for n, text in enumerate(texts)]
    kind, sink, table = path.suffixes[0], io.BytesIO(), lambda: pa.Table.from_pylist(rows)
    if kind == ".parquet":
        pq.write_table(table(), sink, row_group_size=group)
    elif kind in (".arrow", ".feather"):
        with (pa.ipc.new_stream if kind == ".arrow" else pa.ipc.new_file)(sink, table().schema) as writer:
            writer.write_table(table(), group)
    elif kind in (".csv", ".tsv"):
        text = io.StringIO()
        csv.writer(text, "excel" if kind == ".csv" else "excel-tab").writerows(
            [rows[0], *map(dict.values, rows)]
        )
        sink.write(text.getvalue().encode())
    else:
        sink.write(
            (json.dumps(rows, indent=1) if kind == ".json" else "\n".join(map(json.dumps, rows))).encode()
        )
    pack = {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}.get(path.suffix, bytes)
    path.write_bytes(pack(sink.getvalue()))
    return path


def read(inputs, **options):
    """The first key's values, and then the cause of each bad record."""
    sources, reading = open_inputs(inputs, **options)
    units = [unit for source in sources for unit in plan_units(source, reading, size=2000)]
    found = list(map(UnitReader(reading), units))
    return [value for each in found for value in each.columns[0]] + [
        cause for each in found for _, cause in each.problems
    ]
