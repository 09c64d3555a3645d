"""The report of a repair: what it did, and what it could not bring back."""

from collections.abc import Iterator
from dataclasses import dataclass

from indexed.audit.verifying.findings import AffectedDocuments, Finding, Kind
from indexed.audit.verifying.recovery import RecoverablePair, RecoveredIndex
from indexed.audit.wording import counted
from indexed.format.paths import idx_path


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


def steps_taken(
    pairs: list[RecoverablePair], recovered: RecoveredIndex, originals: list[bool], *, drops_sources: bool
) -> Iterator[str]:
    yield from recovered.steps
    if any(pair.is_cut for pair in pairs):
        yield f"Kept the {counted(recovered.documents, 'whole document')} before the cut"
    for pair in pairs:
        if pair.manifest and pair.has_surplus:
            surplus = pair.tokens.source.size - recovered.tokens * pair.tokens.dtype.itemsize
            yield f"Left out the last {counted(surplus, 'byte')} of {pair.tokens.source.path}"
    if len(pairs) > 1:
        yield "Wrote the loss mask with the same lengths"
    for pair, is_original, whose in zip(pairs, originals, ("the", "the loss mask's"), strict=False):
        if is_original:
            yield f"Kept {whose} manifest, whose checksums show both files to be the original ones"
        elif pair.manifest:
            sources = ", but without the documents' source lines" if drops_sources else ""
            yield f"Wrote {whose} manifest with the same tokenizer and new totals and checksums{sources}"
        elif Kind.MANIFEST in pair.check.kinds():
            yield f"Left out {whose} manifest, which is damaged"


def _counts_before(
    pairs: list[RecoverablePair], recovered: RecoveredIndex
) -> tuple[int | None, int | None, int | None]:
    """The documents, sequences and tokens of the sound dataset, as far as anything records them."""
    first = pairs[0]
    if manifest := next((pair.manifest for pair in pairs if pair.manifest), None):
        totals = manifest.summary.totals
        return totals.documents, totals.sequences, totals.tokens
    documents = sequences = tokens = None
    if header := first.header:
        sequences, entries = header.sequences, header.columns["documents"].count
        if entries > 1 and Kind.CUT_COPY in first.check.kinds(idx_path(first.check.prefix)):
            documents = entries - 1
    if index := next((pair.index for pair in pairs if pair.index), None):
        uncounted = first.check.uncounted
        sequences, tokens = index.sequences, index.tokens + (uncounted.count if uncounted else 0)
        if documents is None and not recovered.has_new_ends:
            documents = index.documents
    return documents, sequences, tokens


def lost_origins(pairs: list[RecoverablePair]) -> bool:
    return any(Kind.ORIGINS in pair.check.kinds() for pair in pairs)


def losses(pairs: list[RecoverablePair], recovered: RecoveredIndex) -> Iterator[str]:
    if lost_origins(pairs):
        yield "each document's source file and line: only the origins file recorded them"
    documents, sequences, tokens = _counts_before(pairs, recovered)
    if tokens is not None and tokens > recovered.tokens:
        which = "the documents"
        if documents and not recovered.has_new_ends:
            which = str(AffectedDocuments.between(recovered.documents, documents))
        yield f"{which} at and beyond the cut, with {counted(tokens - recovered.tokens, 'token')}"
        documents = sequences = None
    elif tokens is None:
        yield "the end of the data, if the .bin was cut right after an EOD: nothing records its size"
    if documents is None:
        if recovered.has_new_ends:
            yield "empty documents, if there were any: only the index recorded them"
    elif documents > recovered.documents:
        missing = counted(documents - recovered.documents, "document")
        yield f"{missing} that only the index recorded (empty ones)"
    elif documents < recovered.documents:
        yield f"the original division: {counted(documents, 'document')} became {recovered.documents:,}"
    if recovered.has_new_lengths and (sequences is None or sequences > recovered.sequences):
        yield "sentence boundaries, if there were any" if sequences is None else "sentence boundaries"
