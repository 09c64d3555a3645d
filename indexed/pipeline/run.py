"""Runs a job: from whatever an earlier run left, to published datasets."""

import os
import time

from indexed.errors import InputError, OptionError, OutputExistsError, TokenizerError
from indexed.executors.base import Executor
from indexed.pipeline.encoding import OnProgress, encode
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.job import Job
from indexed.pipeline.journal import read_reports
from indexed.pipeline.publishing import finish_publishing, publish_job
from indexed.pipeline.recorder import recording
from indexed.pipeline.resume import reusable_units
from indexed.pipeline.staging import stage
from indexed.pipeline.summary import Summary, summarize
from indexed.pipeline.workspace import Workspace, local_root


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
        with recording(space, fingerprint, len(job.output.prefixes), earlier) as recorder:
            bytes_before = recorder.ledger.file_bytes_done
            encode(job, space, recorder, executor, progress)
            files, commits = stage(job, fingerprint, space, recorder)
    except BaseException as error:
        _keep_what_is_of_use(job, space, error)
        raise
    publish_job(space, files, commits=commits)
    return recorder.ledger.file_bytes_done - bytes_before


def _keep_what_is_of_use(job: Job, space: Workspace, error: BaseException) -> None:
    if not space.folder.exists():
        raise OutputExistsError(f"another run has taken over {space.root}") from error
    # An engine that was wrong once may have been wrong before, unseen. A pipe cannot be read again.
    is_worthless = isinstance(error, TokenizerError) or any(source.size is None for source in job.sources)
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
    bytes_read, root = None, local_root(job.work_folder)
    # Asking first lets a finished job be repeated in a folder that is read-only by now.
    if force or os.path.exists(root) or not job.output.is_finished(fingerprint):
        with Workspace(root) as space:
            if finish_publishing(space, fingerprint):
                bytes_read = 0
            elif force or not job.output.is_finished(fingerprint):
                bytes_read = _build(job, fingerprint, space, executor, force, progress or (lambda _: None))
            elif not space.journal.exists():
                space.clear()  # A kill came while the finished job was tidying up.
    return summarize(job, bytes_read=bytes_read, seconds=time.perf_counter() - started)
