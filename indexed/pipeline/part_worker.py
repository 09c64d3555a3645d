"""A worker's side of a part: encode it into files of its own, and later copy it into the token files.

A part has a folder, and each attempt at it has its own files there, since a node that was given up for lost
may still be writing. An attempt starts with a copy of what is intact of the longest earlier one.
"""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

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
from indexed.pipeline.worker import EncodedUnit, NumberedUnit, UnitEncoder, differs_from_written, write_at
from indexed.storage.atomic import sync
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.units import plan_units

PROGRESS_SECONDS = 0.25
# The largest page that a node may have. Two nodes that write to one page can undo each other's bytes.
PAGE_BYTES = 1 << 16
# A part stays in memory up to these limits, which bound a worker's memory and the work that a kill loses.
_HELD_BYTES = 24 << 20
HELD_SECONDS = 1.0


def _read_json(path: Path, kind: Any) -> Any:
    """None if the file is not there yet, or is being written."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.MsgspecError):
        return None


class Amount(NamedTuple):
    """How much of a part is done. It serves only to show progress."""

    file_bytes: int = 0
    documents: int = 0
    tokens: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Amount":
        return _read_json(folder / "progress", cls) or cls()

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
                tokens = [memoryview(file.read(column.block.size)) for column in report.columns]
                if list(map(Block.of, tokens)) != [column.block for column in report.columns]:
                    return
                yield report, tokens


class Encode(NamedTuple):
    folder: Path
    slices: list[Slice]
    is_first: bool  # Of this run.
    offsets_file: Path  # The parent writes it if it learns the part's offsets while that is encoded.
    # At least this many precede the part, which tells the worker when a cap is surely reached.
    documents_before: int
    tokens_before: list[int]


class Encoded(NamedTuple):
    attempt: Attempt
    units: int
    amount: Amount
    tokens: list[int]  # For each dataset,
    token_bytes: list[int]  # as is this.
    is_joined: bool  # The tokens went straight to their place.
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


class _AttemptWriter:
    """Holds a small part back, since by its end its offsets may be known. That saves writing it twice."""

    def __init__(self, attempt: Attempt, journal: BinaryIO, *, may_hold: bool) -> None:
        attempt.tokens.touch()
        self._path, self._journal = str(attempt.tokens), JournalWriter(journal, Fingerprint("", {}, []))
        self._held: list[EncodedUnit] = []
        self._is_holding, self._held_until = may_hold, time.monotonic() + HELD_SECONDS
        self._added_bytes = self._written_bytes = 0

    def add(self, report: UnitReport, tokens: list[memoryview]) -> None:
        self._held.append((report, tokens))
        self._added_bytes += sum(map(len, tokens))
        if self._added_bytes > _HELD_BYTES or time.monotonic() >= self._held_until:
            self._is_holding = False
        if not self._is_holding:
            self._write_held()

    def finish(self, token_paths: list[str], offsets_file: Path) -> bool:
        """Returns whether the tokens went to their place in `token_paths`."""
        offsets = _read_json(offsets_file, list[int]) if self._is_holding else None
        if offsets is None:
            self._write_held()
            return False
        for report, tokens in self._held:
            for output, data in enumerate(tokens):
                write_at(token_paths[output], data, offsets[output])
                offsets[output] += len(data)
            self._journal.append(report)
        return True

    def _write_held(self) -> None:
        for report, tokens in self._held:
            for data in tokens:
                write_at(self._path, data, self._written_bytes)
                self._written_bytes += len(data)
            self._journal.append(report)
        self._held.clear()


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
        ends_job, shown = False, time.monotonic()
        errors: list[Exception] = []
        units = self._until_error(self._units(work, earlier, state, encoder), errors)
        with open(attempt.journal, "wb") as file, closing(units):
            writer = _AttemptWriter(attempt, file, may_hold=self.is_local)
            for report, tokens in units:
                writer.add(report, tokens)
                state.add(report)
                if ends_job := self._ends_job(work, state, report):
                    break
                if time.monotonic() - shown >= PROGRESS_SECONDS:
                    _amount(state).write(work.folder)
                    shown = time.monotonic()
            is_joined = writer.finish(self.token_paths, work.offsets_file)
        if not (ends_job or errors or is_joined):
            attempt.finished.write_text(str(state.units))
            _amount(state).write(work.folder)
        return Encoded(
            attempt,
            state.units,
            _amount(state),
            [totals.tokens for totals in state.totals],
            state.token_bytes,
            is_joined=is_joined,
            ends_job=ends_job or bool(errors),
            error=errors[0] if errors else None,
        )

    def _until_error(
        self, units: Iterator[EncodedUnit], errors: list[Exception]
    ) -> Generator[EncodedUnit, None, None]:
        """The units before an error count: they may hold an earlier one, or reach a cap."""
        try:
            yield from units
        except Exception as error:
            errors.append(portable(error) if self.is_local else error_of_node(error))

    def _units(
        self, work: Encode, earlier: Attempt | None, state: JobState, encoder: UnitEncoder
    ) -> Iterator[EncodedUnit]:
        """The caller adds each unit to `state` before it asks for the next."""
        if earlier:
            yield from earlier.intact_units()
            with suppress(FileNotFoundError):
                if earlier.finished.read_text() == str(state.units):
                    return
        rest = self._units_from(work, state.cursor.source, state.cursor.position)
        yield from encoder.each_of(rest, self.unit_bytes)

    def _units_from(self, work: Encode, first: int, position: int) -> Iterator[NumberedUnit]:
        for number, each in enumerate(work.slices[first:], first):
            start, stop = positions(each.source, self.reading)
            start = max(start, each.start, position if number == first else 0)
            stop = stop if each.stop is None else each.stop
            for unit in plan_units(each.source, self.reading, size=self.unit_bytes, start=start, stop=stop):
                yield NumberedUnit(number, unit, work.is_first)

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
            for output, data in enumerate(tokens):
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
