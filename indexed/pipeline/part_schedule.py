"""The parent's side of parts: which runs next, where its tokens go, and when it enters the journal.

Parts are encoded in any order. Once all earlier ones are, a part's offsets are known and a worker joins it.
Once all earlier ones are joined too, the parent records its units. It never sees their text or tokens.
"""

import json
import shutil
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from indexed.errors import WorkerError
from indexed.executors.base import Executor, Outcome, Pool
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.journal import JobState, UnitReport, read_reports
from indexed.pipeline.part_worker import (
    PROGRESS_SECONDS,
    Amount,
    Attempt,
    Encode,
    Encoded,
    Join,
    PartTask,
    Request,
    reaches_cap,
)
from indexed.pipeline.parts import Part, Plan
from indexed.pipeline.worker import differs_from_written, write_at
from indexed.storage.cache import content_key

# Finished parts wait on the disk for slower, earlier ones. For each worker, they may come to this many times
# the largest part in flight, so that one large file does not idle the others either.
WAITING_PER_WORKER = 4
_MOST_PARTS_PER_WORKER = 256
# With many workers the parent looks at their progress less often, so that it reads this many files a second.
_PROGRESS_READS_A_SECOND = 100


class PartFolders:
    """The folders of parts that are not yet in the journal, and how far each is.

    A folder's name covers all that decides its content, but not the part's place in the job. So the part
    stays valid when another file is mended.
    """

    def __init__(self, root: Path, fingerprint: Fingerprint) -> None:
        self._root = root
        options = {name: value for name, value in fingerprint.options.items() if name != "on_error"}
        self._job = content_key([fingerprint.tokenizer, options])
        self.amounts: dict[Path, Amount] = {}

    def folder_of(self, part: Part) -> Path:
        slices = [
            [source.label, source.format, source.size, source.version, source.share, start, stop]
            for source, start, stop, _ in part.slices
        ]
        # The number tells apart a file that is named twice.
        return self._root / content_key([self._job, part.first_source, slices])

    def keep_only_those_of(self, plan: Plan, state: JobState) -> None:
        """Delete what earlier runs left, but for the longest attempt at each part that is still to do."""
        left = set(self._root.iterdir()) if self._root.exists() else set()
        for stage in plan.stages:
            if stage.in_parts:
                self._root.mkdir(exist_ok=True)
            if stage.in_parts and left:
                folders = left.intersection(map(self.folder_of, plan.parts(stage.sources, state)))
                self.amounts |= {folder: Amount.read(folder) for folder in folders}
        for path in left - self.amounts.keys():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        for folder in self.amounts:
            if longest := Attempt.longest_in(folder):
                for path in list(folder.glob("*.*")):
                    if path.stem != longest.journal.stem:
                        path.unlink()

    def total(self) -> Amount:
        return Amount(*map(sum, zip(*self.amounts.values(), strict=True)))


@dataclass
class _Flight:
    """A part between its start and the journal."""

    part: Part
    folder: Path
    encoded: Encoded | None = None
    knows_offsets: bool = False
    is_joined: bool = False


class PartSchedule:
    """Runs `parts`. `record` takes each unit's report in input order, and adds it to `state`."""

    def __init__(
        self,
        task: PartTask,
        parts: Iterator[Part],
        folders: PartFolders,
        state: JobState,
        *,
        record: Callable[[UnitReport], None],
        show_progress: Callable[[], None],
    ) -> None:
        self._task, self._parts, self._folders, self._state = task, enumerate(parts), folders, state
        self._record, self._show_progress = record, show_progress
        self._flights: dict[int, _Flight] = {}  # In input order.
        self._spent: list[Path] = []
        self._weight = 0  # Of the flights.
        self._starts_more = True
        self._joins: deque[tuple[int, Join]] = deque()  # They wait for a free worker.
        # An earlier run's offsets may be wrong by now.
        self._offsets_name = f"{uuid.uuid4().hex}.offsets"
        # The parts that have no offsets yet, and what lies before the first of them.
        self._unplaced: deque[int] = deque()
        self._offsets = list(state.token_bytes)
        self._documents = state.cursor.document
        self._tokens = [totals.tokens for totals in state.totals]

    def run(self, executor: Executor) -> None:
        with executor.pool(self._task) as pool:
            looked = time.monotonic()
            while not self._state.reached_cap:
                self._fill(pool, executor.workers)
                if not self._flights:
                    return
                number, first = next(iter(self._flights.items()))
                if first.encoded and first.is_joined:
                    del self._flights[number]
                    self._enter_in_journal(first, first.encoded)
                    continue
                pause = max(PROGRESS_SECONDS, executor.workers / _PROGRESS_READS_A_SECOND)
                if outcome := pool.wait(pause):
                    self._accept(outcome)
                if time.monotonic() - looked >= pause:
                    self._look_at_progress()
                    looked = time.monotonic()

    def _fill(self, pool: Pool, workers: int) -> None:
        """Joins go first, since they free the disk."""
        while pool.has_room():
            following = self._joins.popleft() if self._joins else self._next_encode(workers)
            if following is None:
                return
            number, work = following
            pool.submit(number, Request(work, self._spent))
            self._spent = []

    def _place(self) -> None:
        """Give offsets to the parts before which all are encoded."""
        while self._unplaced:
            number, flight = self._unplaced[0], self._flights[self._unplaced[0]]
            if not (encoded := flight.encoded):
                if self._task.is_local and not flight.knows_offsets:
                    flight.folder.mkdir(exist_ok=True)
                    (flight.folder / self._offsets_name).write_text(json.dumps(self._offsets))
                    flight.knows_offsets = True
                return
            self._unplaced.popleft()
            if not flight.is_joined:
                self._joins.append(
                    (number, Join(encoded.attempt, encoded.units, self._offsets, encoded.token_bytes))
                )
            self._offsets = _added(self._offsets, encoded.token_bytes)
            self._documents += encoded.amount.documents
            self._tokens = _added(self._tokens, encoded.tokens)
            if encoded.ends_job or reaches_cap(self._task.caps, self._documents, self._tokens):
                self._starts_more = False
                self._unplaced.clear()

    def _next_encode(self, workers: int) -> tuple[int, Encode] | None:
        if not self._starts_more or self._is_full(workers) or not (following := next(self._parts, None)):
            return None
        number, part = following
        self._flights[number] = flight = _Flight(part, self._folders.folder_of(part))
        self._unplaced.append(number)
        self._weight += part.weight
        self._place()
        offsets_file = flight.folder / self._offsets_name
        return number, Encode(
            flight.folder, part.slices, number == 0, offsets_file, self._documents, self._tokens
        )

    def _is_full(self, workers: int) -> bool:
        if len(self._flights) < workers * WAITING_PER_WORKER:
            return False
        largest = max(flight.part.weight for flight in self._flights.values())
        is_heavy = self._weight >= largest * workers * WAITING_PER_WORKER
        return is_heavy or len(self._flights) >= workers * _MOST_PARTS_PER_WORKER

    def _accept(self, outcome: Outcome) -> None:
        if outcome.error:
            raise outcome.error
        flight = self._flights[outcome.number]
        if flight.encoded is None:
            flight.encoded, flight.is_joined = outcome.result, outcome.result.is_joined
            self._folders.amounts[flight.folder] = outcome.result.amount
            if outcome.result.ends_job:
                self._starts_more = False
            self._place()
            return
        for output, offset, data in outcome.result:
            write_at(self._task.token_paths[output], memoryview(data), offset)
        flight.is_joined = True

    def _enter_in_journal(self, flight: _Flight, encoded: Encoded) -> None:
        units = 0
        self._folders.amounts.pop(flight.folder)
        for report in islice(_reports_if_there(encoded.attempt.journal), encoded.units):
            report.source += flight.part.first_source
            self._record(report)
            units += 1
            if self._state.reached_cap:
                return
        if units < encoded.units:
            raise differs_from_written(encoded.attempt.journal)
        if encoded.ends_job:
            raise encoded.error or WorkerError(f"a worker stopped early in {flight.folder}, for no reason")
        self._weight -= flight.part.weight
        self._spent.append(flight.folder)
        self._show_progress()

    def _look_at_progress(self) -> None:
        amounts = self._folders.amounts
        for flight in self._flights.values():
            if flight.encoded is None:
                amounts[flight.folder] = max(amounts.get(flight.folder, Amount()), Amount.read(flight.folder))
        self._show_progress()


def _reports_if_there(journal: Path) -> Iterator[UnitReport]:
    with suppress(FileNotFoundError):
        yield from read_reports(journal)


def _added(first: list[int], second: list[int]) -> list[int]:
    return [one + other for one, other in zip(first, second, strict=True)]
