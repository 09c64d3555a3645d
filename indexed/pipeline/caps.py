"""Ends a job early, after whole documents."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from indexed.errors import OptionError
from indexed.format.manifest import Block
from indexed.pipeline.ledger import Ledger
from indexed.pipeline.report import PieceReport, UnitReport


@dataclass(frozen=True)
class Caps:
    documents: int | None = None
    tokens: int | None = None
    # For output that is cut to length afterwards: the document that crosses `tokens` is kept.
    reach_tokens: bool = False

    def __post_init__(self) -> None:
        for name, value in (("documents", self.documents), ("tokens", self.tokens)):
            if value is not None and not 0 < value < 2**62:
                raise OptionError(f"--max-{name} must be between 1 and 2^62, not {value}")

    def __bool__(self) -> bool:
        return self.documents is not None or self.tokens is not None

    def documents_to_end_after(self, report: UnitReport, ledger: Ledger) -> int | None:
        """How many of this unit's documents to keep, if the job ends in it."""
        counts = []
        if self.documents is not None and self.documents - ledger.cursor.document <= report.documents:
            counts.append(self.documents - ledger.cursor.document)
        if self.tokens is not None and not report.wrong_ids:
            for piece, totals in zip(report.pieces, ledger.totals, strict=True):
                ends, room = _document_ends(piece), self.tokens - totals.tokens
                if ends[-1] >= room:
                    reaching = int(ends.searchsorted(room))
                    counts.append(reaching if self.reach_tokens or ends[reaching] == room else reaching - 1)
        return min(counts, default=None)


def _document_ends(piece: PieceReport) -> np.ndarray:
    """0, then the number of tokens up to each document's end."""
    sequence_ends = np.concatenate([[0], np.cumsum(piece.lengths, dtype=np.int64)])
    return sequence_ends[np.concatenate([[0], np.cumsum(piece.sequences_per_document, dtype=np.int64)])]


def last_unit(report: UnitReport, documents: int, read_tokens: Callable[[int, int], bytes]) -> UnitReport:
    """`report` cut after that many documents. `read_tokens(output, size)` gives the unit's first bytes."""
    pieces = []
    for output, piece in enumerate(report.pieces):
        ends, counts = _document_ends(piece), piece.sequences_per_document[:documents]
        size = piece.block.size * int(ends[documents]) // max(int(ends[-1]), 1)
        pieces.append(
            PieceReport(
                piece.lengths[: counts.sum()].tobytes(),
                counts.tobytes(),
                Block.of(read_tokens(output, size)),
                # An upper bound, since a worker counts these for the whole unit.
                min(piece.texts_with_special_tokens, int(counts.sum())),
            )
        )
    problems = sum(before < documents for before in report.documents_before_problems)
    return msgspec.structs.replace(
        report,
        documents=documents,
        pieces=pieces,
        line_marks=[mark for mark in report.line_marks if mark.document < documents],
        problems=report.problems[:problems],
        documents_before_problems=report.documents_before_problems[:problems],
        is_last=True,
    )
