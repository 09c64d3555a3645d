"""Checks that an .idx agrees with itself: header, lengths, pointers and document boundaries."""

from collections.abc import Iterator

import numpy as np

from indexed.audit.verifying.damaged_files import BlockSearch, DamagedIndex, likeliest_header
from indexed.audit.verifying.findings import AffectedDocuments, Finding, Kind
from indexed.audit.wording import counted
from indexed.errors import FormatError
from indexed.format.dialects import code_meanings
from indexed.format.header import ADVICE, MAGIC, MEGATRON_HEADER, TNT_HEADER, TNT_MAGIC, size_mismatch
from indexed.format.index import MAX_RANK
from indexed.storage.source import ByteSource

_WRAP = 2**32
_ABSURD_COUNT = 2**40  # An index of terabytes.


def without_advice(error: FormatError) -> str:
    return str(error).removesuffix(f". {ADVICE}")


def open_index(idx: ByteSource, data: ByteSource | None) -> DamagedIndex | Finding:
    """What is left of the index, or why its header is of no use."""
    start = idx.read(0, min(idx.size, len(MAGIC))).tobytes()
    try:
        header = likeliest_header(idx)
        header_size = min(column.offset for column in header.columns.values())
    except FormatError as error:
        forms = ((MAGIC, MEGATRON_HEADER), (TNT_MAGIC, TNT_HEADER))
        sizes = [form.size for magic, form in forms if magic.startswith(start[: len(magic)])]
        header_size = max(sizes, default=0)
        if idx.size >= header_size:
            return Finding(Kind.HEADER, idx.path, without_advice(error))
    if idx.size < header_size:
        return Finding(Kind.CUT_COPY, idx.path, f"{idx.path} ends inside its header, at byte {idx.size}")
    code, width = header.dtype_code, header.token_width
    if not any(width in (None, dtype.itemsize) for dtype in code_meanings(code)):
        size = "" if width is None else f" at {width} bytes a token"
        return Finding(Kind.HEADER, idx.path, f"{idx.path} has the unknown dtype code {code}{size}")
    return DamagedIndex(idx, header, data)


def structure_findings(index: DamagedIndex) -> list[Finding]:
    path, header = index.idx.path, index.header
    found = []
    if index.has_lengths:
        checks = (_check_lengths, _check_shapes if header.is_tnt else _check_pointers, _check_boundaries)
        found = [finding for check in checks if (finding := check(index))]
    if any(finding.kind == Kind.DOCUMENT_INDEX for finding in found):
        for finding in found[:-1]:
            finding.documents = None
    if index.idx.size != header.file_size:
        # If the file is merely cut, its start is sound. If not, the header's counts must be wrong.
        is_sound = all(finding.kind == Kind.WRAPPED_POINTERS for finding in found)
        is_sound &= all(column.count < _ABSURD_COUNT for column in header.columns.values())
        if (
            not index.is_cut
            or not is_sound
            or (header.dialect == "multimodal" and any(_sequences_in_no_document(index)))
        ):
            return [Finding(Kind.HEADER, path, f"{path} is damaged: {size_mismatch(header, index.idx)}")]
        message = f"{path} is cut short: {size_mismatch(header, index.idx)}"
        if header.dialect == "multimodal":
            message += f". If it never had modes, its last {index.stored('modes'):,} bytes are stray"
        claimed = header.columns["documents"].count - 1 if index.stores_documents else index.sequences
        lost = AffectedDocuments.between(index.stored_documents, claimed)
        return [*found, Finding(Kind.CUT_COPY, path, message, lost if lost.count else None)]
    return found + list(_sequences_in_no_document(index))


def flagged_documents(index: DamagedIndex, flag_blocks: Iterator[np.ndarray]) -> AffectedDocuments:
    """The documents of the sequences that are flagged."""
    affected, document_of, start = AffectedDocuments(), BlockSearch(index.document_ends()), 0
    for flags in flag_blocks:
        if flags.any():
            affected.add(document_of(start + np.flatnonzero(flags)))
        start += flags.size
    return affected


def _check_lengths(index: DamagedIndex) -> Finding | None:
    affected = flagged_documents(index, ((block < 0) | (block >= 2**31) for block in index.length_blocks()))
    message = f"{index.idx.path} has lengths below 0 or above 2^31 - 1"
    return Finding(Kind.LENGTHS, index.idx.path, message, affected) if affected.count else None


def _pointer_errors(index: DamagedIndex) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Where each sequence should start, and how far from there its pointer is."""
    position = 0
    for start, stop in index.spans(0, index.stored("pointers")):
        sizes = index.lengths(start, stop) * index.dtype.itemsize
        ends = position + np.cumsum(sizes)
        position, starts = ends[-1], ends - sizes
        yield starts, index.read("pointers", start, stop) - starts


def _has_wrapped(index: DamagedIndex) -> bool:
    """Whether the pointers were computed in 32 bits, signed or not.

    Each overflow makes that pointer and all later ones too small by another 2^32.
    """
    before = 0
    for starts, errors in _pointer_errors(index):
        if (errors % _WRAP).any() or errors[starts < _WRAP // 2].any():
            return False
        if (np.diff(errors, prepend=before) > 0).any():
            return False
        before = errors[-1]
    return True


def _gaps_and_overlaps(index: DamagedIndex) -> Iterator[np.ndarray]:
    """The sequences on either side of a gap or an overlap. One wrong length puts no later one wrong."""
    count = index.stored("pointers")
    for start, stop in index.spans(0, count):
        low, high = max(start - 1, 0), min(stop + 1, count)
        pointers = index.read("pointers", low, high)
        is_wrong = np.diff(pointers) != index.lengths(low, high - 1) * index.dtype.itemsize
        flags = np.r_[low == 0 and pointers[0] != 0, is_wrong] | np.r_[is_wrong, False]
        yield flags[start - low : stop - low]


def _check_pointers(index: DamagedIndex) -> Finding | None:
    path = index.idx.path
    if not (affected := flagged_documents(index, _gaps_and_overlaps(index))).count:
        return None
    if _has_wrapped(index):
        message = f"the writer of {path} added up its pointers in 32 bits, and they wrapped"
        wrong = flagged_documents(index, (errors != 0 for _, errors in _pointer_errors(index)))
        return Finding(Kind.WRAPPED_POINTERS, path, message, wrong)
    return Finding(Kind.POINTERS, path, f"the pointers in {path} do not follow from its lengths", affected)


def has_only_stray_pointers(index: DamagedIndex, size: int) -> bool:
    """Whether no wrong pointer leads to a token in `size` bytes. Otherwise the index may be reordered."""
    for starts, errors in _pointer_errors(index):
        wrong = (starts + errors)[errors != 0]
        if ((wrong >= 0) & (wrong <= size) & (wrong % index.dtype.itemsize == 0)).any():
            return False
    return True


def _wrong_shapes(index: DamagedIndex) -> Iterator[np.ndarray]:
    dimensions, stored = index.header.columns["shapes"].count, index.stored("shapes")
    for start, stop in index.spans(0, index.sequences):
        edges = index.read("shape_starts", start, stop + 1)
        ranks = np.diff(edges)
        flags = (ranks < 0) | (ranks > MAX_RANK) | (edges[1:] > dimensions) | (edges[:-1] < 0)
        if not index.has_shapes:
            flags |= ranks != 1
        if not flags.any() and edges[-1] <= stored:
            shapes = np.r_[index.read("shapes", edges[0], edges[-1]), 1.0]
            shapes[(shapes < 0) | (shapes >= 2**31)] = np.nan
            sizes = np.where(ranks > 0, np.multiply.reduceat(shapes, edges[:-1] - edges[0]), 1)
            flags = sizes != index.lengths(start, stop)
        yield flags


def _check_shapes(index: DamagedIndex) -> Finding | None:
    """TNTIDX has each length twice: as a shape, and as the step to the next item."""
    path, count = index.idx.path, index.sequences
    affected = flagged_documents(index, _wrong_shapes(index))
    corners = [("starts", 0, 0), ("shape_starts", 0, 0)]
    corners.append(("shape_starts", count, index.header.columns["shapes"].count))
    if not affected.count and all(index.read(name, at, at + 1)[0] == due for name, at, due in corners):
        return None
    message = f"the offsets in {path} do not follow from its shapes"
    return Finding(Kind.LENGTHS, path, message, affected if affected.count else None)


def _last_boundary(index: DamagedIndex) -> int:
    """What the last document boundary should be."""
    return index.header.columns["shapes"].count if index.header.is_tnt else index.sequences


def _check_boundaries(index: DamagedIndex) -> Finding | None:
    path, count, limit = index.idx.path, index.stored("documents"), _last_boundary(index)
    affected = AffectedDocuments()
    for start, stop in index.spans(0, count):
        edges = index.read("documents", start, min(stop + 1, count))
        is_wrong = np.r_[edges[1:] < edges[:-1], False] | (edges < 0) | (edges > limit)
        is_wrong[0] |= start == 0 and edges[0] != 0
        # Of two boundaries that are out of order, either may be the wrong one.
        places = start + np.flatnonzero(is_wrong[: stop - start])
        affected.add(np.maximum(places - 1, 0), np.minimum(places + 2, max(count - 1, 1)))
    message = f"the document boundaries in {path} do not rise from 0 to {limit:,}"
    return Finding(Kind.DOCUMENT_INDEX, path, message, affected) if affected.count else None


def _sequences_in_no_document(index: DamagedIndex) -> Iterator[Finding]:
    count = index.stored("documents")
    last = index.read("documents", count - 1, count)[0] if count else 0
    if (
        index.stores_documents
        and 0 <= last < _last_boundary(index)
        and index.ended_sequences < index.sequences
    ):
        left_over = counted(index.sequences - index.ended_sequences, "sequence")
        message = (
            f"{index.idx.path} puts {left_over} in no document. "
            "megatron-core refuses it, and indexed reads each as a document"
        )
        affected = AffectedDocuments.between(index.stored_documents, index.documents)
        yield Finding(Kind.MISSING_DOCUMENT_INDEX, index.idx.path, message, affected)
