"""What a job tells its caller, while it runs and when it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from indexed.format.manifest import Manifest, read_manifest, read_tables
from indexed.format.masks import MASK_OPTION
from indexed.format.paths import manifest_path
from indexed.pipeline.job import Job
from indexed.pipeline.journal import from_stored
from indexed.pipeline.recipes.chat import SANITIZE_OPTION
from indexed.pipeline.sharding import file_and_line
from indexed.storage.cache import remembered
from indexed.version import __version__

_SKIPPED_SHOWN = 3


class Progress(NamedTuple):
    """How far a job is. It includes what earlier runs did."""

    bytes_done: int  # Of the input files, as they are stored.
    bytes_total: int | None
    documents: int
    tokens: int


OnProgress = Callable[[Progress], Any]


class DatasetSummary(NamedTuple):
    prefix: str
    dtype: str
    documents: int
    sequences: int
    tokens: int
    empty_documents: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `preprocess` made."""

    datasets: list[DatasetSummary]
    files: list[str]
    inputs: int
    skipped: int
    engine: str
    notes: list[str]
    bytes_read: int  # By this run: what an earlier one did is not counted.
    seconds: float
    already_finished: bool


def _spelled(job: Job, ids: tuple[int, ...]) -> str:
    # Decoding would load the tokenizer in the parent, and add a tenth to a small job's time. So it is cached.
    tokenizer = job.recipe.tokenizer
    description = [__version__, tokenizer.identity(), ids]
    texts = remembered("spellings", description, lambda: [tokenizer.decode([each]) for each in ids])
    return " ".join(f"{text!r} (id {each})" for text, each in zip(texts, ids, strict=True))


def _token_notes(job: Job, manifests: list[Manifest]) -> list[str]:
    tokenizer = job.recipe.tokenizer
    notes = ["BOS: not added."]
    if manifests[0].options.get(MASK_OPTION):
        notes = ["BOS and end-of-turn tokens: as the chat template writes them."]
    if tokenizer.leading_ids:
        notes = [f"BOS: the tokenizer put {_spelled(job, tokenizer.leading_ids)} before each text."]
    if tokenizer.trailing_ids:
        notes.append(f"The tokenizer put {_spelled(job, tokenizer.trailing_ids)} after each text.")
    if manifests[0].options.get("append_eod") and tokenizer.eod is not None:
        notes.append(f"EOD: {_spelled(job, (tokenizer.eod,))} ends each document.")
    else:
        notes.append("EOD: not added; `append_eod=True` adds it.")
    count = sum(manifest.totals.texts_with_special_tokens for manifest in manifests)
    if not count:
        notes.append("Special tokens inside the texts: none.")
    elif tokenizer.specials_are_plain_text or manifests[0].options.get(SANITIZE_OPTION):
        notes.append(f"Special tokens inside the texts: in {count:,}, encoded as plain text.")
    elif manifests[0].options.get("recipe") == "yuan":
        notes.append(f"Special tokens inside the texts: in {count:,}, each one id, as in Yuan's recipe.")
    else:
        notes.append(
            f"Special tokens inside the texts: in {count:,}, each encoded as one id. "
            "`special_tokens_as_text=True` encodes them as plain text, as Megatron's older GPT-2, BERT and "
            "tiktoken types (`legacy=True`) do."
        )
    return [*notes, *tokenizer.notes]


def _input_notes(job: Job, manifest: Manifest) -> list[str]:
    notes = []
    if manifest.totals.dropped_bytes:
        notes.append(f"Dropped {manifest.totals.dropped_bytes:,} undecodable bytes.")
    if manifest.totals.skipped:
        first = list(islice(read_tables(job.output.prefixes[0]).skipped, _SKIPPED_SHOWN))
        for each in first:
            where = file_and_line(job.sources[each.input], job.reading, each.line)
            notes.append(f"Skipped {where}: {from_stored(each.cause)}")
        if manifest.totals.skipped > len(first):
            notes.append("The manifest lists every skipped line.")
    return notes


def summarize(job: Job, *, bytes_read: int | None, seconds: float) -> Summary:
    prefixes = job.output.prefixes
    manifests = [manifest for prefix in prefixes if (manifest := read_manifest(prefix))]
    first = manifests[0]
    reason = first.engine.get("reason")
    return Summary(
        datasets=[
            DatasetSummary(
                prefix,
                manifest.dtype,
                manifest.totals.documents,
                manifest.totals.sequences,
                manifest.totals.tokens,
                manifest.totals.empty_documents,
            )
            for prefix, manifest in zip(prefixes, manifests, strict=True)
        ],
        files=[
            path for prefix in prefixes for path in (*job.output.data_files(prefix), manifest_path(prefix))
        ],
        inputs=len(first.inputs),
        skipped=first.totals.skipped,
        engine=first.engine["name"] + (f", since {reason}" if reason else ""),
        notes=_token_notes(job, manifests) + _input_notes(job, first),
        bytes_read=bytes_read or 0,
        seconds=seconds,
        already_finished=bytes_read is None,
    )


def combined(summaries: Sequence[Summary]) -> Summary:
    """One summary of jobs that ran one after another, on one clock."""
    return replace(
        summaries[-1],
        datasets=[dataset for each in summaries for dataset in each.datasets],
        files=[path for each in summaries for path in each.files],
        inputs=sum(each.inputs for each in summaries),
        skipped=sum(each.skipped for each in summaries),
        notes=list(dict.fromkeys(note for each in summaries for note in each.notes)),
        bytes_read=sum(each.bytes_read for each in summaries),
        already_finished=all(each.already_finished for each in summaries),
    )
