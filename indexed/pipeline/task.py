"""A worker's side of a job: read a unit, encode it, store its tokens."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from indexed.format.dtypes import checked_cast
from indexed.format.manifest import Block
from indexed.pipeline.recipe import Piece, Recipe, WrongIds
from indexed.pipeline.report import PieceReport, UnitReport, line_marks
from indexed.pipeline.sinks import Sink
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.units import Unit


def _report_of(piece: Piece, tokens: memoryview) -> PieceReport:
    return PieceReport(
        checked_cast(piece.lengths, "<i4", what="sequence length").tobytes(),
        piece.sequences_per_document.astype("<i4").tobytes(),
        Block.of(tokens),
        piece.texts_with_special_tokens,
    )


@dataclass(frozen=True)
class EncodeTask:
    reading: ReadOptions
    recipe: Recipe
    sink: Sink

    def start(self) -> Callable[[tuple[int, Unit]], Any]:
        read = UnitReader(self.reading)
        # After the first read: an engine would take the memory of a reader's library for its own cache.
        start_recipe = cache(self.recipe.start)
        dtypes = self.recipe.dtypes(self.reading.keys)

        def run(numbered: tuple[int, Unit]) -> Any:
            source, unit = numbered
            records, wrong_ids = read(unit), None
            try:
                records, pieces = start_recipe()(records)
            except WrongIds as error:
                # Only the parent knows the line at which this unit starts.
                wrong_ids, pieces = error.problem, [Piece(*np.empty((3, 0), dtype)) for dtype in dtypes]
            tokens = [np.ascontiguousarray(piece.ids).view(np.uint8).data for piece in pieces]
            report = UnitReport(
                source=source,
                stop=unit.stop,
                file_bytes_done=unit.file_bytes_done,
                documents=len(records.lines),
                line_count=records.line_count,
                line_marks=line_marks(records.lines),
                problems=records.problems,
                documents_before_problems=[bisect(records.lines, line) for line, _ in records.problems],
                dropped_bytes=records.dropped_bytes,
                pieces=list(map(_report_of, pieces, tokens)),
                wrong_ids=wrong_ids,
            )
            return self.sink.put(report, tokens)

        return run
