"""Writing a mended copy of a damaged dataset, and of its loss mask."""

import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from indexed.audit.damage.account import losses, steps_taken
from indexed.audit.damage.contents import Progress, checksum_findings
from indexed.audit.damage.findings import Finding, Kind
from indexed.audit.damage.outline import Hints, Outline, outline_from_eods, outline_from_index, refusal
from indexed.audit.damage.remains import Remains
from indexed.audit.damage.rewriting import outline_index, write_index, write_new_manifest
from indexed.audit.damage.salvage import Salvage
from indexed.audit.damage.verify import survey_with_mask, verify
from indexed.errors import MissingFileError, OptionError, OutputExistsError
from indexed.format.discovery import has_any_file
from indexed.format.dtypes import MEGATRON_CODES, writable_dtype
from indexed.format.manifest import Input
from indexed.format.masks import mask_prefix
from indexed.format.paths import (
    MASK_SUFFIX,
    bin_path,
    dataset_prefix,
    idx_path,
    manifest_path,
    publish_dataset,
)
from indexed.storage.places import absolute, is_taken, read_bytes, remove_file, resolved, scratch_folder
from indexed.storage.source import LocalFile


@dataclass
class Repair:
    """`original` says that the manifest's checksums show the result to be the dataset as it was made."""

    prefix: str
    findings: list[Finding]
    steps: list[str]
    lost: list[str]
    not_checked: list[str]
    original: bool
    documents: int
    sequences: int
    tokens: int


def _files(prefix: str) -> list[str]:
    return [idx_path(prefix), bin_path(prefix), manifest_path(prefix)]


def _check_output(prefix: str, output: str, force: bool) -> None:
    if not os.path.basename(output) or output.endswith(MASK_SUFFIX):
        raise OptionError(f"the output prefix {output!r} needs a name, which does not end in {MASK_SUFFIX}")
    old, new = (_files(each) + _files(mask_prefix(each)) for each in (prefix, output))
    for ours, theirs in product(new, old):
        exist = os.path.exists(ours) and os.path.exists(theirs)
        if resolved(ours) == resolved(theirs) or (exist and os.path.samefile(ours, theirs)):
            raise OptionError(f"{ours} is the original's file {theirs}: choose another --output-prefix")
    if not force and (taken := next(filter(is_taken, new), None)):
        raise OutputExistsError(f"{taken} exists: give another --output-prefix, or --force")


def _outline(parts: list[Salvage], hints: Hints, folder: Path) -> Outline:
    """Tokens and mask have one outline, so the better index serves both."""
    room, first = min(part.tokens.count for part in parts), parts[0]
    sound = [part for part in parts if part.index and not part.survey.kinds(part.index.idx.path)]
    guide = sound[0] if sound else first
    if guide.index is None:
        outline = outline_from_eods(first.tokens, first.record, room, hints, folder)
    else:
        outline = outline_from_index(guide.survey, guide.index, guide.tokens, room, hints, folder)
    if guide is not first:
        outline.steps.append("Took the lengths and document boundaries from the loss mask")
    if not outline.documents and any(part.is_cut for part in parts):
        raise refusal(f"not one whole document of {first.survey.prefix} is left")
    for part in parts:
        is_trimmed = any(each.is_cut for each in parts) or (part.record and part.has_surplus)
        if part.tokens.source.size != outline.tokens * part.tokens.dtype.itemsize and not is_trimmed:
            raise refusal(f"{part.tokens.source.path} should have {outline.tokens:,} tokens, and has not")
    return outline


def _stage(part: Salvage, outline: Outline, plain: Remains, staged: str, origin: Input | None) -> bool:
    """Write the files at the prefix `staged`. True if they are those that the manifest describes."""
    dtype, record = part.tokens.dtype, part.record
    if part.header is None and dtype not in MEGATRON_CODES:
        raise refusal(f"Megatron's format has no code for {dtype}")
    with open(bin_path(staged), "wb") as file:
        part.tokens.source.copy_to(file, outline.tokens * dtype.itemsize)
    write_index(idx_path(staged), plain, dtype, part.header)
    if record is None:
        return False
    index = LocalFile(idx_path(staged))
    if index.size == record.idx_size and not checksum_findings(index, record.tables.idx_blocks):
        Path(manifest_path(staged)).write_bytes(read_bytes(manifest_path(part.survey.prefix)))
        return True
    if part.index and Kind.POINTERS in part.survey.kinds():
        raise refusal(f"{part.index.idx.path} has more wrong than its pointers: copy or build it again")
    write_new_manifest(staged, record, plain, origin)
    return False


def _origin(part: Salvage, outline: Outline) -> Input | None:
    """What a new manifest names as its input, if documents may have other numbers than they had."""
    if not part.record or not outline.has_new_ends:
        return None
    totals, source = part.record.manifest.totals, part.tokens.source
    if (
        outline.tokens == totals.tokens
        and outline.documents == totals.documents
        and not totals.empty_documents
    ):
        return None
    return Input(absolute(source.path), "indexed", source.size, None, documents=outline.documents)


def _publish(staged: str, output: str, has_mask: bool) -> None:
    # The tokens' index commits both, so the old one must not see the new mask, nor the new one an old mask.
    for path in [idx_path(output), *_files(mask_prefix(output))]:
        remove_file(path)
    for old, new in [(mask_prefix(staged), mask_prefix(output))] * has_mask + [(staged, output)]:
        manifest = manifest_path(old) if os.path.exists(manifest_path(old)) else None
        publish_dataset(new, staged_bin=bin_path(old), staged_idx=idx_path(old), staged_manifest=manifest)


def repair(
    path: str,
    output_prefix: str,
    *,
    hints: Hints,
    dtype: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Repair:
    prefix, output = dataset_prefix(path), dataset_prefix(output_prefix)
    if not has_any_file(prefix):
        raise MissingFileError(f"neither {bin_path(prefix)} nor {idx_path(prefix)} exists")
    if prefix.endswith(MASK_SUFFIX):
        raise OptionError(f"{prefix} is a loss mask: repair {prefix.removesuffix(MASK_SUFFIX)}, which has it")
    _check_output(prefix, output, force)
    surveys = survey_with_mask(prefix, None, progress)
    if not (findings := [finding for survey in surveys for finding in survey.findings]):
        raise OptionError(f"{prefix} is sound, so there is nothing to repair")
    dtypes = [writable_dtype(dtype) if dtype else None, np.dtype(np.uint8)]
    parts = [Salvage(survey, chosen) for survey, chosen in zip(surveys, dtypes, strict=False)]
    if (record := parts[0].record) and record.eod is not None and hints.eod not in (None, record.eod):
        raise OptionError(
            f"the documents of {prefix} end in id {record.eod}, not {hints.eod}: leave out --eod"
        )
    with scratch_folder(output) as folder:
        outline = _outline(parts, hints, Path(folder, "outline"))
        plain, origin, staged = (
            outline_index(outline),
            _origin(parts[0], outline),
            os.path.join(folder, "new"),
        )
        originals = [
            _stage(part, outline, plain, name, origin)
            for part, name in zip(parts, (staged, mask_prefix(staged)), strict=False)
        ]
        if faults := verify(staged, progress=progress).findings:
            raise refusal(f"the result would not be sound: {faults[0].message.replace(staged, output)}")
        _publish(staged, output, has_mask=len(parts) > 1)
    return Repair(
        prefix=output,
        findings=findings,
        steps=list(steps_taken(parts, outline, originals, is_renumbered=origin is not None)),
        lost=[] if all(originals) else list(losses(parts, outline)),
        not_checked=[what for what in surveys[0].unchecked if not what.startswith("ids")],
        original=all(originals),
        documents=outline.documents,
        sequences=outline.sequences,
        tokens=outline.tokens,
    )
