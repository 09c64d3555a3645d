"""Working out a damaged dataset's lengths and document ends, from what survives and from its EODs."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from indexed.audit.damage.findings import Kind
from indexed.audit.damage.record import Record
from indexed.audit.damage.remains import Remains, running_sums
from indexed.audit.damage.survey import Survey
from indexed.audit.damage.tokens import WINDOW_TOKENS, Tokens
from indexed.audit.words import counted
from indexed.errors import FormatError
from indexed.format.index_writer import IndexSpool

# Fewer may all end in one id by chance, as sentences do in a full stop.
_TELLING_SEQUENCES = 16
_SPARE_BITS = 5  # No vocabulary needs more than this many beyond 16.


def refusal(cause: str) -> FormatError:
    return FormatError(f"cannot repair: {cause}")


@dataclass(frozen=True)
class Hints:
    """The user's word on what the files no longer tell."""

    eod: int | None = None
    sequences_are_documents: bool = False

    def eod_or_recorded(self, record: Record | None) -> int | None:
        return record.eod if record and self.eod is None else self.eod


@dataclass
class Outline:
    """Whole documents, as an `IndexSpool` left them in `folder`."""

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


def _last_ids(index: Remains, tokens: Tokens, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Where each sequence in no stored document ends, up to `stop`, and the id before that end."""
    start = 0
    for ends in running_sums(index.length_blocks()):
        counts = np.arange(start, start := start + ends.size) + 1
        wanted = (counts > index.ended) & (counts <= stop) & (ends > 0)
        if wanted.any():
            yield counts[wanted], tokens.at(ends[wanted] - 1)


def _why_each_is_a_document(survey: Survey, index: Remains, eod: int | None, hints: Hints) -> str | None:
    totals = survey.record.manifest.totals if survey.record else None
    if hints.sequences_are_documents:
        return "as asked"
    if survey.uncounted:
        return "since an EOD follows each"
    if totals and totals.documents - totals.empty_documents == totals.sequences:
        return "since the manifest counts as many of each"
    is_one_each = index.header.columns["documents"].count - 1 == index.sequences
    if eod is None and index.is_cut and is_one_each and index.ended == index.stored_documents:
        return "since the header counts as many of each"
    return None


def _lost_ends(
    survey: Survey, index: Remains, tokens: Tokens, stop: int, hints: Hints, outline: Outline
) -> Iterator[np.ndarray]:
    """The document ends that the index lacks, among the first `stop` sequences."""
    if index.ended >= stop:
        return
    each = (np.arange(*span) + 1 for span in index.spans(index.ended, stop))
    if not index.stores_documents:
        yield from each
        return
    if index.is_cut and 0 < index.stored("documents") == index.header.columns["documents"].count - 1:
        yield np.array([index.sequences])
        return
    outline.has_new_ends = True
    eod = hints.eod_or_recorded(survey.record)
    reason = _why_each_is_a_document(survey, index, eod, hints)
    if reason is None and eod is None and stop - index.ended >= _TELLING_SEQUENCES:
        extremes = {int(end(ids)) for _, ids in _last_ids(index, tokens, stop) for end in (np.min, np.max)}
        reason = f"since all end in id {extremes.pop()}" if len(extremes) == 1 else None
    if reason:
        outline.steps.append(
            f"Made a document of each of {counted(stop - index.ended, 'sequence')}, {reason}"
        )
        yield from each
        return
    if eod is None:
        raise refusal(
            f"nothing tells where the documents of {survey.prefix} end. Give --eod if an id ends each one, "
            "or --sequences-are-documents if the text was not split into sentences"
        )
    if stop == index.sequences and tokens.item(max(index.tokens - 1, 0)) != eod:
        raise refusal(f"the last sequence of {survey.prefix} does not end in id {eod}: check --eod")
    outline.steps.append(f"Ended a document after each sequence that ends in id {eod}")
    yield from (counts[ids == eod] for counts, ids in _last_ids(index, tokens, stop))
    outline.ends_at = eod


def _check_eods_fit(tokens: Tokens, eod: int, documents: int) -> None:
    """A cut file's size cannot vouch for the lengths. A document may have a second EOD, or start with one."""
    if sum(ends.size for ends in tokens.ends_after(eod)) > 2 * documents + 1:
        raise refusal(
            f"id {eod} mostly stands inside the sequences of {tokens.source.path}, so their "
            "lengths may be wrong too. Without the .idx, `indexed convert --to indexed` cuts at each one"
        )


def _check_width(tokens: Tokens) -> None:
    """Wider ids, read in halves, also end in a 0."""
    upper_halves = tokens.stored(0, min(tokens.count, WINDOW_TOKENS))[1::2]
    if upper_halves.size >= _TELLING_SEQUENCES and not (upper_halves >> _SPARE_BITS).any():
        raise refusal(
            f"read as {tokens.dtype}, every second id of {tokens.source.path} is 0 or nearly so: "
            "give a wider --dtype"
        )


def outline_from_index(
    survey: Survey, index: Remains, tokens: Tokens, room: int, hints: Hints, folder: Path
) -> Outline:
    """The documents that end within the first `room` tokens."""
    outline = Outline(folder, has_modes=index.header.dialect == "multimodal")
    with closing(outline.spool()) as spool:
        for lengths in survey.uncounted.lengths() if survey.uncounted else index.length_blocks():
            fitting, start = lengths[spool.tokens + np.cumsum(lengths) <= room], spool.sequences
            modes = index.read("modes", start, start + fitting.size) if outline.has_modes else None
            spool.add_sequences(fitting, modes)
            if fitting.size < lengths.size:
                break
        for blocks in (
            index.stored_ends(),
            _lost_ends(survey, index, tokens, spool.sequences, hints, outline),
        ):
            for ends in blocks:
                if (ends := ends[ends <= spool.sequences]).size:
                    spool.end_documents(ends)
                    outline.sequences, outline.documents = int(ends[-1]), spool.documents
    with closing(outline.spool()) as spool:
        outline.tokens = spool.tokens
    if outline.ends_at is not None and not survey.record and room < index.tokens:
        _check_eods_fit(tokens, outline.ends_at, outline.documents)
    if survey.uncounted:
        outline.steps.append(f"Counted the EOD in {counted(survey.uncounted.count, 'document')}")
    if survey.kinds(index.idx.path) & {Kind.WRAPPED_POINTERS, Kind.POINTERS}:
        outline.steps.append("Worked out the pointers from the lengths, in 64 bits")
    return outline


def outline_from_eods(
    tokens: Tokens, record: Record | None, room: int, hints: Hints, folder: Path
) -> Outline:
    """A document of one sequence up to each EOD within the first `room` tokens."""
    path, eod = tokens.source.path, hints.eod_or_recorded(record)
    if eod is None:
        known = "its manifest records no --append-eod" if record else "it has no manifest"
        raise refusal(
            f"{path} has no usable index, and {known}. If an id ends each document, give it as --eod"
        )
    is_cut = record is not None and tokens.source.size < record.bin_size
    if not is_cut and (
        tokens.source.size % tokens.dtype.itemsize or not tokens.count or tokens.item(tokens.count - 1) != eod
    ):
        raise refusal(
            f"read as {tokens.dtype}, {path} does not end in id {eod}: check --eod and --dtype. "
            "If the file is cut, `indexed convert --to indexed` keeps its unfinished end as a document"
        )
    if eod == 0 and record is None:
        _check_width(tokens)
    outline = Outline(folder, has_new_ends=True, has_new_lengths=True)
    with closing(outline.spool()) as spool:
        for ends in tokens.ends_after(eod):
            lengths = np.diff(ends[ends <= room], prepend=spool.tokens)
            spool.add(lengths, np.ones_like(lengths))
        outline.sequences, outline.documents, outline.tokens = spool.sequences, spool.documents, spool.tokens
    if record and hints.eod is None:
        totals = record.manifest.totals
        has_too_many = outline.documents > totals.documents - totals.empty_documents
        # The count proves nothing after a cut.
        if has_too_many or (outline.tokens < totals.tokens and totals.texts_with_special_tokens):
            raise refusal(
                f"id {eod} may also stand inside the documents of {path}, so it may not mark their ends. "
                f"To cut after every one all the same, give --eod {eod}"
            )
    outline.steps.append(f"Built a new index, with a document up to each id {eod}")
    return outline
