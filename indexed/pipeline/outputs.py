"""A job's datasets: what is there already, and the files that a finished job stages."""

import os
from collections.abc import Iterator
from pathlib import Path

from indexed.errors import FormatError, OutputExistsError
from indexed.format.index import Index
from indexed.format.manifest import Block, Manifest, Tables, file_blocks, manifest_of, write_manifest
from indexed.format.paths import bin_path, idx_path, manifest_path
from indexed.pipeline.job import Fingerprint, Job
from indexed.pipeline.journal import read_reports
from indexed.pipeline.ledger import joined_line_marks, skipped_lines
from indexed.pipeline.recorder import Recorder
from indexed.pipeline.workspace import Workspace


def _why_unfinished(prefix: str, job: Fingerprint) -> str | None:
    if not (os.path.exists(bin_path(prefix)) and os.path.exists(idx_path(prefix))):
        return "a file of the dataset is missing"
    try:
        manifest = manifest_of(Index(idx_path(prefix), mmap=False))
    except FormatError as error:
        return str(error)
    return job.difference(Fingerprint.of(manifest)) if manifest else "it has no manifest that fits it"


def is_finished(job: Job, fingerprint: Fingerprint) -> bool:
    """Whether this very job's output is there. Raises if the job would replace anything else."""
    reasons = {prefix: _why_unfinished(prefix, fingerprint) for prefix in job.prefixes}
    for prefix, reason in reasons.items():
        for path in (idx_path(prefix), bin_path(prefix)):
            if reason and os.path.lexists(path):
                raise OutputExistsError(
                    f"{path} exists and is not this job's finished output: {reason}. "
                    "Give --force to replace it, or another --output-prefix"
                )
    return not any(reasons.values())


def _token_blocks(space: Workspace, output: int) -> Iterator[Block]:
    blocks = (report.pieces[output].block for report in read_reports(space.journal))
    return (block for block in blocks if block.size)


def stage(
    job: Job, fingerprint: Fingerprint, space: Workspace, recorder: Recorder
) -> tuple[dict[Path, str], dict[Path, str]]:
    """Write each index and manifest. Returns the files to publish, and those that commit them."""
    files: dict[Path, str] = {}
    commits: dict[Path, str] = {}
    recipe, ledger = job.recipe, recorder.ledger
    for output, (prefix, dtype) in enumerate(zip(job.prefixes, recipe.dtypes(job.reading.keys), strict=True)):
        tokens = space.tokens(output)
        index, manifest = tokens.with_suffix(".index"), tokens.with_suffix(".json")
        # An earlier run may have written past the units that this one kept.
        os.truncate(tokens, ledger.token_bytes[output])
        recorder.spools[output].write_index(index, dtype)
        head = Manifest(
            dtype=dtype.name,
            tokenizer=recipe.tokenizer.identity(),
            engine={"name": recipe.engine.name, "reason": recipe.engine.reason},
            options=fingerprint.options,
            totals=ledger.totals[output],
            inputs=ledger.inputs,
        )
        tables = Tables(
            skipped_lines(read_reports(space.journal)),
            joined_line_marks(read_reports(space.journal)),
            _token_blocks(space, output),
            file_blocks(index),
        )
        with open(manifest, "wb") as file:
            write_manifest(file, head, tables)
        files |= {tokens: bin_path(prefix), manifest: manifest_path(prefix)}
        commits[index] = idx_path(prefix)
    return files, commits
