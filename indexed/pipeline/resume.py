"""Decides how much of an earlier run's work a job can keep."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from indexed.errors import OutputExistsError
from indexed.format.manifest import Block
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.journal import read_fingerprint, read_reports
from indexed.pipeline.report import UnitReport
from indexed.pipeline.workspace import Workspace

log = logging.getLogger(__name__)


def _holds(path: Path, offset: int, block: Block, *, trusted: bool) -> bool:
    if not path.exists() or path.stat().st_size < offset + block.size:
        return False
    if trusted:
        return True
    with open(path, "rb") as file:
        file.seek(offset)
        return Block.of(file.read(block.size)) == block


def _intact(space: Workspace) -> Iterator[UnitReport]:
    """The journal's units, as far as their tokens survived. A power cut can lose unsynced ones."""
    synced = 0
    with suppress(OSError, ValueError):
        synced = int(space.synced.read_text())
    offsets: dict[int, int] = {}
    for number, report in enumerate(read_reports(space.journal)):
        for output, piece in enumerate(report.pieces):
            offset = offsets.get(output, 0)
            if not _holds(space.tokens(output), offset, piece.block, trusted=number < synced):
                return
            offsets[output] = offset + piece.block.size
        yield report


def _follows_the_advice(space: Workspace, job: Fingerprint, earlier: Fingerprint) -> bool:
    """After a bad record the user was told to mend the file or give a flag, so that change is no slip."""
    if not (space.stopped.exists() and job.only_remedies(earlier)):
        return False
    begun = 1 + max(report.source for report in read_reports(space.journal))
    return [each.path for each in job.inputs[:begun]] == [each.path for each in earlier.inputs[:begun]]


def reusable_units(space: Workspace, job: Fingerprint, *, force: bool) -> Iterator[UnitReport]:
    earlier = read_fingerprint(space.journal)
    if earlier is not None and next(read_reports(space.journal), None):
        difference = job.difference(earlier)
        if difference is None and job.engine == "reference" != earlier.engine:
            difference = f"the engine was {earlier.engine} and is now the reference"
        if difference is None:
            return _intact(space)
        if _follows_the_advice(space, job, earlier):
            if job.engine == earlier.engine:
                inputs = job.unchanged_inputs(earlier)
                return takewhile(lambda unit: unit.source < inputs and not unit.problems, _intact(space))
        elif not force and all(source.size is not None for source in earlier.inputs):
            raise OutputExistsError(
                f"{space.root} holds unfinished work of another job: {difference}. "
                "Repeat that job's command to finish it, or give --force to start again"
            )
        log.info("Starting again, since %s.", difference)
    space.clear()
    return iter(())
