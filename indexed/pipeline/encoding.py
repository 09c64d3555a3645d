"""The parent's side of a job: plan the units, and record each as its worker finishes it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from indexed.errors import InputError, TokenizerError, with_flags
from indexed.executors.base import Executor
from indexed.pipeline.caps import last_unit
from indexed.pipeline.job import Job
from indexed.pipeline.ledger import Ledger
from indexed.pipeline.recorder import Recorder
from indexed.pipeline.report import UnitReport
from indexed.pipeline.sharding import place, positions
from indexed.pipeline.sinks import sink_for
from indexed.pipeline.summary import Progress
from indexed.pipeline.task import EncodeTask
from indexed.pipeline.workspace import Workspace
from indexed.text.inputs.records import Problem
from indexed.text.inputs.units import Unit, plan_units

log = logging.getLogger(__name__)

OnProgress = Callable[[Progress], Any]


def _units(job: Job, first_source: int, position: int, *, is_local: bool) -> Iterator[tuple[int, Unit]]:
    # Sending a unit through a cluster takes milliseconds, so there they are fewer.
    size = job.recipe.unit_bytes() * (1 if is_local else 2)
    for number, source in enumerate(job.sources[first_source:], first_source):
        start, stop = positions(source, job.reading)
        if number == first_source:
            start = max(start, position)
        for unit in plan_units(source, job.reading, size=size, start=start, stop=stop):
            yield number, unit


def _stop_if_bad(job: Job, ledger: Ledger, report: UnitReport) -> None:
    def at(line: int) -> str:
        return place(job.sources[report.source], job.reading, ledger.cursor.first_line(report) + line)

    if report.wrong_ids:
        raise TokenizerError(f"{at(report.wrong_ids.line)}: {report.wrong_ids.cause}")
    if report.problems and job.on_error == "stop":
        line, cause = report.problems[0]
        raise InputError(f"{at(line)}: {cause} (--on-error skip leaves such records out)")


def _capped(job: Job, space: Workspace, ledger: Ledger, report: UnitReport) -> UnitReport:
    def read_tokens(output: int, size: int) -> bytes:
        with open(space.tokens(output), "rb") as file:
            file.seek(ledger.token_bytes[output])
            return file.read(size)

    documents = job.caps.documents_to_end_after(report, ledger)
    return report if documents is None else last_unit(report, documents, read_tokens)


def _total_bytes(job: Job) -> int | None:
    if any(source.size is None for source in job.sources):
        return None
    return sum(
        source.share[1] - source.share[0] if source.share else source.size or 0 for source in job.sources
    )


def encode(job: Job, space: Workspace, recorder: Recorder, executor: Executor, progress: OnProgress) -> None:
    ledger, total = recorder.ledger, _total_bytes(job)

    def tell() -> None:
        progress(Progress(ledger.file_bytes_done, total, ledger.cursor.document, ledger.totals[0].tokens))

    if ledger.units:
        log.info("Resuming after %s documents.", f"{ledger.cursor.document:,}")
    tell()
    if ledger.has_ended:
        return
    sink = sink_for(executor, space, ledger.token_bytes)
    units = _units(job, ledger.cursor.source, ledger.cursor.position, is_local=executor.is_local)
    results: Any = executor.map(EncodeTask(job.reading, job.recipe, sink), units, answer=sink.answerer())
    with closing(results):
        for whole in map(sink.collect, results):
            report = _capped(job, space, ledger, whole)
            _stop_if_bad(job, ledger, report)
            report.problems = [Problem(line, with_flags(cause)) for line, cause in report.problems]
            recorder.add(report)
            tell()
            if ledger.has_ended:
                break
