"""Builds train.npy and val.npy, from text or from random ids.

Text first goes through flat jobs in the work folder, which resume like any job. One pass then cuts the rows.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from indexed.errors import OptionError, OutputExistsError
from indexed.format import npy
from indexed.format.flat import BLOCK_TOKENS, FlatFile, flat_dtype
from indexed.format.paths import bin_path
from indexed.pipeline.job import Caps, Job
from indexed.pipeline.planning import JobTemplate
from indexed.pipeline.summary import Summary, combined
from indexed.pipeline.workspace import Workspace
from indexed.storage.atomic import StrPath, check_local, staging_folder
from indexed.storage.cache import content_key
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.sources import Source

OpenedInputs = tuple[list[Source], ReadOptions]
RunJob = Callable[[Job, bool], Summary]  # The second argument is `force`.

_ZIPF_EXPONENT = 1.1
_MAX_VOCABULARY = 1 << 24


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


def _jobs(
    template: JobTemplate, train: list[Source], val: OpenedInputs | None, cut: npy.Cut, at: Path
) -> list[Job]:
    if len(template.reading.keys) > 1:
        raise OptionError(f"npy output holds one of `json_keys`, not {len(template.reading.keys)}")
    caps = Caps(template.caps.documents, cut.tokens_needed(), reach_tokens=True)
    jobs = [replace(template, caps=caps).job(train, str(at / "train"))]
    if val:
        sources, reading = val
        if shared := {each.path for each in train} & {each.path for each in sources}:
            raise OptionError(f"{min(shared)} is among both the training and the validation inputs")
        caps = Caps(None, cut.max_val_tokens, reach_tokens=True)
        jobs.append(replace(template, caps=caps, reading=reading).job(sources, str(at / "val")))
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
        notes.append("val.npy has no rows; `val_input`, `val_split` or `val_fraction` fills it.")
    return replace(
        summary, datasets=datasets, files=files, notes=notes, seconds=seconds, already_finished=False
    )


def build_npy(
    template: JobTemplate,
    train: list[Source],
    val: OpenedInputs | None,
    folder: str,
    *,
    cut: npy.Cut,
    dataset: str,
    run: RunJob,
    force: bool,
) -> Summary:
    check_local(folder)
    root, files = Path(folder, "build.partial"), npy.build_files(folder)
    flat, tokenizer = root / "flat", template.recipe.tokenizer
    publishing = flat / "publishing"
    jobs = _jobs(template, train, val, cut, flat)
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
                space.folder, _stream(jobs[0]), held, cut=cut, dtype=template.recipe.dtype, origin=origin
            )
            publishing.touch()
            npy.publish_build(space.folder, folder)
            shutil.rmtree(flat)
        finally:
            space.clear()
            with suppress(OSError):
                os.rmdir(flat)
    return _described(summary, meta, folder, summary.seconds + time.perf_counter() - cutting)


def build_synthetic(
    folder: StrPath,
    *,
    seq_length: int,
    vocab_size: int = 50257,
    max_tokens: int = 1_000_000,
    max_val_tokens: int = 100_000,
    seed: int = 0,
    force: bool = False,
) -> npy.Meta:
    """Draw each id on its own, id `i` with weight 1 / (i + 1)^1.1. The splits have separate generators."""
    folder, cut = os.path.expanduser(folder), npy.Cut(seq_length, max_tokens, max_val_tokens)
    check_local(folder)
    if not 0 < vocab_size <= _MAX_VOCABULARY:
        raise OptionError(f"`vocab_size` must be between 1 and 2^24 for synthetic ids, not {vocab_size}")
    if not 0 <= seed < 2**32:
        raise OptionError(f"`seed` must be between 0 and 2^32 - 1, not {seed}")
    if not force:
        npy.refuse_existing(npy.build_files(folder))
    bounds = np.cumsum(np.arange(1, vocab_size + 1) ** -_ZIPF_EXPONENT)
    bounds /= bounds[-1]

    def draws(split: int, count: int) -> Iterator[np.ndarray]:
        generator = np.random.RandomState([seed, split])  # Its stream is fixed across numpy's releases.
        for done in range(0, count, BLOCK_TOKENS):
            yield bounds.searchsorted(generator.random_sample(min(BLOCK_TOKENS, count - done)), "right")

    train, val = (npy.Stream(draws(split, n), n) for split, n in enumerate((max_tokens, max_val_tokens)))
    origin = npy.Origin(vocab=vocab_size, dataset="synthetic", dataset_revision=f"seed {seed}")
    with staging_folder(os.path.join(folder, "build")) as scratch:
        meta = npy.stage_build(
            Path(scratch), train, val, cut=cut, dtype=flat_dtype(vocab_size), origin=origin
        )
        npy.publish_build(Path(scratch), folder)
    return meta
