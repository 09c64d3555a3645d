"""The parent's side of a job: from whatever an earlier run left, to published datasets."""

import errno
import logging
import os
import resource
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
import numpy as np

from indexed.errors import InputError, OptionError, OutputExistsError, TokenizerError
from indexed.executors.base import Executor
from indexed.format.manifest import Block, Manifest
from indexed.format.writer import DatasetWriter
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.job import Caps, Job
from indexed.pipeline.journal import (
    ColumnReport,
    JobState,
    UnitReport,
    as_stored,
    from_stored,
    joined_line_marks,
    read_fingerprint,
    read_reports,
    skipped_lines,
)
from indexed.pipeline.old_plan import finish_old_plan
from indexed.pipeline.sharding import file_and_line, positions
from indexed.pipeline.summary import OnProgress, Progress, Summary, summarize
from indexed.pipeline.worker import EncodeTask, NumberedUnit, sink_for
from indexed.pipeline.workspace import Recorder, Workspace, local_root, recording
from indexed.text.inputs.records import Problem
from indexed.text.inputs.units import plan_units

log = logging.getLogger(__name__)

_OPEN_FILES_PER_DATASET = 4  # Its tokens, and the three columns of its index.


class _WrongIdsError(TokenizerError):
    """The engine and the reference gave different ids for a record."""


def run_job(
    job: Job, executor: Executor, *, force: bool, progress: OnProgress | None, started: float
) -> Summary:
    """Do what is left of `job`. `started` is the `perf_counter` from which the summary counts."""
    fingerprint = job.fingerprint()
    bytes_read, root = None, local_root(job.work_folder)
    # Asking first lets a finished job be repeated in a folder that is read-only by now.
    if force or os.path.exists(root) or not job.output.is_finished(fingerprint):
        with _naming_the_file_limit(job), Workspace(root) as workspace:
            bytes_read = _run(job, fingerprint, workspace, executor, force, progress or (lambda _: None))
    return summarize(job, bytes_read=bytes_read, seconds=time.perf_counter() - started)


@contextmanager
def _naming_the_file_limit(job: Job) -> Iterator[None]:
    """A job opens the files of all its datasets before it encodes anything, so this error comes at once."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = _OPEN_FILES_PER_DATASET * len(job.output.prefixes)
        raise OptionError(
            f"this process may have {limit} files open (ulimit -n), and the job needs {needed} for its "
            "datasets and a few for each worker: raise the limit, or give fewer `json_keys` or `workers`"
        ) from error


def _run(
    job: Job,
    fingerprint: Fingerprint,
    workspace: Workspace,
    executor: Executor,
    force: bool,
    progress: OnProgress,
) -> int | None:
    """Returns how many bytes of input were read, or None if the job was finished before."""
    if workspace.old_plan.exists():
        is_done = finish_old_plan(workspace.old_plan) and workspace.holds(fingerprint)
        workspace.take_over()
        workspace.clear()
        if is_done:
            return 0
    with _open_writer(job, fingerprint, workspace, force) as writer:
        if not job.output.is_finished(fingerprint):
            return _build(job, fingerprint, workspace, writer, executor, force, progress)
        was_publishing = workspace.was_publishing(fingerprint)
        is_just_published = was_publishing and not workspace.tokens(0).exists()
        if force and not is_just_published:
            return _build(job, fingerprint, workspace, writer, executor, force, progress)
        # An earlier run may have been killed while it tidied up. Another job's work must stay.
        if workspace.holds(fingerprint) or read_fingerprint(workspace.journal) is None:
            workspace.take_over()
            workspace.clear()
        return 0 if was_publishing else None


def _open_writer(job: Job, fingerprint: Fingerprint, workspace: Workspace, force: bool) -> DatasetWriter:
    """Undoes a killed commit, and refuses the job if it would replace what it must not."""
    # If the job was stopped while it replaced some output, it needs no `force` again for those very files.
    allowed = workspace.replacing.read_text() if workspace.was_publishing(fingerprint) else None

    def may_replace(prefix: str) -> bool:
        if allowed is None or allowed != job.output.version():
            job.output.refuse_unless_own(prefix, fingerprint)
        return True

    outputs = list(map(job.output.files, job.output.prefixes))
    return DatasetWriter(outputs, force=force, inputs=job.input_paths(), may_replace=may_replace)


def _build(
    job: Job,
    fingerprint: Fingerprint,
    workspace: Workspace,
    writer: DatasetWriter,
    executor: Executor,
    force: bool,
    progress: OnProgress,
) -> int:
    """Encode what is left and publish. Returns how many bytes of input that took."""
    replaced = job.output.version()
    earlier = workspace.resume(fingerprint, force=force)
    try:
        with recording(workspace, fingerprint, len(job.output.prefixes), earlier) as recorder:
            bytes_before = recorder.state.file_bytes_done
            _encode(job, workspace, recorder, executor, progress)
            _check_complete(job, workspace, recorder.state)
            _stage(job, fingerprint, workspace, recorder, writer)
    except BaseException as error:
        _after_failure(job, workspace, error)
        raise
    # Whatever stops the commit, the work stays: the next writer may need the tokens to finish an upload.
    try:
        if not workspace.replacing.exists() or workspace.replacing.read_text() != replaced:
            workspace.replacing.write_text(replaced)
        writer.commit()
    except FileNotFoundError as error:
        _refuse_if_taken_over(workspace, error)
        raise
    workspace.clear()
    return recorder.state.file_bytes_done - bytes_before


def _refuse_if_taken_over(workspace: Workspace, error: BaseException) -> None:
    if not workspace.folder.exists():
        raise OutputExistsError(f"another run has taken over {workspace.root}") from error


def _after_failure(job: Job, workspace: Workspace, error: BaseException) -> None:
    """Keep the work, unless no later run could use it."""
    _refuse_if_taken_over(workspace, error)
    # An engine that was wrong once may have been wrong before, unseen. A pipe cannot be read again.
    is_worthless = isinstance(error, _WrongIdsError) or any(source.size is None for source in job.sources)
    has_work = workspace.journal.exists() and any(unit.documents for unit in read_reports(workspace.journal))
    if is_worthless or not has_work:
        workspace.clear()
    elif isinstance(error, InputError | OptionError):
        workspace.stopped.touch()


def _encode(
    job: Job, workspace: Workspace, recorder: Recorder, executor: Executor, progress: OnProgress
) -> None:
    """Hand out the remaining units, and record each as its worker finishes it."""
    state, total = recorder.state, _total_bytes(job)

    def report_progress() -> None:
        progress(Progress(state.file_bytes_done, total, state.cursor.document, state.totals[0].tokens))

    if state.units:
        log.info("Resuming after %s documents.", f"{state.cursor.document:,}")
    report_progress()
    if state.reached_cap:
        return
    paths = [str(workspace.tokens(output)) for output in range(len(job.output.prefixes))]
    sink = sink_for(executor, paths, state.token_bytes, workspace.folder / "parts")
    units = _units(job, state.cursor.source, state.cursor.position, is_local=executor.is_local)
    results: Any = executor.map(EncodeTask(job.reading, job.recipe, sink), units, answer=sink.answerer())
    with closing(results):
        for report in map(sink.collect, results):
            if (documents := _documents_within(job.caps, state, report)) is not None:
                report = _cut_unit(report, documents, paths, state.token_bytes)
            _stop_if_bad(job, state, report)
            stored = {cause: as_stored(cause) for cause in {cause for _, cause in report.problems}}
            report.problems = [Problem(line, stored[cause]) for line, cause in report.problems]
            recorder.add(report)
            report_progress()
            if state.reached_cap:
                break


def _total_bytes(job: Job) -> int | None:
    if any(source.size is None for source in job.sources):
        return None
    return sum(
        source.share[1] - source.share[0] if source.share else source.size or 0 for source in job.sources
    )


def _units(job: Job, first_source: int, position: int, *, is_local: bool) -> Iterator[NumberedUnit]:
    # Sending a unit through a cluster takes milliseconds, so units are larger there.
    size = job.recipe.unit_bytes() * (1 if is_local else 2)
    is_first = True
    for number, source in enumerate(job.sources[first_source:], first_source):
        start, stop = positions(source, job.reading)
        if number == first_source:
            start = max(start, position)
        for unit in plan_units(source, job.reading, size=size, start=start, stop=stop):
            yield NumberedUnit(number, unit, is_first)
            is_first = False


def _stop_if_bad(job: Job, state: JobState, report: UnitReport) -> None:
    def located(problem: Problem) -> str:
        line = state.cursor.first_line(report) + problem.line
        return f"{file_and_line(job.sources[report.source], job.reading, line)}: {problem.cause}"

    if report.engine_mismatch:
        raise _WrongIdsError(located(report.engine_mismatch))
    if report.problems and job.on_error == "stop":
        raise InputError(f"{located(report.problems[0])} (`on_error='skip'` leaves such records out)")


def _documents_within(caps: Caps, state: JobState, report: UnitReport) -> int | None:
    """How many of this unit's documents to keep, if the job reaches a cap in it."""
    counts = []
    if caps.documents is not None and caps.documents - state.cursor.document <= report.documents:
        counts.append(caps.documents - state.cursor.document)
    if caps.tokens is not None and not report.engine_mismatch:
        for column, totals in zip(report.columns, state.totals, strict=True):
            ends, room = _document_ends(column), caps.tokens - totals.tokens
            if ends[-1] >= room:
                reaching = int(ends.searchsorted(room))
                counts.append(reaching if caps.reach_tokens or ends[reaching] == room else reaching - 1)
    return min(counts, default=None)


def _document_ends(column: ColumnReport) -> np.ndarray:
    """0, then the number of tokens up to each document's end."""
    sequence_ends = np.concatenate([[0], np.cumsum(column.lengths, dtype=np.int64)])
    return sequence_ends[np.concatenate([[0], np.cumsum(column.sequences_per_document, dtype=np.int64)])]


def _cut_unit(report: UnitReport, documents: int, paths: list[str], starts: list[int]) -> UnitReport:
    """`report` cut after that many documents. The unit's tokens lie in `paths`, at `starts`."""
    columns = []
    for column, path, start in zip(report.columns, paths, starts, strict=True):
        ends, counts = _document_ends(column), column.sequences_per_document[:documents]
        size = column.block.size * int(ends[documents]) // max(int(ends[-1]), 1)
        with open(path, "rb") as file:
            file.seek(start)
            block = Block.of(file.read(size))
        columns.append(
            ColumnReport(
                column.lengths[: counts.sum()].tobytes(),
                counts.tobytes(),
                block,
                # An upper bound, since a worker counts these for the whole unit.
                min(column.texts_with_special_tokens, int(counts.sum())),
            )
        )
    problems = sum(before < documents for before in report.documents_before_problems)
    return msgspec.structs.replace(
        report,
        documents=documents,
        columns=columns,
        line_marks=[mark for mark in report.line_marks if mark.document < documents],
        problems=report.problems[:problems],
        documents_before_problems=report.documents_before_problems[:problems],
        is_last=True,
    )


def _check_complete(job: Job, workspace: Workspace, state: JobState) -> None:
    if changed := next((source for source in job.sources if source.has_changed()), None):
        raise InputError(f"{changed.label} changed while it was being read; run the job again")
    if state.cursor.document or job.may_be_empty:
        return
    if state.reached_cap:
        raise InputError(f"the first document alone has more than `max_tokens={job.caps.tokens}`")
    if first := next(skipped_lines(read_reports(workspace.journal)), None):
        place = f"{job.sources[first.input].label}:{first.line}"
        raise InputError(f"every record was skipped, starting at {place}: {from_stored(first.cause)}")
    raise InputError("the input holds no documents")


def _token_blocks(workspace: Workspace, output: int) -> Iterator[Block]:
    blocks = (report.columns[output].block for report in read_reports(workspace.journal))
    return (block for block in blocks if block.size)


def _stage(
    job: Job, fingerprint: Fingerprint, workspace: Workspace, recorder: Recorder, writer: DatasetWriter
) -> None:
    """Hand each token file to the writer, with its index and manifest."""
    recipe, state = job.recipe, recorder.state
    dtypes, reason = recipe.dtypes(job.reading.keys), recipe.engine.reason
    for output, (prefix, dtype) in enumerate(zip(job.output.prefixes, dtypes, strict=True)):
        # Workers, or an earlier run, may have written past the units that were kept.
        os.truncate(workspace.tokens(output), state.token_bytes[output])
        dataset = writer.stage(prefix, dtype)
        dataset.use_tokens(workspace.tokens(output), recorder.spools[output])
        if job.output.files(prefix).idx is not None:
            dataset.write_index()
        manifest = Manifest(
            dtype=dtype.name,
            tokenizer=recipe.tokenizer.describe(),
            engine={"name": recipe.engine.name, "reason": reason and as_stored(reason)},
            options=fingerprint.options,
            totals=state.totals[output],
            inputs=state.inputs,
        )
        dataset.write_manifest(
            manifest,
            skipped=skipped_lines(read_reports(workspace.journal)),
            line_marks=joined_line_marks(read_reports(workspace.journal)),
            bin_blocks=_token_blocks(workspace, output),
        )
