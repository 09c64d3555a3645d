"""An npy build: flat jobs in its work folder, which resume like any job, then one pass that cuts rows."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from indexed.errors import OptionError, OutputExistsError
from indexed.format import npy
from indexed.format.flat import FlatFile
from indexed.format.paths import bin_path
from indexed.pipeline.caps import Caps
from indexed.pipeline.job import Job
from indexed.pipeline.layout import Layout, RunJob, combined
from indexed.pipeline.summary import Summary
from indexed.pipeline.workspace import Workspace
from indexed.storage.atomic import check_local
from indexed.storage.cache import content_key
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.sources import Source

Opened = tuple[list[Source], ReadOptions]


def _revision(job: Job) -> str | None:
    pinned = [pin.revision for pin in job.reading.datasets if pin.revision]
    versions = list(dict.fromkeys(pinned or (source.version for source in job.sources)))
    return versions[0] if len(versions) == 1 else content_key(versions)


def _is_done(job: Job) -> bool:
    with suppress(OutputExistsError):
        return job.output.is_finished(job.fingerprint())
    return False


def _stream(job: Job) -> npy.Stream:
    file = FlatFile(bin_path(job.output.prefixes[0]))
    return npy.Stream(file.blocks(), file.token_count)


def _jobs(layout: Layout, train: list[Source], val: Opened | None, cut: npy.Cut, at: Path) -> list[Job]:
    if len(layout.reading.keys) > 1:
        raise OptionError(f"npy output holds one of --json-keys, not {len(layout.reading.keys)}")
    caps = Caps(layout.caps.documents, cut.tokens_needed(), reach_tokens=True)
    jobs = [replace(layout, caps=caps).job(train, str(at / "train"))]
    if val:
        sources, reading = val
        if shared := {each.path for each in train} & {each.path for each in sources}:
            raise OptionError(f"{min(shared)} is among both the training and the validation inputs")
        caps = Caps(None, cut.max_val_tokens, reach_tokens=True)
        jobs.append(replace(layout, caps=caps, reading=reading).job(sources, str(at / "val")))
    return jobs


def _described(summary: Summary, meta: npy.Meta, folder: str, seconds: float) -> Summary:
    """A row counts as a sequence. `documents` are those that were read."""
    files, first = npy.build_files(folder), summary.datasets[0]
    read = [*summary.datasets, first._replace(documents=0, empty_documents=0)]
    datasets = [
        dataset._replace(prefix=path, sequences=rows, tokens=rows * meta.seq_len)
        for dataset, path, rows in zip(read, files, (meta.train_sequences, meta.val_sequences), strict=False)
    ]
    notes = [note for note in summary.notes if not note.startswith("The manifest")]
    if not meta.val_sequences:
        notes.append("val.npy has no rows; --val-input, --val-split or --val-fraction fills it.")
    return replace(
        summary, datasets=datasets, files=files, notes=notes, seconds=seconds, already_finished=False
    )


def build_npy(
    layout: Layout,
    train: list[Source],
    val: Opened | None,
    folder: str,
    *,
    cut: npy.Cut,
    dataset: str,
    run: RunJob,
    force: bool,
) -> Summary:
    check_local(folder)
    root, files = Path(folder, "build.partial"), npy.build_files(folder)
    flat, tokenizer = root / "flat", layout.recipe.tokenizer
    publishing = flat / "publishing"
    jobs = _jobs(layout, train, val, cut, flat)
    origin = npy.Origin(
        vocab=tokenizer.vocab_size,
        dataset=dataset,
        dataset_revision=_revision(jobs[0]),
        tokenizer_revision=tokenizer.revision,
    )
    with Workspace(str(root)) as space:
        space.clear()
        # Arrays without meta.json are ours to replace if a run was killed while it moved them in.
        if not force:
            npy.refuse_existing(files[-1:] if publishing.exists() else files)
        try:
            summary = combined([run(job, force and not _is_done(job)) for job in jobs])
            cutting = time.perf_counter()
            held = _stream(jobs[1]) if val else None
            meta = npy.stage_build(
                space.folder, _stream(jobs[0]), held, cut=cut, dtype=layout.recipe.dtype, origin=origin
            )
            publishing.touch()
            npy.publish_build(space.folder, folder)
            shutil.rmtree(flat)
        finally:
            space.clear()
            with suppress(OSError):
                os.rmdir(flat)
    return _described(summary, meta, folder, summary.seconds + time.perf_counter() - cutting)
