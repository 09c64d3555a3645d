"""A worker's side of a part: encode it into files of its own, and later copy it into the token files.

A part has a folder, and each attempt at it has its own files there, since a node that was given up for lost
may still be writing. An attempt starts with a copy of what is intact of the longest earlier one.
"""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from indexed.executors.ray_worker import error_of_node
from indexed.executors.worker import portable
from indexed.format.manifest import Block
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.job import Caps
from indexed.pipeline.journal import JobState, JournalWriter, UnitReport, read_reports
from indexed.pipeline.parts import Slice
from indexed.pipeline.recipes.base import Recipe
from indexed.pipeline.sharding import positions
from indexed.pipeline.worker import NumberedUnit, UnitEncoder, differs_from_written, write_at
from indexed.storage.atomic import sync
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.units import plan_units

PROGRESS_SECONDS = 0.25
# The largest page that a node may have. Two nodes that write to one page can undo each other's bytes.
PAGE_BYTES = 1 << 16

EncodedUnit = tuple[UnitReport, Sequence[bytes | memoryview]]


class Amount(NamedTuple):
    """How much of a part is done. It serves only to show progress."""

    file_bytes: int = 0
    documents: int = 0
    tokens: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Amount":
        try:
            return msgspec.json.decode((folder / "progress").read_bytes(), type=cls)
        except (OSError, msgspec.MsgspecError):
            return cls()  # It is not there yet, or is being written.

    def write(self, folder: Path) -> None:
        (folder / "progress").write_bytes(msgspec.json.encode(self))


class Attempt(NamedTuple):
    """The files of one attempt at a part. Its reports number the sources from the part's first."""

    journal: Path

    @classmethod
    def longest_in(cls, folder: Path) -> "Attempt | None":
        journals = list(folder.glob("*.journal"))
        return cls(max(journals, key=os.path.getsize)) if journals else None

    @property
    def tokens(self) -> Path:
        """Unit after unit, and within a unit, dataset after dataset."""
        return self.journal.with_suffix(".tokens")

    @property
    def finished(self) -> Path:
        """Present once the part is read to its end. It holds the number of units."""
        return self.journal.with_suffix(".finished")

    def intact_units(self) -> Iterator[EncodedUnit]:
        """The units up to the first that differs from its checksum. So these files never need a sync."""
        with suppress(FileNotFoundError), open(self.tokens, "rb") as file:
            for report in read_reports(self.journal):
                tokens = [file.read(column.block.size) for column in report.columns]
                if list(map(Block.of, tokens)) != [column.block for column in report.columns]:
                    return
                yield report, tokens


class Encode(NamedTuple):
    folder: Path
    slices: list[Slice]
    is_first: bool  # Of this run.
    # At least this many precede the part, which tells the worker when a cap is surely reached.
    documents_before: int
    tokens_before: list[int]


class Encoded(NamedTuple):
    attempt: Attempt
    units: int
    amount: Amount
    tokens: list[int]  # For each dataset,
    token_bytes: list[int]  # as is this.
    ends_job: bool  # The worker stopped early: at a cap, at a bad record, or with `error`.
    error: Exception | None  # It comes after the units.


class Join(NamedTuple):
    attempt: Attempt
    units: int
    offsets: list[int]
    token_bytes: list[int]


class Edge(NamedTuple):
    """Tokens that share a page with another part's, and so are left for the parent to write."""

    output: int
    offset: int
    data: bytes


class Request(NamedTuple):
    work: Encode | Join
    spent: list[Path]  # Folders of parts that are in the job's journal. Deleting them is a worker's job too.


def _amount(state: JobState) -> Amount:
    return Amount(state.file_bytes_done, state.cursor.document, state.totals[0].tokens)


@dataclass(frozen=True, kw_only=True)
class PartTask:
    reading: ReadOptions
    recipe: Recipe
    unit_bytes: int
    caps: Caps
    stops_at_bad_record: bool
    token_paths: list[str]
    is_local: bool

    def start(self) -> Callable[[Request], Any]:
        encoder = UnitEncoder(self.reading, self.recipe)

        def run(request: Request) -> Any:
            for folder in request.spent:
                shutil.rmtree(folder, ignore_errors=True)
            work = request.work
            return self.join(work) if isinstance(work, Join) else self.encode(work, encoder)

        return run

    def encode(self, work: Encode, encoder: UnitEncoder) -> Encoded:
        # Without `parents`: a run whose folder was taken over must fail.
        work.folder.mkdir(exist_ok=True)
        earlier = Attempt.longest_in(work.folder)
        attempt = Attempt(work.folder / f"{uuid.uuid4().hex}.journal")
        state = JobState([each.as_input() for each in work.slices], len(self.token_paths))
        ends_job, error, shown = False, None, time.monotonic()
        attempt.tokens.touch()
        with (
            open(attempt.journal, "wb") as file,
            closing(self._units(work, earlier, state, encoder)) as units,
        ):
            journal, offset = JournalWriter(file, Fingerprint("", {}, [])), 0
            try:
                for report, tokens in units:
                    for data in tokens:
                        write_at(str(attempt.tokens), memoryview(data), offset)
                        offset += len(data)
                    journal.append(report)
                    state.add(report)
                    if ends_job := self._ends_job(work, state, report):
                        break
                    if time.monotonic() - shown >= PROGRESS_SECONDS:
                        _amount(state).write(work.folder)
                        shown = time.monotonic()
                else:
                    attempt.finished.write_text(str(state.units))
                    _amount(state).write(work.folder)
            except Exception as failure:
                # The units before it count: they may hold an earlier error, or reach a cap.
                ends_job, error = True, portable(failure) if self.is_local else error_of_node(failure)
        token_counts = [totals.tokens for totals in state.totals]
        return Encoded(attempt, state.units, _amount(state), token_counts, state.token_bytes, ends_job, error)

    def _units(
        self, work: Encode, earlier: Attempt | None, state: JobState, encoder: UnitEncoder
    ) -> Iterator[EncodedUnit]:
        """The caller adds each unit to `state` before it asks for the next."""
        if earlier:
            yield from earlier.intact_units()
            with suppress(FileNotFoundError):
                if earlier.finished.read_text() == str(state.units):
                    return
        first, position = state.cursor.source, state.cursor.position
        for number, each in enumerate(work.slices[first:], first):
            start, stop = positions(each.source, self.reading)
            start = max(start, each.start, position if number == first else 0)
            stop = stop if each.stop is None else each.stop
            for unit in plan_units(each.source, self.reading, size=self.unit_bytes, start=start, stop=stop):
                yield encoder(NumberedUnit(number, unit, work.is_first))

    def _ends_job(self, work: Encode, state: JobState, report: UnitReport) -> bool:
        if report.engine_mismatch or (report.problems and self.stops_at_bad_record):
            return True
        tokens = [before + own.tokens for before, own in zip(work.tokens_before, state.totals, strict=True)]
        return reaches_cap(self.caps, work.documents_before + state.cursor.document, tokens)

    def join(self, work: Join) -> list[Edge]:
        """Copy the part to its offsets. Doing that twice, even at the same time, does no harm."""
        page = 1 if self.is_local else PAGE_BYTES
        own_pages = [
            (-(-offset // page) * page, (offset + size) // page * page)
            for offset, size in zip(work.offsets, work.token_bytes, strict=True)
        ]
        offsets, edges, units = list(work.offsets), [], 0
        for _, tokens in work.attempt.intact_units():
            for output, data in enumerate(map(memoryview, tokens)):
                offset = offsets[output]
                first, stop = (min(max(edge - offset, 0), len(data)) for edge in own_pages[output])
                stop = max(first, stop)
                write_at(self.token_paths[output], data[first:stop], offset + first)
                edges += [
                    Edge(output, offset, bytes(data[:first])),
                    Edge(output, offset + stop, bytes(data[stop:])),
                ]
                offsets[output] += len(data)
            edges = [edge for edge in edges if edge.data]
            units += 1
            if units == work.units:
                break
        if units < work.units:
            raise differs_from_written(work.attempt.tokens)
        if not self.is_local:
            # The parent's sync does not reach what another node holds in its cache.
            for path in self.token_paths:
                sync(path)
        return edges


def reaches_cap(caps: Caps, documents: int, tokens: list[int]) -> bool:
    if caps.documents is not None and documents >= caps.documents:
        return True
    return caps.tokens is not None and max(tokens) >= caps.tokens
