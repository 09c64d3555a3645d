"""From a document's number to the file and line that it was read from."""

import warnings
from bisect import bisect_right
from itertools import accumulate, islice
from typing import NamedTuple

from indexed.audit.sidecars import manifest_and_mask
from indexed.audit.verifying.token_checks import checksum_findings
from indexed.errors import IndexedWarning
from indexed.format.index import Index
from indexed.format.manifest import Input, LineMark, read_tables
from indexed.format.paths import manifest_path
from indexed.samples.data import Data, shards_of

_TABLES = ("parquet", "arrow")


class SourceLine(NamedTuple):
    path: str
    line: int  # From 1.
    unit: str  # "line", or "row" for a table.
    exact: bool  # If not, the document is at this line or after it.
    from_byte: int  # Where lines count from. Above 0 only for a shard that is read without those before it.

    def __str__(self) -> str:
        place = f"{self.path}:{self.line}" if self.unit == "line" else f"{self.path} row {self.line}"
        return (
            place
            + " or later" * (not self.exact)
            + f", counting from byte {self.from_byte}" * bool(self.from_byte)
        )


class _Part(NamedTuple):
    """What one shard read of one file."""

    first_document: int
    source: Input
    lines_before: int
    from_byte: int


def _line_marks(index: Index) -> list[LineMark]:
    """None if another tool has rewritten the dataset in another order, which leaves the totals alike."""
    tables = read_tables(index.prefix)
    if not checksum_findings(index.idx, islice(tables.idx_blocks, 1)):
        return list(tables.line_marks)
    message = f"{manifest_path(index.prefix)} does not fit the index, so no source lines are given"
    warnings.warn(message, IndexedWarning, stacklevel=2)
    return []


class SourceLines:
    def __init__(self, data: Data) -> None:
        self._shards = shards_of(data)
        self._firsts = [0, *accumulate(shard.index.document_count for shard in self._shards)]
        self._marks: dict[int, list[LineMark]] = {}
        self._parts: list[_Part] = []
        for shard, first in zip(self._shards, self._firsts, strict=False):
            manifest, _ = manifest_and_mask(shard.index)
            for source in manifest.inputs if manifest else []:
                self._parts.append(_Part(first, source, *self._start_of(source)))
                first += source.documents

    def _start_of(self, source: Input) -> tuple[int, int]:
        """A shard's lines count from where it took over the file."""
        start = source.share[0] if source.share else 0
        if start and self._parts:
            _, before, lines, from_byte = self._parts[-1]
            if before.path == source.path and before.share and before.share[1] == start:
                return lines + before.lines, from_byte
        return 0, start

    def of(self, document: int) -> SourceLine | None:
        at = bisect_right(self._parts, document, key=lambda part: part.first_document) - 1
        if at < 0 or document >= (part := self._parts[at]).first_document + part.source.documents:
            return None
        shard = bisect_right(self._firsts, document) - 1
        if shard not in self._marks:
            self._marks[shard] = _line_marks(self._shards[shard].index)
        marks, number = self._marks[shard], document - self._firsts[shard]
        if not (passed := bisect_right(marks, number, key=lambda mark: mark.document)):
            return None
        mark = marks[passed - 1]
        return SourceLine(
            part.source.path,
            part.lines_before + mark.line + number - mark.document,
            "row" if part.source.format in _TABLES else "line",
            mark.exact or number == mark.document,
            part.from_byte,
        )
