"""From a job's last unit to files that are ready to publish."""

import os
from collections.abc import Iterator

from indexed.errors import InputError, with_flags
from indexed.format.manifest import Block, Manifest, Tables
from indexed.pipeline.fingerprint import Fingerprint
from indexed.pipeline.job import Job
from indexed.pipeline.journal import read_reports
from indexed.pipeline.ledger import Ledger, joined_line_marks, skipped_lines
from indexed.pipeline.outputs import Finished, Staged
from indexed.pipeline.recorder import Recorder
from indexed.pipeline.workspace import Workspace


def _check_complete(job: Job, space: Workspace, ledger: Ledger) -> None:
    if changed := next((source for source in job.sources if source.has_changed()), None):
        raise InputError(f"{changed.label} changed while it was being read; run the job again")
    if ledger.cursor.document or job.may_be_empty:
        return
    if ledger.has_ended:
        raise InputError(f"the first document alone has more than --max-tokens {job.caps.tokens}")
    if first := next(skipped_lines(read_reports(space.journal)), None):
        place = f"{job.sources[first.input].label}:{first.line}"
        raise InputError(f"every record was skipped, starting at {place}: {first.cause}")
    raise InputError("the input holds no documents")


def _token_blocks(space: Workspace, output: int) -> Iterator[Block]:
    blocks = (report.pieces[output].block for report in read_reports(space.journal))
    return (block for block in blocks if block.size)


def stage(job: Job, fingerprint: Fingerprint, space: Workspace, recorder: Recorder) -> Staged:
    recipe, ledger = job.recipe, recorder.ledger
    _check_complete(job, space, ledger)
    staged = Staged({}, {})
    for output, (prefix, dtype) in enumerate(
        zip(job.output.prefixes, recipe.dtypes(job.reading.keys), strict=True)
    ):
        # Workers, or an earlier run, may have written past the units that were kept.
        os.truncate(space.tokens(output), ledger.token_bytes[output])
        manifest = Manifest(
            dtype=dtype.name,
            tokenizer=recipe.tokenizer.describe(),
            engine={
                "name": recipe.engine.name,
                "reason": recipe.engine.reason and with_flags(recipe.engine.reason),
            },
            options=fingerprint.options,
            totals=ledger.totals[output],
            inputs=ledger.inputs,
        )
        skipped, marks = (
            skipped_lines(read_reports(space.journal)),
            joined_line_marks(read_reports(space.journal)),
        )
        tables = Tables(skipped, marks, _token_blocks(space, output), idx_blocks=())
        one = job.output.stage(
            prefix, Finished(space.tokens(output), recorder.spools[output], manifest, tables)
        )
        staged.files.update(one.files)
        staged.commits.update(one.commits)
    return staged
