"""What a repair did, and what it could not bring back, in words."""

from collections.abc import Iterator

from indexed.audit.damage.findings import Affected, Kind
from indexed.audit.damage.outline import Outline
from indexed.audit.damage.salvage import Salvage
from indexed.audit.words import counted
from indexed.format.paths import idx_path


def steps_taken(
    parts: list[Salvage], outline: Outline, originals: list[bool], *, is_renumbered: bool
) -> Iterator[str]:
    yield from outline.steps
    if any(part.is_cut for part in parts):
        yield f"Kept the {counted(outline.documents, 'whole document')} before the cut"
    for part in parts:
        if part.record and part.has_surplus:
            surplus = part.tokens.source.size - outline.tokens * part.tokens.dtype.itemsize
            yield f"Left out the last {counted(surplus, 'byte')} of {part.tokens.source.path}"
    if len(parts) > 1:
        yield "Wrote the loss mask with the same lengths"
    for part, is_original, whose in zip(parts, originals, ("the", "the loss mask's"), strict=False):
        if is_original:
            yield f"Kept {whose} manifest, whose checksums show both files to be the original ones"
        elif part.record:
            sources = ", but without the documents' source lines" * is_renumbered
            yield f"Wrote {whose} manifest with the same tokenizer and new totals and checksums{sources}"
        elif Kind.MANIFEST in part.survey.kinds():
            yield f"Left out {whose} manifest, which is damaged"


def _counts_before(parts: list[Salvage], outline: Outline) -> tuple[int | None, int | None, int | None]:
    """The documents, sequences and tokens of the sound dataset, as far as anything records them."""
    first = parts[0]
    if record := next((part.record for part in parts if part.record), None):
        totals = record.manifest.totals
        return totals.documents, totals.sequences, totals.tokens
    documents = sequences = tokens = None
    if header := first.header:
        sequences, entries = header.sequences, header.columns["documents"].count
        if entries > 1 and Kind.CUT_COPY in first.survey.kinds(idx_path(first.survey.prefix)):
            documents = entries - 1
    if index := next((part.index for part in parts if part.index), None):
        uncounted = first.survey.uncounted
        sequences, tokens = index.sequences, index.tokens + (uncounted.count if uncounted else 0)
        if documents is None and not outline.has_new_ends:
            documents = index.documents
    return documents, sequences, tokens


def losses(parts: list[Salvage], outline: Outline) -> Iterator[str]:
    documents, sequences, tokens = _counts_before(parts, outline)
    if tokens is not None and tokens > outline.tokens:
        which = "the documents"
        if documents and not outline.has_new_ends:
            which = str(Affected.between(outline.documents, documents))
        yield f"{which} at and beyond the cut, with {counted(tokens - outline.tokens, 'token')}"
        documents = sequences = None
    elif tokens is None:
        yield "the end of the data, if the .bin was cut right after an EOD: nothing records its size"
    if documents is None:
        if outline.has_new_ends:
            yield "empty documents, if there were any: only the index recorded them"
    elif documents > outline.documents:
        missing = counted(documents - outline.documents, "document")
        yield f"{missing} that only the index recorded (empty ones)"
    elif documents < outline.documents:
        yield f"the original division: {counted(documents, 'document')} became {outline.documents:,}"
    if outline.has_new_lengths and (sequences is None or sequences > outline.sequences):
        yield "sentence boundaries" + ", if there were any" * (sequences is None)
