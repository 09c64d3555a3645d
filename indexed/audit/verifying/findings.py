"""The kinds of damage that a check can report, and the documents that each finding affects."""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from indexed.audit.wording import counted

MAX_RANGES = 10


class Kind(str, Enum):
    WRAPPED_POINTERS = "wrapped-pointers"
    UNCOUNTED_EOD = "uncounted-eod"
    MISSING_DOCUMENT_INDEX = "missing-document-index"
    CUT_COPY = "cut-copy"
    MISSING_FILE = "missing-file"
    HEADER = "header"
    LENGTHS = "lengths"
    POINTERS = "pointers"
    DOCUMENT_INDEX = "document-index"
    SURPLUS = "surplus"
    IDS = "ids"
    CHECKSUM = "checksum"
    MANIFEST = "manifest"
    LOSS_MASK = "loss-mask"
    ORIGINS = "origins"


# For these we know the cause, and so which parts of the index a repair can still trust.
KNOWN_CORRUPTIONS = {Kind.WRAPPED_POINTERS, Kind.UNCOUNTED_EOD, Kind.MISSING_DOCUMENT_INDEX, Kind.CUT_COPY}


@dataclass
class AffectedDocuments:
    """A number of documents, and the first ranges of them. A range leaves out its stop, as a slice does."""

    count: int = 0
    ranges: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._stop = 0

    @classmethod
    def between(cls, start: int, stop: int) -> "AffectedDocuments":
        affected = cls()
        affected.add(np.array([start]), np.array([stop]))
        return affected

    def add(self, starts: np.ndarray, stops: np.ndarray | None = None) -> None:
        """Add ranges, or single documents. They must come in order, and may overlap."""
        stops = starts + 1 if stops is None else stops
        reached = np.maximum.accumulate(np.r_[self._stop, stops])
        starts = np.maximum(starts, reached[:-1])
        starts, stops = starts[starts < stops], stops[starts < stops]
        if not starts.size:
            return
        self.count, self._stop = self.count + int((stops - starts).sum()), int(stops[-1])
        apart = starts[1:] != stops[:-1]
        runs = np.c_[starts[np.r_[True, apart]], stops[np.r_[apart, True]]][: MAX_RANGES + 1].tolist()
        if self.ranges and self.ranges[-1][1] == runs[0][0]:
            self.ranges[-1][1] = runs.pop(0)[1]
        self.ranges = (self.ranges + runs)[:MAX_RANGES]

    def __str__(self) -> str:
        words = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in self.ranges]
        more = self.count - sum(stop - start for start, stop in self.ranges)
        return f"{counted(self.count, 'document')} ({' '.join(words)}{f' and {more:,} more' if more else ''})"


@dataclass
class Finding:
    kind: Kind
    file: str
    message: str
    documents: AffectedDocuments | None = None  # None if the index cannot tell.
