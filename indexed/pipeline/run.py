"""Runs a job: from whatever an earlier run left, to published datasets."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from indexed.errors import InputError, OptionError, OutputExistsError, TokenizerError
from indexed.executors.base import Executor
from indexed.format.manifest import read_manifest
from indexed.format.paths import bin_path, idx_path, manifest_path
from indexed.pipeline.job import Fingerprint, Job
from indexed.pipeline.journal import read_reports
from indexed.pipeline.ledger import Ledger, skipped_lines
from indexed.pipeline.outputs import is_finished, stage
from indexed.pipeline.publishing import finish_publishing, publish_job
from indexed.pipeline.recorder import Recorder, recording
from indexed.pipeline.report import UnitReport
from indexed.pipeline.resume import reusable_units
from indexed.pipeline.sinks import InPlaceSink
from indexed.pipeline.summary import Progress, Summary, summarize
from indexed.pipeline.task import EncodeTask
from indexed.pipeline.workspace import Workspace
from indexed.text.inputs.units import Unit, plan_units

log = logging.getLogger(__name__)

OnProgress = Callable[[Progress], Any]


def _units(job: Job, first_source: int, position: int) -> Iterator[tuple[int, Unit]]:
    size = job.recipe.unit_bytes()
    for number, source in enumerate(job.sources[first_source:], first_source):
        start = position if number == first_source else 0
        for unit in plan_units(source, job.reading, size=size, start=start):
            yield number, unit


def _stop_if_bad(job: Job, ledger: Ledger, report: UnitReport) -> None:
    path, first_line = job.sources[report.source].path, ledger.cursor.first_line(report)
    if report.wrong_ids:
        raise TokenizerError(f"{path}:{first_line + report.wrong_ids.line}: {report.wrong_ids.cause}")
    if report.problems and job.on_error == "stop":
        line, cause = report.problems[0]
        raise InputError(f"{path}:{first_line + line}: {cause} (--on-error skip leaves such records out)")


def _progress(job: Job, ledger: Ledger) -> Progress:
    sizes = [source.size for source in job.sources if source.size is not None]
    total = sum(sizes) if len(sizes) == len(job.sources) else None
    return Progress(ledger.file_bytes_done, total, ledger.cursor.document, ledger.totals[0].tokens)


def _encode(job: Job, space: Workspace, recorder: Recorder, executor: Executor, progress: OnProgress) -> None:
    ledger = recorder.ledger
    if ledger.units:
        log.info("Resuming after %s documents.", f"{ledger.cursor.document:,}")
    status = _progress(job, ledger)
    progress(status)
    sink = InPlaceSink([str(space.tokens(n)) for n in range(len(job.prefixes))], tuple(ledger.token_bytes))
    units = _units(job, ledger.cursor.source, ledger.cursor.position)
    results: Any = executor.map(EncodeTask(job.reading, job.recipe, sink), units, answer=sink.answerer())
    with closing(results):
        for report in map(sink.collect, results):
            _stop_if_bad(job, ledger, report)
            recorder.add(report)
            progress(
                Progress(
                    ledger.file_bytes_done,
                    status.bytes_total,
                    ledger.cursor.document,
                    ledger.totals[0].tokens,
                )
            )


def _check_complete(job: Job, space: Workspace, ledger: Ledger) -> None:
    if changed := next((source for source in job.sources if source.has_changed()), None):
        raise InputError(f"{changed.path} changed while it was being read; run the job again")
    if not ledger.cursor.document and not job.may_be_empty:
        first = next(skipped_lines(read_reports(space.journal)), None)
        if first is None:
            raise InputError("the input holds no documents")
        place = f"{job.sources[first.input].path}:{first.line}"
        raise InputError(f"every record was skipped, starting at {place}: {first.cause}")


def _build(
    job: Job,
    fingerprint: Fingerprint,
    space: Workspace,
    executor: Executor,
    force: bool,
    progress: OnProgress,
) -> int:
    """Encode what is left and publish. Returns how many bytes of input that took."""
    earlier = reusable_units(space, fingerprint, force=force)
    try:
        with recording(space, fingerprint, len(job.prefixes), earlier) as recorder:
            bytes_before = recorder.ledger.file_bytes_done
            _encode(job, space, recorder, executor, progress)
            _check_complete(job, space, recorder.ledger)
            files, commits = stage(job, fingerprint, space, recorder)
    except BaseException as error:
        _keep_what_is_of_use(job, space, error)
        raise
    publish_job(space, files, commits=commits)
    return recorder.ledger.file_bytes_done - bytes_before


def _keep_what_is_of_use(job: Job, space: Workspace, error: BaseException) -> None:
    if not space.folder.exists():
        raise OutputExistsError(f"another run has taken over {space.root}") from error
    # An engine that was wrong once may have been wrong before, unseen.
    is_worthless = isinstance(error, TokenizerError) or job.sources[0].size is None
    if (
        is_worthless
        or not space.journal.exists()
        or not any(r.documents for r in read_reports(space.journal))
    ):
        space.clear()
    elif isinstance(error, InputError | OptionError):
        space.stopped.touch()


def run_job(
    job: Job, executor: Executor, *, force: bool, progress: OnProgress | None, started: float
) -> Summary:
    fingerprint = job.fingerprint()
    # Asking first lets a finished job be repeated in a folder that is read-only by now.
    bytes_read = None
    if force or os.path.exists(job.work_folder) or not is_finished(job, fingerprint):
        with Workspace(job.work_folder) as space:
            if finish_publishing(space, fingerprint):
                bytes_read = 0
            elif force or not is_finished(job, fingerprint):
                bytes_read = _build(job, fingerprint, space, executor, force, progress or (lambda _: None))
    manifests = [manifest for prefix in job.prefixes if (manifest := read_manifest(prefix))]
    files = [path(prefix) for prefix in job.prefixes for path in (bin_path, idx_path, manifest_path)]
    return summarize(job, manifests, files, bytes_read=bytes_read, seconds=time.perf_counter() - started)
