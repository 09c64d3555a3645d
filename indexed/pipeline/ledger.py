"""The parent's running account of a job: where it stands, and what the index and manifest need."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from indexed.format.manifest import Input, LineMark, Skipped, Totals
from indexed.pipeline.report import UnitReport


@dataclass
class Cursor:
    """The place at which the next unit starts."""

    source: int = 0
    position: int = 0
    line: int = 1
    document: int = 0

    def first_line(self, report: UnitReport) -> int:
        return self.line if report.source == self.source else 1

    def advance(self, report: UnitReport) -> None:
        self.line = self.first_line(report) + report.line_count
        self.source, self.position = report.source, report.stop
        self.document += report.documents


class Ledger:
    def __init__(self, inputs: list[Input], outputs: int) -> None:
        self.inputs = list(inputs)
        self.cursor = Cursor()
        self.units = 0
        self.has_ended = False
        self.totals = [Totals() for _ in range(outputs)]
        self.token_bytes = [0] * outputs
        self.file_bytes_done = 0
        self._bytes_of_source = 0

    def add(self, report: UnitReport) -> None:
        if report.source != self.cursor.source or not self.units:
            self._bytes_of_source = (self.inputs[report.source].share or (0,))[0]
        self.file_bytes_done += max(report.file_bytes_done - self._bytes_of_source, 0)
        self._bytes_of_source = max(report.file_bytes_done, self._bytes_of_source)
        self.cursor.advance(report)
        self.units += 1
        self.has_ended = report.is_last
        source = self.inputs[report.source]
        self.inputs[report.source] = msgspec.structs.replace(
            source,
            documents=source.documents + report.documents,
            skipped=source.skipped + len(report.problems),
            lines=source.lines + report.line_count,
        )
        for output, (totals, piece) in enumerate(zip(self.totals, report.pieces, strict=True)):
            self.token_bytes[output] += piece.block.size
            totals.documents += report.documents
            totals.sequences += piece.lengths.size
            totals.tokens += int(piece.lengths.sum(dtype=np.int64))
            totals.empty_documents += report.documents - int(np.count_nonzero(piece.sequences_per_document))
            totals.skipped += len(report.problems)
            totals.texts_with_special_tokens += piece.texts_with_special_tokens
            totals.dropped_bytes += report.dropped_bytes


def skipped_lines(reports: Iterable[UnitReport]) -> Iterator[Skipped]:
    cursor = Cursor()
    for report in reports:
        for line, cause in report.problems:
            yield Skipped(report.source, cursor.first_line(report) + line, cause)
        cursor.advance(report)


def joined_line_marks(reports: Iterable[UnitReport]) -> Iterator[LineMark]:
    """The units' marks in the dataset's numbers, less those that the mark before implies."""
    cursor, implied = Cursor(), None
    for report in reports:
        for document, line, exact in report.line_marks:
            mark = LineMark(cursor.document + document, cursor.first_line(report) + line, exact)
            if (rule := (report.source, mark.line - mark.document, exact)) != implied:
                implied = rule
                yield mark
        cursor.advance(report)
