"""`indexed repair`: writes a mended copy of a damaged dataset, and of its loss mask."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from indexed.audit.sidecars import files_of
from indexed.audit.verifying.damaged_files import CheckedManifest, DamagedIndex, running_sums
from indexed.audit.verifying.findings import Kind
from indexed.audit.verifying.recovery import (
    Hints,
    RecoverablePair,
    RecoveredIndex,
    recover_from_eods,
    recover_from_index,
    refusal,
)
from indexed.audit.verifying.repair_report import RepairReport, losses, lost_origins, steps_taken
from indexed.audit.verifying.token_checks import Progress, checksum_findings
from indexed.audit.verifying.verify import PairCheck, check_with_mask, verify
from indexed.errors import MissingFileError, OptionError
from indexed.format.discovery import has_any_file
from indexed.format.dtypes import MEGATRON_CODES, writable_dtype
from indexed.format.header import MAGIC, MEGATRON_HEADER, TNT_HEADER, TNT_MAGIC, Header, read_header
from indexed.format.manifest import Input, LineMark, Skipped
from indexed.format.masks import mask_prefix
from indexed.format.origins import UNKNOWN_INPUT, Origins
from indexed.format.paths import (
    MASK_SUFFIX,
    bin_path,
    dataset_prefix,
    idx_path,
    manifest_path,
    origins_path,
)
from indexed.format.writer import DatasetFiles, DatasetWriter, StagedDataset
from indexed.storage.places import absolute
from indexed.storage.source import LocalFile, open_source

# A repaired dataset's manifest has this option. It keeps `preprocess` from taking it for a finished job.
REPAIRED_OPTION = "repaired"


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


def _carry_origins(
    staged: StagedDataset, origins: Origins, inputs: list[Input], documents: int
) -> list[Input]:
    """Copies the origins of the first `documents`, and gives the inputs with their new document counts."""
    counts = np.zeros(len(inputs), np.int64)
    for rows in origins.blocks(documents):
        staged.add_origins(rows)
        counts += np.bincount(rows["input"][rows["input"] != UNKNOWN_INPUT], minlength=len(inputs))
    return [
        msgspec.structs.replace(each, documents=count)
        for each, count in zip(inputs, counts.tolist(), strict=True)
    ]


def _empty_documents(index: DamagedIndex) -> int:
    count = previous_end = 0
    for ends in index.document_ends():
        count += int(np.count_nonzero(np.diff(ends, prepend=previous_end) == 0))
        previous_end = ends[-1]
    return count


def _write_new_manifest(
    staged: StagedDataset, prefix: str, manifest: CheckedManifest, plain: DamagedIndex, stand_in: Input | None
) -> None:
    """The manifest of the dataset at `prefix`, with the staged files' totals and checksums."""
    old, tables, documents = manifest.summary, manifest.tables, plain.documents
    marks: Iterable[LineMark] = (mark for mark in tables.line_marks if mark.document < documents)
    if stand_in:
        inputs, marks = [stand_in], [LineMark(0, 1, False)]
    elif old.origins:
        inputs = _carry_origins(staged, Origins(prefix, old), old.inputs, documents)
    else:
        inputs = list(_first_inputs(old.inputs, documents))

    def skipped() -> Iterator[Skipped]:
        """There may be millions, so they are read twice rather than kept."""
        return iter(()) if stand_in else (row for row in tables.skipped if row.input < len(inputs))

    totals = msgspec.structs.replace(
        old.totals,
        documents=documents,
        sequences=plain.sequences,
        tokens=plain.tokens,
        empty_documents=_empty_documents(plain),
        skipped=sum(1 for _ in skipped()),
    )
    options = {**old.options, REPAIRED_OPTION: True}
    new = msgspec.structs.replace(old, totals=totals, options=options, inputs=inputs)
    staged.write_manifest(new, skipped=skipped(), line_marks=marks)


def _copy_file(path: str, destination: str) -> None:
    source = open_source(path)
    with open(destination, "wb") as file:
        source.copy_to(file, source.size)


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


def _write_pair(
    staged: StagedDataset,
    pair: RecoverablePair,
    plain: DamagedIndex,
    stand_in: Input | None,
    *,
    has_lost_origins: bool,
) -> bool:
    """Writes the tokens, index and manifest. True if all are the files that the old manifest describes."""
    dtype, manifest, prefix = pair.tokens.dtype, pair.manifest, pair.check.prefix
    if pair.header is None and dtype not in MEGATRON_CODES:
        raise refusal(f"Megatron's format has no code for {dtype}")
    pair.tokens.source.copy_to(staged.tokens, plain.tokens * dtype.itemsize)
    staged.close_tokens()
    write_index(staged.idx_path, plain, dtype, pair.header)
    if manifest is None:
        return False
    index = LocalFile(staged.idx_path)
    is_same = index.size == manifest.idx_size and not checksum_findings(index, manifest.tables.idx_blocks)
    if is_same and not has_lost_origins:
        _copy_file(manifest_path(prefix), manifest_path(staged.prefix))
        if manifest.summary.origins:
            _copy_file(origins_path(prefix), origins_path(staged.prefix))
        return True
    if not is_same and pair.index and Kind.POINTERS in pair.check.kinds():
        raise refusal(f"{pair.index.idx.path} has more wrong than its pointers: copy or build it again")
    _write_new_manifest(staged, prefix, manifest, plain, stand_in)
    return False


def _may_be_renumbered(manifest: CheckedManifest | None, recovered: RecoveredIndex) -> bool:
    if manifest is None or not recovered.has_new_ends:
        return False
    totals = manifest.summary.totals
    has_same_counts = recovered.tokens == totals.tokens and recovered.documents == totals.documents
    return not has_same_counts or totals.empty_documents > 0


def _stand_in_input(pairs: list[RecoverablePair], recovered: RecoveredIndex) -> Input | None:
    """The damaged .bin, for a new manifest to name as its input if the true source lines are unknown."""
    if not lost_origins(pairs) and not _may_be_renumbered(pairs[0].manifest, recovered):
        return None
    source = pairs[0].tokens.source
    return Input(absolute(source.path), "indexed", source.size, None, documents=recovered.documents)


def _recoverable_pairs(checks: list[PairCheck], hints: Hints, dtype: str | None) -> list[RecoverablePair]:
    tokens = RecoverablePair(checks[0], writable_dtype(dtype) if dtype else None)
    masks = [RecoverablePair(check, np.dtype(np.uint8)) for check in checks[1:]]
    eod = tokens.manifest.eod if tokens.manifest else None
    if eod is not None and hints.eod not in (None, eod):
        raise OptionError(
            f"the documents of {tokens.check.prefix} end in id {eod}, not {hints.eod}: leave out `eod`"
        )
    return [tokens, *masks]


def repair(
    path: str,
    output_prefix: str,
    *,
    hints: Hints,
    dtype: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> RepairReport:
    """Writes what can be recovered of the dataset at `path`, which is only read, and verifies the result."""
    prefix, output = dataset_prefix(path), dataset_prefix(output_prefix)
    if not has_any_file(prefix):
        raise MissingFileError(f"neither {bin_path(prefix)} nor {idx_path(prefix)} exists")
    if prefix.endswith(MASK_SUFFIX):
        raise OptionError(f"{prefix} is a loss mask: repair {prefix.removesuffix(MASK_SUFFIX)}, which has it")
    if not os.path.basename(output) or output.endswith(MASK_SUFFIX):
        raise OptionError(f"the output prefix {output!r} needs a name, which does not end in {MASK_SUFFIX}")
    outputs = [output, mask_prefix(output)]
    files = list(map(DatasetFiles.indexed, outputs))
    with DatasetWriter(files, force=force, inputs=files_of(prefix)) as writer:
        checks = check_with_mask(prefix, None, progress)
        findings = [finding for check in checks for finding in check.findings]
        if not findings:
            raise OptionError(f"{prefix} is sound, so there is nothing to repair")
        pairs = _recoverable_pairs(checks, hints, dtype)
        recovered = _recover_index(pairs, hints, Path(writer.folder, "recovered"))
        plain, stand_in = _as_plain_index(recovered), _stand_in_input(pairs, recovered)
        staged = [writer.stage(name, pair.tokens.dtype) for name, pair in zip(outputs, pairs, strict=False)]
        originals = [
            _write_pair(dataset, pair, plain, stand_in, has_lost_origins=lost_origins(pairs))
            for dataset, pair in zip(staged, pairs, strict=True)
        ]
        if faults := verify(staged[0].prefix, progress=progress).findings:
            fault = faults[0].message.replace(staged[0].prefix, output)
            raise refusal(f"the result would not be sound: {fault}")
        writer.commit()
    return RepairReport(
        prefix=output,
        findings=findings,
        steps=list(steps_taken(pairs, recovered, originals, drops_sources=stand_in is not None)),
        lost=[] if all(originals) else list(losses(pairs, recovered)),
        not_checked=[what for what in checks[0].unchecked if not what.startswith("ids")],
        original=all(originals),
        documents=recovered.documents,
        sequences=recovered.sequences,
        tokens=recovered.tokens,
    )
