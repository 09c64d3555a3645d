"""Units of Parquet and Arrow files. Positions count rows.

A worker reads small row groups itself. A large one is streamed by the planner and dealt out in slices.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from indexed.errors import InputError, MissingDependencyError
from indexed.text.inputs.as_bytes import table_records
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.records import RECORD_OVERHEAD, BadRecord, Records, Span, listed
from indexed.text.inputs.sources import Source
from indexed.text.inputs.streams import open_stored
from indexed.text.inputs.values import checked

COLUMNAR = ("parquet", "arrow")
_BATCH_ROWS = 1024
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@dataclass(frozen=True)
class TableUnit(Span):
    groups: range = range(0)  # The row groups that hold exactly these rows,
    packed: bytes | None = None  # or else the rows, as an Arrow stream.


@contextmanager
def _opened(source: Source) -> Iterator[tuple[Any, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise MissingDependencyError.of("pyarrow", f"Reading {source.label}") from error
    if source.size is None or source.compression:
        raise InputError(f"{source.label}: {source.format} must be a file, neither piped nor in an archive")
    with open_stored(source) as file:
        try:
            yield pyarrow, file
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{source.label} is cut short or is not {source.format}: {error}") from error


def _paths(fields: Iterable[Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for field in fields:
        yield (*above, field.name)
        if str(field.type).startswith("struct"):
            yield from _paths(field.type, (*above, field.name))


def _key_paths(source: Source, schema: Any, keys: tuple[str, ...]) -> list[tuple[str, ...]]:
    known = list(_paths(schema))
    paths = [(key,) if (key,) in known else tuple(key.split(".")) for key in keys]
    for key, path in zip(keys, paths, strict=True):
        if known.count(path) != 1:
            fault = "several columns" if path in known else "no column"
            names = listed(map(".".join, known))
            raise InputError(
                f"{source.label}: {fault} {key!r}; the columns are {names}; choose with `json_keys`"
            )
    return paths


def _picked(table: Any, paths: list[tuple[str, ...]]) -> Any:
    """A table or batch with one column for each key."""
    columns = []
    for top, *below in paths:
        column = table.column(top)
        for name in below:
            column = column.flatten()[column.type.get_field_index(name)]
        columns.append(column)
    return type(table).from_arrays(columns, names=list(map(str, range(len(columns)))))


def _dealt(
    source: Source, batches: Iterable[tuple[Any, int]], position: int, size: int, start: int, stop: int | None
) -> Iterator[TableUnit]:
    """Units for batches whose first row is at `position`. Each batch comes with the file's bytes done."""
    from pyarrow import BufferOutputStream, ipc

    def unit() -> TableUnit:
        sink = BufferOutputStream()
        with ipc.new_stream(sink, held[0].schema) as writer:
            for piece in held:
                writer.write_batch(piece)
        return TableUnit(
            source, first, first + sum(map(len, held)), done, packed=sink.getvalue().to_pybytes()
        )

    held: list[Any] = []
    first, weight, done = max(start, position), 0, 0
    for batch, done in batches:  # noqa: B007
        row_bytes = batch.nbytes // max(len(batch), 1) + RECORD_OVERHEAD
        at, end = max(start - position, 0), len(batch) if stop is None else min(stop - position, len(batch))
        while at < end:
            count = min((size - weight) // row_bytes + 1, end - at)
            held.append(batch.slice(at, count))
            at, weight = at + count, weight + count * row_bytes
            if weight >= size:
                yield unit()
                held, first, weight = [], position + at, 0
        position += len(batch)
        if stop is not None and position >= stop:
            break
    if held:
        yield unit()


def _parquet_units(
    source: Source, options: ReadOptions, size: int, start: int, stop: int | None
) -> Iterator[TableUnit]:
    with _opened(source) as (arrow, file):
        parquet = arrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        paths, meta = _key_paths(source, parquet.schema_arrow, options.keys), parquet.metadata
        below = tuple(f"{key}." for key in options.keys)
        leaves = [n for n in range(meta.num_columns) if f"{meta.schema.column(n).path}.".startswith(below)]
        stop = meta.num_rows if stop is None else stop

        def done(row: int) -> int:
            return (source.size or 0) * row // meta.num_rows

        def streamed(number: int, row: int, rows: int) -> Iterator[tuple[Any, int]]:
            for batch in parquet.iter_batches(rows, [number], list(options.keys), use_threads=False):
                row += len(batch)
                yield _picked(batch, paths), done(row)

        end, weight, run = 0, 0, None  # `run` gathers small groups into one unit.
        for number in range(meta.num_row_groups):
            group = meta.row_group(number)
            first, end = end, end + group.num_rows
            if max(first, start) >= min(end, stop):
                continue
            stored = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            stored += group.num_rows * RECORD_OVERHEAD
            is_whole = start <= first and end <= stop and stored <= 2 * size
            if run and (not is_whole or weight + stored > size):
                yield run
                run, weight = None, 0
            if is_whole:
                groups = range(run.groups.start if run else number, number + 1)
                run = TableUnit(source, run.start if run else first, end, done(end), groups)
                weight += stored
            else:
                rows = min(size * group.num_rows // stored + 1, _BATCH_ROWS)
                yield from _dealt(source, streamed(number, first, rows), first, size, start, stop)
        if run:
            yield run


def _arrow_batches(source: Source, options: ReadOptions) -> Iterator[tuple[Any, int]]:
    with _opened(source) as (arrow, file):
        has_footer = file.read(6) == b"ARROW1"
        file.seek(max((source.size or 0) - len(_END_OF_STREAM), 0))
        if not has_footer and file.read() != _END_OF_STREAM:
            raise InputError(f"{source.label} is cut short or is not arrow: it has no end mark")

        def reader(fields: list[int] | None) -> Any:
            file.seek(0)
            only = arrow.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            return (arrow.ipc.open_file if has_footer else arrow.ipc.open_stream)(file, options=only)

        schema = reader(None).schema
        paths = _key_paths(source, schema, options.keys)
        batches = reader(sorted({schema.get_field_index(path[0]) for path in paths}))
        if has_footer:
            batches = map(batches.get_batch, range(batches.num_record_batches))
        for batch in batches:
            yield _picked(batch, paths), file.tell()


def count_rows(source: Source, options: ReadOptions) -> int:
    if source.format == "arrow":
        return sum(len(batch) for batch, _ in _arrow_batches(source, options))
    with _opened(source) as (arrow, file):
        return int(arrow.parquet.read_metadata(file).num_rows)


def row_group_ends(source: Source) -> list[int]:
    """The row after each row group of a Parquet file, less those that are empty."""
    with _opened(source) as (arrow, file):
        meta = arrow.parquet.read_metadata(file)
    return list(accumulate(filter(None, (meta.row_group(n).num_rows for n in range(meta.num_row_groups)))))


def table_units(
    source: Source, options: ReadOptions, size: int, start: int, stop: int | None
) -> Iterator[TableUnit]:
    if source.format == "parquet":
        return _parquet_units(source, options, size, start, stop)
    return _dealt(source, _arrow_batches(source, options), 0, size, start, stop)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every field that any other has, such as another tool's arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class TableReader:
    def __init__(self, options: ReadOptions, *, as_bytes: bool) -> None:
        self._options, self._as_bytes = options, as_bytes
        self._footer: dict[Source, Any] = {}  # Of the latest file.

    def _table(self, unit: TableUnit) -> Any:
        if unit.packed is not None:
            from pyarrow import ipc

            return ipc.open_stream(unit.packed).read_all()
        with _opened(unit.source) as (arrow, file):
            parquet = arrow.parquet.ParquetFile(file, metadata=self._footer.get(unit.source))
            self._footer = {unit.source: parquet.metadata}
            table = parquet.read_row_groups(unit.groups, list(self._options.keys), use_threads=False)
            return _picked(table, _key_paths(unit.source, parquet.schema_arrow, self._options.keys))

    def __call__(self, unit: TableUnit) -> Records:
        table, options = self._table(unit), self._options
        if self._as_bytes and table.nbytes <= options.max_record_bytes and (found := table_records(table)):
            return found
        rows = range(len(table))

        def one(row: int) -> tuple[Any, ...]:
            try:
                return checked([_without_nulls(column[row].as_py()) for column in table.columns], options)
            except UnicodeDecodeError:
                raise BadRecord("a string that is not valid utf-8") from None

        try:
            records = Records([column.to_pylist() for column in table.columns], rows, len(rows))
        except UnicodeDecodeError:
            return Records.one_by_one(enumerate(rows), one, keys=len(options.keys), line_count=len(rows))
        if options.raw_values:
            records.columns = list(map(_without_nulls, records.columns))
        is_plain = all(set(map(type, column)) == {str} for column in records.columns)
        if is_plain and table.nbytes <= options.max_record_bytes:
            return records
        return records.refined(lambda values: checked(values, options))
