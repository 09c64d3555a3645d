"""What a worker reports of a finished unit. The journal stores these as they are."""

from collections.abc import Sequence

import msgspec
import numpy as np

from indexed.format.manifest import Block, LineMark
from indexed.text.inputs.records import Problem

# Beyond this a unit gets one inexact mark, so that the manifest stays small beside the data.
_MAX_LINE_MARKS = 256


class PieceReport(msgspec.Struct):
    raw_lengths: bytes
    raw_sequences_per_document: bytes
    block: Block
    texts_with_special_tokens: int

    @property
    def lengths(self) -> np.ndarray:
        return np.frombuffer(self.raw_lengths, "<i4")

    @property
    def sequences_per_document(self) -> np.ndarray:
        return np.frombuffer(self.raw_sequences_per_document, "<i4")


class UnitReport(msgspec.Struct, kw_only=True):
    """Documents and lines count from the unit's first, which is 0."""

    source: int
    stop: int
    file_bytes_done: int
    documents: int
    line_count: int
    line_marks: list[LineMark]
    problems: list[Problem]
    documents_before_problems: list[int]
    dropped_bytes: int
    pieces: list[PieceReport]
    wrong_ids: Problem | None = None
    is_last: bool = False  # The job reached a cap here.


def line_marks(lines: Sequence[int]) -> list[LineMark]:
    if not lines or lines[-1] - lines[0] == len(lines) - 1:
        return [LineMark(0, line, True) for line in lines[:1]]
    jumps = [0, *(np.flatnonzero(np.diff(lines) != 1) + 1).tolist()]
    if len(jumps) > _MAX_LINE_MARKS:
        return [LineMark(0, lines[0], False)]
    return [LineMark(document, lines[document], True) for document in jumps]
