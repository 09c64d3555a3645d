"""`indexed repair`: writes a mended copy of a damaged dataset, and of its loss mask."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path

import msgspec
import numpy as np

from indexed.audit.verifying.damaged_files import CheckedManifest, DamagedIndex, running_sums
from indexed.audit.verifying.findings import Finding, Kind
from indexed.audit.verifying.recovery import (
    Hints,
    RecoverablePair,
    RecoveredIndex,
    recover_from_eods,
    recover_from_index,
    refusal,
)
from indexed.audit.verifying.repair_report import losses, steps_taken
from indexed.audit.verifying.token_checks import Progress, checksum_findings
from indexed.audit.verifying.verify import check_with_mask, verify
from indexed.errors import MissingFileError, OptionError, OutputExistsError
from indexed.format.discovery import has_any_file
from indexed.format.dtypes import MEGATRON_CODES, writable_dtype
from indexed.format.header import MAGIC, MEGATRON_HEADER, TNT_HEADER, TNT_MAGIC, Header, read_header
from indexed.format.manifest import Input, LineMark, Tables, file_blocks, write_manifest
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

REPAIRED_OPTION = (
    "repaired"  # It also keeps `preprocess` from taking the dataset for its own finished output.
)


def _as_plain_index(recovered: RecoveredIndex) -> DamagedIndex:
    """The recovered lengths and ends, as a Megatron index with one byte a token."""
    path = Path(recovered.folder, "index")
    with closing(recovered.spool()) as spool:
        spool.write_index(path, np.uint8)
    source = LocalFile(str(path))
    return DamagedIndex(source, read_header(source), None)


def write_index(path: str, plain: DamagedIndex, dtype: np.dtype, like: Header | None) -> None:
    """`like` gives the dialect and the dtype's code. Without it, both are Megatron's."""
    code, count = like.dtype_code if like else MEGATRON_CODES[dtype], plain.sequences
    entries, zero = plain.stored("documents"), [np.zeros(1, np.int64)]
    columns: list[Iterator[np.ndarray]]
    if like and like.is_tnt:
        header = TNT_HEADER.pack(TNT_MAGIC, 1, code, dtype.itemsize, count, count, entries)
        shape_starts = (np.arange(*span) for span in plain.spans(0, count + 1))
        columns = [shape_starts, chain(zero, running_sums(plain.length_blocks())), plain.length_blocks()]
    else:
        header = MEGATRON_HEADER.pack(MAGIC, 1, code, count, entries)
        pointers = (block * dtype.itemsize for block in plain.blocks("pointers"))
        columns = [(block.astype(np.int32) for block in plain.length_blocks()), pointers]
    if like and like.dialect.startswith("fairseq"):
        header = header[:-8]
    else:
        columns.append(plain.blocks("documents"))
    if like and like.dialect == "multimodal":
        columns.append(block.astype(np.int8) for block in plain.blocks("modes"))
    with open(path, "wb") as file:
        file.write(header)
        file.writelines(block.data for block in chain.from_iterable(columns))


def _first_inputs(inputs: list[Input], documents: int) -> Iterator[Input]:
    for each in inputs:
        if documents > 0:
            yield msgspec.structs.replace(each, documents=min(each.documents, documents))
        documents -= each.documents


def write_new_manifest(
    staged: str, manifest: CheckedManifest, plain: DamagedIndex, origin: Input | None
) -> None:
    """The old manifest, with the staged files' totals and checksums.

    `origin` stands in for the inputs if documents have new numbers, which no longer lead to their lines.
    """
    old, documents = manifest.summary, plain.documents
    if origin:
        inputs, skipped, marks = [origin], [], [LineMark(0, 1, False)]
    else:
        inputs = list(_first_inputs(old.inputs, documents))
        skipped = [row for row in manifest.tables.skipped if row.input < len(inputs)]
        marks = [mark for mark in manifest.tables.line_marks if mark.document < documents]
    empty, before = 0, 0
    for ends in plain.document_ends():
        empty, before = empty + int(np.count_nonzero(np.diff(ends, prepend=before) == 0)), ends[-1]
    counts = {"documents": documents, "sequences": plain.sequences, "tokens": plain.tokens}
    totals = msgspec.structs.replace(old.totals, **counts, empty_documents=empty, skipped=len(skipped))
    options = {**old.options, REPAIRED_OPTION: True}
    tables = Tables(skipped, marks, file_blocks(bin_path(staged)), file_blocks(idx_path(staged)))
    with open(manifest_path(staged), "wb") as file:
        write_manifest(
            file, msgspec.structs.replace(old, totals=totals, options=options, inputs=inputs), tables
        )


@dataclass
class RepairReport:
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
            raise OptionError(f"{ours} is the original's file {theirs}: choose another `output_prefix`")
    if not force and (taken := next(filter(is_taken, new), None)):
        raise OutputExistsError(f"{taken} exists: give another `output_prefix`, or `force=True`")


def _recover_index(pairs: list[RecoverablePair], hints: Hints, folder: Path) -> RecoveredIndex:
    """Tokens and mask have the same lengths and documents, so the less damaged index serves both."""
    room, first = min(pair.tokens.count for pair in pairs), pairs[0]
    sound = [pair for pair in pairs if pair.index and not pair.check.kinds(pair.index.idx.path)]
    guide = sound[0] if sound else first
    if guide.index is None:
        recovered = recover_from_eods(first.tokens, first.manifest, room, hints, folder)
    else:
        recovered = recover_from_index(guide.check, guide.index, guide.tokens, room, hints, folder)
    if guide is not first:
        recovered.steps.append("Took the lengths and document boundaries from the loss mask")
    if not recovered.documents and any(pair.is_cut for pair in pairs):
        raise refusal(f"not one whole document of {first.check.prefix} is left")
    for pair in pairs:
        is_trimmed = any(each.is_cut for each in pairs) or (pair.manifest and pair.has_surplus)
        if pair.tokens.source.size != recovered.tokens * pair.tokens.dtype.itemsize and not is_trimmed:
            raise refusal(f"{pair.tokens.source.path} should have {recovered.tokens:,} tokens, and has not")
    return recovered


def _stage(
    pair: RecoverablePair, recovered: RecoveredIndex, plain: DamagedIndex, staged: str, origin: Input | None
) -> bool:
    """Write the files at the prefix `staged`. True if they are those that the manifest describes."""
    dtype, manifest = pair.tokens.dtype, pair.manifest
    if pair.header is None and dtype not in MEGATRON_CODES:
        raise refusal(f"Megatron's format has no code for {dtype}")
    with open(bin_path(staged), "wb") as file:
        pair.tokens.source.copy_to(file, recovered.tokens * dtype.itemsize)
    write_index(idx_path(staged), plain, dtype, pair.header)
    if manifest is None:
        return False
    index = LocalFile(idx_path(staged))
    if index.size == manifest.idx_size and not checksum_findings(index, manifest.tables.idx_blocks):
        Path(manifest_path(staged)).write_bytes(read_bytes(manifest_path(pair.check.prefix)))
        return True
    if pair.index and Kind.POINTERS in pair.check.kinds():
        raise refusal(f"{pair.index.idx.path} has more wrong than its pointers: copy or build it again")
    write_new_manifest(staged, manifest, plain, origin)
    return False


def _origin(pair: RecoverablePair, recovered: RecoveredIndex) -> Input | None:
    """What a new manifest names as its input, if documents may have other numbers than they had."""
    if not pair.manifest or not recovered.has_new_ends:
        return None
    totals, source = pair.manifest.summary.totals, pair.tokens.source
    if (
        recovered.tokens == totals.tokens
        and recovered.documents == totals.documents
        and not totals.empty_documents
    ):
        return None
    return Input(absolute(source.path), "indexed", source.size, None, documents=recovered.documents)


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
) -> RepairReport:
    prefix, output = dataset_prefix(path), dataset_prefix(output_prefix)
    if not has_any_file(prefix):
        raise MissingFileError(f"neither {bin_path(prefix)} nor {idx_path(prefix)} exists")
    if prefix.endswith(MASK_SUFFIX):
        raise OptionError(f"{prefix} is a loss mask: repair {prefix.removesuffix(MASK_SUFFIX)}, which has it")
    _check_output(prefix, output, force)
    checks = check_with_mask(prefix, None, progress)
    if not (findings := [finding for check in checks for finding in check.findings]):
        raise OptionError(f"{prefix} is sound, so there is nothing to repair")
    dtypes = [writable_dtype(dtype) if dtype else None, np.dtype(np.uint8)]
    pairs = [RecoverablePair(check, chosen) for check, chosen in zip(checks, dtypes, strict=False)]
    if (manifest := pairs[0].manifest) and manifest.eod is not None and hints.eod not in (None, manifest.eod):
        raise OptionError(
            f"the documents of {prefix} end in id {manifest.eod}, not {hints.eod}: leave out `eod`"
        )
    with scratch_folder(output) as folder:
        recovered = _recover_index(pairs, hints, Path(folder, "recovered"))
        plain, origin, staged = (
            _as_plain_index(recovered),
            _origin(pairs[0], recovered),
            os.path.join(folder, "new"),
        )
        originals = [
            _stage(pair, recovered, plain, name, origin)
            for pair, name in zip(pairs, (staged, mask_prefix(staged)), strict=False)
        ]
        if faults := verify(staged, progress=progress).findings:
            raise refusal(f"the result would not be sound: {faults[0].message.replace(staged, output)}")
        _publish(staged, output, has_mask=len(pairs) > 1)
    return RepairReport(
        prefix=output,
        findings=findings,
        steps=list(steps_taken(pairs, recovered, originals, is_renumbered=origin is not None)),
        lost=[] if all(originals) else list(losses(pairs, recovered)),
        not_checked=[what for what in checks[0].unchecked if not what.startswith("ids")],
        original=all(originals),
        documents=recovered.documents,
        sequences=recovered.sequences,
        tokens=recovered.tokens,
    )
