"""What a repair can recover: which files to trust, and the lengths and document ends that follow."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from indexed.audit.verifying.damaged_files import (
    WINDOW_TOKENS,
    CheckedManifest,
    DamagedIndex,
    TokenFile,
    running_sums,
)
from indexed.audit.verifying.findings import KNOWN_CORRUPTIONS, Kind
from indexed.audit.verifying.index_checks import has_only_stray_pointers
from indexed.audit.verifying.verify import PairCheck
from indexed.audit.wording import counted
from indexed.errors import FormatError, OptionError
from indexed.format.dialects import code_meanings
from indexed.format.index_writer import IndexSpool
from indexed.format.paths import bin_path, idx_path

# With fewer sequences, all may end in the same id by chance, as sentences end in a full stop.
_ENOUGH_SEQUENCES = 16
_SPARE_BITS = 5  # No vocabulary needs more than this many beyond 16.


def refusal(cause: str) -> FormatError:
    return FormatError(f"cannot repair: {cause}")


@dataclass(frozen=True)
class Hints:
    """What the user knows about the dataset, for when its files no longer tell."""

    eod: int | None = None
    sequences_are_documents: bool = False

    def eod_or_recorded(self, manifest: CheckedManifest | None) -> int | None:
        return manifest.eod if manifest and self.eod is None else self.eod


@dataclass
class RecoveredIndex:
    """The lengths and ends of the documents that survive. An `IndexSpool` keeps them in `folder`."""

    folder: Path
    has_modes: bool = False
    sequences: int = 0
    documents: int = 0
    tokens: int = 0
    # Whether some document ends are not the stored ones. Empty documents there have left no trace.
    has_new_ends: bool = False
    has_new_lengths: bool = False
    ends_at: int | None = None  # The id by which lost ends were found among the stored sequences.
    steps: list[str] = field(default_factory=list)

    def spool(self) -> IndexSpool:
        return IndexSpool(self.folder, multimodal=self.has_modes, keep=(self.sequences, self.documents))


def _last_ids(index: DamagedIndex, tokens: TokenFile, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Where each sequence in no stored document ends, up to `stop`, and the id before that end."""
    start = 0
    for ends in running_sums(index.length_blocks()):
        counts = np.arange(start, start + ends.size) + 1
        start += ends.size
        wanted = (counts > index.ended_sequences) & (counts <= stop) & (ends > 0)
        if wanted.any():
            yield counts[wanted], tokens.at(ends[wanted] - 1)


def _why_each_is_a_document(
    check: PairCheck, index: DamagedIndex, eod: int | None, hints: Hints
) -> str | None:
    totals = check.manifest.summary.totals if check.manifest else None
    if hints.sequences_are_documents:
        return "as asked"
    if check.uncounted:
        return "since an EOD follows each"
    if totals and totals.documents - totals.empty_documents == totals.sequences:
        return "since the manifest counts as many of each"
    is_one_each = index.header.columns["documents"].count - 1 == index.sequences
    if eod is None and index.is_cut and is_one_each and index.ended_sequences == index.stored_documents:
        return "since the header counts as many of each"
    return None


def _lost_ends(
    check: PairCheck,
    index: DamagedIndex,
    tokens: TokenFile,
    stop: int,
    hints: Hints,
    recovered: RecoveredIndex,
) -> Iterator[np.ndarray]:
    """The document ends that the index lacks, among the first `stop` sequences."""
    if index.ended_sequences >= stop:
        return
    each = (np.arange(*span) + 1 for span in index.spans(index.ended_sequences, stop))
    if not index.stores_documents:
        yield from each
        return
    stored = index.stored("documents")
    if index.is_cut and stored > 0 and stored == index.header.columns["documents"].count - 1:
        # Only the last boundary is missing, and that is always the number of sequences.
        yield np.array([index.sequences])
        return
    recovered.has_new_ends = True
    eod = hints.eod_or_recorded(check.manifest)
    reason = _why_each_is_a_document(check, index, eod, hints)
    if reason is None and eod is None and stop - index.ended_sequences >= _ENOUGH_SEQUENCES:
        extremes = {int(end(ids)) for _, ids in _last_ids(index, tokens, stop) for end in (np.min, np.max)}
        reason = f"since all end in id {extremes.pop()}" if len(extremes) == 1 else None
    if reason:
        recovered.steps.append(
            f"Made a document of each of {counted(stop - index.ended_sequences, 'sequence')}, {reason}"
        )
        yield from each
        return
    if eod is None:
        raise refusal(
            f"nothing tells where the documents of {check.prefix} end. Give `eod` if an id ends each one, "
            "or `sequences_are_documents=True` if the text was not split into sentences"
        )
    if stop == index.sequences and tokens.item(max(index.tokens - 1, 0)) != eod:
        raise refusal(f"the last sequence of {check.prefix} does not end in id {eod}: check `eod`")
    recovered.steps.append(f"Ended a document after each sequence that ends in id {eod}")
    yield from (counts[ids == eod] for counts, ids in _last_ids(index, tokens, stop))
    recovered.ends_at = eod


def _check_eods_fit(tokens: TokenFile, eod: int, documents: int) -> None:
    """Refuses lengths that put most EODs inside sequences, since a cut file's size cannot confirm them.

    Two EODs a document are allowed: some tokenizers add one of their own, or start a text with it.
    """
    if sum(ends.size for ends in tokens.ends_after(eod)) > 2 * documents + 1:
        raise refusal(
            f"id {eod} mostly stands inside the sequences of {tokens.source.path}, so their "
            "lengths may be wrong too. Without the .idx, `indexed convert --to indexed` cuts at each one"
        )


def _check_width(tokens: TokenFile) -> None:
    """Refuses too narrow a dtype. Read that way, every id's upper half is 0 and looks like an EOD of 0."""
    upper_halves = tokens.stored(0, min(tokens.count, WINDOW_TOKENS))[1::2]
    if upper_halves.size >= _ENOUGH_SEQUENCES and not (upper_halves >> _SPARE_BITS).any():
        raise refusal(
            f"read as {tokens.dtype}, every second id of {tokens.source.path} is 0 or nearly so: "
            "give a wider `dtype`"
        )


def recover_from_index(
    check: PairCheck, index: DamagedIndex, tokens: TokenFile, room: int, hints: Hints, folder: Path
) -> RecoveredIndex:
    """The documents that end within the first `room` tokens."""
    recovered = RecoveredIndex(folder, has_modes=index.header.dialect == "multimodal")
    with closing(recovered.spool()) as spool:
        for lengths in check.uncounted.lengths() if check.uncounted else index.length_blocks():
            fitting, start = lengths[spool.tokens + np.cumsum(lengths) <= room], spool.sequences
            modes = index.read("modes", start, start + fitting.size) if recovered.has_modes else None
            spool.add_sequences(fitting, modes)
            if fitting.size < lengths.size:
                break
        for blocks in (
            index.stored_ends(),
            _lost_ends(check, index, tokens, spool.sequences, hints, recovered),
        ):
            for ends in blocks:
                if (ends := ends[ends <= spool.sequences]).size:
                    spool.end_documents(ends)
                    recovered.sequences, recovered.documents = int(ends[-1]), spool.documents
    with closing(recovered.spool()) as spool:
        recovered.tokens = spool.tokens
    if recovered.ends_at is not None and not check.manifest and room < index.tokens:
        _check_eods_fit(tokens, recovered.ends_at, recovered.documents)
    if check.uncounted:
        recovered.steps.append(f"Counted the EOD in {counted(check.uncounted.count, 'document')}")
    if check.kinds(index.idx.path) & {Kind.WRAPPED_POINTERS, Kind.POINTERS}:
        recovered.steps.append("Worked out the pointers from the lengths, in 64 bits")
    return recovered


def recover_from_eods(
    tokens: TokenFile, manifest: CheckedManifest | None, room: int, hints: Hints, folder: Path
) -> RecoveredIndex:
    """A document of one sequence up to each EOD within the first `room` tokens."""
    path, eod = tokens.source.path, hints.eod_or_recorded(manifest)
    if eod is None:
        known = "its manifest records no appended EOD" if manifest else "it has no manifest"
        raise refusal(
            f"{path} has no usable index, and {known}. If an id ends each document, give it as `eod`"
        )
    is_cut = manifest is not None and tokens.source.size < manifest.bin_size
    if not is_cut and (
        tokens.source.size % tokens.dtype.itemsize or not tokens.count or tokens.item(tokens.count - 1) != eod
    ):
        raise refusal(
            f"read as {tokens.dtype}, {path} does not end in id {eod}: check `eod` and `dtype`. "
            "If the file is cut, `indexed convert --to indexed` keeps its unfinished end as a document"
        )
    if eod == 0 and manifest is None:
        _check_width(tokens)
    recovered = RecoveredIndex(folder, has_new_ends=True, has_new_lengths=True)
    with closing(recovered.spool()) as spool:
        for ends in tokens.ends_after(eod):
            lengths = np.diff(ends[ends <= room], prepend=spool.tokens)
            spool.add(lengths, np.ones_like(lengths))
        recovered.sequences, recovered.documents, recovered.tokens = (
            spool.sequences,
            spool.documents,
            spool.tokens,
        )
    if manifest and hints.eod is None:
        totals = manifest.summary.totals
        has_too_many = recovered.documents > totals.documents - totals.empty_documents
        # The count proves nothing after a cut.
        if has_too_many or (recovered.tokens < totals.tokens and totals.texts_with_special_tokens):
            raise refusal(
                f"id {eod} may also stand inside the documents of {path}, so it may not mark their ends. "
                f"To cut after every one all the same, give `eod={eod}`"
            )
    recovered.steps.append(f"Built a new index, with a document up to each id {eod}")
    return recovered


def _trusted_index(check: PairCheck, size: int) -> DamagedIndex | None:
    """The index, if all that is wrong with it is understood. `size` is the .bin's."""
    index, faults = check.index, check.kinds(idx_path(check.prefix))
    if index is None:
        return None
    if Kind.SURPLUS in check.kinds() and (faults or not check.manifest):
        return None  # Only a checksum can show that this is the index of those tokens.
    if faults - {Kind.CHECKSUM} == {Kind.POINTERS}:
        fits = index.tokens * index.dtype.itemsize == size
        # The manifest's checksum will judge the result.
        return index if fits and (check.manifest or has_only_stray_pointers(index, size)) else None
    unexplained = faults - KNOWN_CORRUPTIONS
    if (faults & KNOWN_CORRUPTIONS) - {Kind.CUT_COPY}:
        unexplained -= {Kind.CHECKSUM}  # Those corruptions change the index, and so its checksum.
    return None if unexplained else index


class RecoverablePair:
    """The parts of a .bin/.idx pair that a repair may rely on.

    It refuses a pair whose tokens are lost or changed. `dtype` is the one that the user gave, if any.
    """

    def __init__(self, check: PairCheck, dtype: np.dtype | None) -> None:
        self.check, self.manifest, path = check, check.manifest, bin_path(check.prefix)
        for finding in check.findings:
            if finding.file == path and finding.kind not in (Kind.CUT_COPY, Kind.SURPLUS):
                raise refusal(f"{finding.message}. Nothing else holds those tokens: copy or build them again")
            if finding.kind == Kind.LOSS_MASK or (finding.kind == Kind.MANIFEST and self.manifest):
                raise refusal(finding.message)
        if check.bin is None or check.is_flat:
            raise refusal(f"{path} is a flat token file, with no index to mend: copy or build it again")
        if (found := check.index) and found.has_shapes and Kind.HEADER not in check.kinds():
            raise refusal(f"{path} holds tensors, not sequences of tokens: copy or build it again")
        if found and found.header.dialect == "multimodal" and Kind.CUT_COPY in check.kinds(found.idx.path):
            raise refusal(f"{found.idx.path} has lost modes, which nothing else holds: copy it again")
        index = _trusted_index(check, check.bin.size)
        described_by = self.manifest or index
        known = described_by.dtype if described_by else None
        is_settled = self.manifest or (index and index.has_lengths)
        if is_settled and dtype is not None and dtype != known:
            raise OptionError(f"{path} holds {known}, not {dtype}: leave out `dtype`")
        if (dtype := dtype or known) is None:
            raise refusal(f"{path} has no usable index and no manifest. To build one, give `eod` and `dtype`")
        if index and dtype not in (
            [index.dtype] if index.has_lengths else code_meanings(index.header.dtype_code)
        ):
            index = None
        self.header = index.header if index else None
        self.index = index if index and index.has_lengths else None
        self.tokens = TokenFile(check.bin, dtype, index.id_shift if index else 0)
        self.is_cut, self.has_surplus = (kind in check.kinds(path) for kind in (Kind.CUT_COPY, Kind.SURPLUS))
        if self.manifest and self.has_surplus and not self.index:
            raise refusal(f"{path} is longer than its manifest says, and has no usable index: copy it again")
