"""A worker's side of a job: read a unit, encode it, and store its tokens in input order."""

import os
import shutil
import uuid
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexed.errors import WorkerError
from indexed.executors.base import Executor, Paused
from indexed.format.dtypes import checked_cast
from indexed.format.manifest import Block, LineMark
from indexed.pipeline.journal import ColumnReport, UnitReport
from indexed.pipeline.recipes.base import Encode, EncodedColumn, Recipe, RecordMismatch
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.units import Unit

# Beyond this a unit gets one inexact mark, so that the manifest stays small beside the data.
_MAX_LINE_MARKS = 256


class NumberedUnit(NamedTuple):
    source: int
    unit: Unit
    is_first: bool  # Of this run.


# The recipe that this process started last. A worker that runs job after job loads its engine once.
_started: list[tuple[Recipe, Encode]] = []


def started_recipe(recipe: Recipe, *, is_first: bool) -> Encode:
    if not _started or _started[0][0] is not recipe:
        _started.clear()
        _started.append((recipe, recipe.start(is_first=is_first)))
    return _started[0][1]


class UnitEncoder:
    """Gives a unit's report, and its tokens for each dataset."""

    def __init__(self, reading: ReadOptions, recipe: Recipe) -> None:
        self._read = UnitReader(reading, as_bytes=recipe.reads_bytes())
        self._recipe, self._dtypes = recipe, recipe.dtypes(reading.keys)

    def __call__(self, numbered: NumberedUnit) -> tuple[UnitReport, list[memoryview]]:
        source, unit, is_first = numbered
        encode = started_recipe(self._recipe, is_first=is_first)
        records, mismatch = self._read(unit), None
        try:
            records, columns = encode(records)
        except RecordMismatch as error:
            # The parent raises the error, since only it knows at which line this unit starts.
            mismatch = error.problem
            columns = [EncodedColumn(*np.empty((3, 0), dtype)) for dtype in self._dtypes]
        tokens = [np.ascontiguousarray(column.ids).view(np.uint8).data for column in columns]
        report = UnitReport(
            source=source,
            stop=unit.stop,
            file_bytes_done=unit.file_bytes_done,
            documents=len(records.lines),
            line_count=records.line_count,
            line_marks=_line_marks(records.lines),
            problems=records.problems,
            documents_before_problems=[bisect(records.lines, line) for line, _ in records.problems],
            dropped_bytes=records.dropped_bytes,
            columns=list(map(_report_of, columns, tokens)),
            engine_mismatch=mismatch,
        )
        return report, tokens


@dataclass(frozen=True)
class EncodeTask:
    reading: ReadOptions
    recipe: Recipe
    sink: "TokenSink"

    def start(self) -> Callable[[NumberedUnit], Any]:
        encode = UnitEncoder(self.reading, self.recipe)
        return lambda numbered: self.sink.put(*encode(numbered))


def _report_of(column: EncodedColumn, tokens: memoryview) -> ColumnReport:
    return ColumnReport(
        checked_cast(column.lengths, "<i4", what="sequence length").tobytes(),
        column.sequences_per_document.astype("<i4").tobytes(),
        Block.of(tokens),
        column.texts_with_special_tokens,
    )


def _line_marks(lines: Sequence[int]) -> list[LineMark]:
    if not lines or lines[-1] - lines[0] == len(lines) - 1:
        return [LineMark(0, line, True) for line in lines[:1]]
    jumps = [0, *(np.flatnonzero(np.diff(lines) != 1) + 1).tolist()]
    if len(jumps) > _MAX_LINE_MARKS:
        return [LineMark(0, lines[0], False)]
    return [LineMark(document, lines[document], True) for document in jumps]


class TokenSink(ABC):
    """How a worker's tokens reach the token files."""

    @abstractmethod
    def put(self, report: UnitReport, tokens: list[memoryview]) -> Any:
        """In a worker: store a unit's tokens, one buffer for each file. Returns the unit's result."""

    def answerer(self) -> Callable[[Any], Any] | None:
        """In the parent: what answers the workers' questions."""
        return None

    def collect(self, result: Any) -> UnitReport:
        """In the parent, in unit order: once this returns, the unit's tokens are in the files."""
        return result


def write_at(path: str, data: memoryview, offset: int) -> None:
    # Without O_CREAT: a run whose folder was taken over must fail, not start a file with holes.
    descriptor = os.open(path, os.O_WRONLY)
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class InPlaceSink(TokenSink):
    """A worker asks for its offsets and writes there. That is safe on one machine only."""

    paths: Sequence[str]
    starts: Sequence[int]

    def put(self, report: UnitReport, tokens: list[memoryview]) -> Paused:
        def write(offsets: list[int]) -> UnitReport:
            for path, data, offset in zip(self.paths, tokens, offsets, strict=True):
                write_at(path, data, offset)
            return report

        return Paused([len(data) for data in tokens], write)

    def answerer(self) -> Callable[[list[int]], list[int]]:
        ends = list(self.starts)

        def reserve(sizes: list[int]) -> list[int]:
            offsets = ends.copy()
            ends[:] = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
            return offsets

        return reserve


def differs_from_written(path: Path) -> WorkerError:
    if not path.exists():
        return WorkerError(f"a node wrote {path}, but it is not there: all nodes must share that folder")
    return WorkerError(
        f"{path} differs from what its node wrote; check the shared file system, and repeat the command"
    )


class UnitFileSink(TokenSink):
    """A worker writes a file of its own, and the parent appends it. That is safe on a shared folder."""

    def __init__(self, folder: Path, paths: Sequence[str], starts: Sequence[int]) -> None:
        self._folder, self._paths, self._ends = folder, paths, list(starts)

    def put(self, report: UnitReport, tokens: list[memoryview]) -> tuple[UnitReport, str]:
        # Each attempt has its own name: a node that was given up for lost may still be writing.
        path = self._folder / uuid.uuid4().hex
        path.touch(exist_ok=False)
        offset = 0
        for data in tokens:
            write_at(str(path), data, offset)
            offset += len(data)
        return report, path.name

    def collect(self, result: tuple[UnitReport, str]) -> UnitReport:
        report, path = result[0], self._folder / result[1]
        if not path.exists():
            raise differs_from_written(path)
        with open(path, "rb") as file:
            for output, column in enumerate(report.columns):
                data = file.read(column.block.size)
                if Block.of(data) != column.block:
                    raise differs_from_written(path)
                write_at(self._paths[output], memoryview(data), self._ends[output])
                self._ends[output] += len(data)
        path.unlink()
        return report


def sink_for(executor: Executor, paths: Sequence[str], starts: Sequence[int], folder: Path) -> TokenSink:
    """A sink that continues the files in `paths` at `starts`. Remote workers write in `folder`."""
    shutil.rmtree(folder, ignore_errors=True)  # A killed run may have left it.
    if executor.is_local:
        return InPlaceSink(paths, tuple(starts))
    folder.mkdir(exist_ok=True)
    return UnitFileSink(folder, paths, starts)
