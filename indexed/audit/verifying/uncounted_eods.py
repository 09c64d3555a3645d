"""Detects an index whose lengths leave out the EOD.

Before August 2023, Megatron's preprocessing wrote each appended EOD to the .bin but did not count it in the
lengths. In such a dataset the same id follows every document, once the earlier EODs are allowed for.

A merge may have joined such pairs with sound ones. So the scan assumes "uncounted" or "counted", and switches
when a document contradicts the assumption.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from indexed.audit.verifying.damaged_files import BlockSearch, DamagedIndex, TokenFile, running_sums, spans

# Documents are tried in batches of this size. A switch of assumption wastes the rest of a batch.
_STEP_DOCUMENTS = 1 << 10
# A cut file's size cannot confirm the sign, so this many documents must show which id is the EOD.
_DOCUMENTS_FOR_PROOF = 8


class _Contradiction(Exception):
    """A document that ends in the EOD under neither assumption."""


class _EodScan:
    def __init__(self, index: DamagedIndex, tokens: TokenFile, eod: int, *, is_cut: bool) -> None:
        self._index, self._tokens, self._eod, self._is_cut = index, tokens, eod, is_cut
        self._is_uncounted = True
        self.added = self.telling_documents = self.counted = 0
        self.first_sequence = index.sequences

    def lengths(self) -> Iterator[np.ndarray]:
        """The lengths with every EOD counted."""
        document_of, start, position = BlockSearch(self._index.document_ends()), 0, 0
        for lengths in self._index.length_blocks():
            is_last = np.diff(document_of(np.arange(start, start + lengths.size + 1))) > 0
            lasts = np.flatnonzero(is_last & (lengths > 0))
            ends = position + np.cumsum(lengths)
            position = ends[-1]
            short = lasts[self._uncounted(ends[lasts])]
            if short.size:
                self.first_sequence = min(self.first_sequence, start + int(short[0]))
            lengths[short] += 1
            start += lengths.size
            yield lengths

    def _uncounted(self, ends: np.ndarray) -> np.ndarray:
        """Which documents, ending here by the index, have an EOD that it leaves out."""
        flags = np.zeros(ends.size, bool)
        for done, stop in spans(0, ends.size, _STEP_DOCUMENTS):
            has_switched = False
            while done < stop:
                agreed = self._agreeing(ends[done:stop])
                if has_switched and not agreed:
                    raise _Contradiction
                flags[done : done + agreed] = self._is_uncounted
                if self._is_uncounted:
                    self.added += agreed
                elif not self.added:
                    self.counted += agreed
                done += agreed
                has_switched = done < stop
                if has_switched:
                    self._is_uncounted = not self._is_uncounted
        return flags

    def _agreeing(self, ends: np.ndarray) -> int:
        """How many documents in a row end in the EOD under the present assumption. Cut ones count."""
        places = ends + self.added + (np.arange(ends.size) if self._is_uncounted else -1)
        places = places[places < self._tokens.count]
        misses = np.flatnonzero(self._tokens.at(places) != self._eod)
        if self._is_uncounted and self.telling_documents < _DOCUMENTS_FOR_PROOF:
            stored_lasts = ends[: misses[0] if misses.size else places.size] - 1
            self.telling_documents += int(np.count_nonzero(self._tokens.at(stored_lasts) != self._eod))
        if misses.size:
            return int(misses[0])
        return ends.size if self._is_cut else places.size


@dataclass(frozen=True)
class UncountedEods:
    index: DamagedIndex
    tokens: TokenFile
    eod: int
    count: int
    first_sequence: int
    is_cut: bool

    def lengths(self) -> Iterator[np.ndarray]:
        return _EodScan(self.index, self.tokens, self.eod, is_cut=self.is_cut).lengths()


def _after_first_document(index: DamagedIndex) -> int:
    sequences = next((int(ends[ends > 0][0]) for ends in index.document_ends() if ends[-1] > 0), 0)
    for sums in running_sums(index.length_blocks()):
        if 0 < sequences <= sums.size:
            return int(sums[sequences - 1])
        sequences -= sums.size
    return 0


def find_uncounted_eods(index: DamagedIndex, tokens: TokenFile) -> UncountedEods | None:
    """For an index with sound lengths and boundaries, whose .bin has another size than they call for."""
    if tokens.dtype.kind == "f" or index.has_shapes or not index.tokens:
        return None
    # The file ends in the EOD unless it is cut. The first document has it after its end, or at its end.
    after_first = _after_first_document(index)
    for place, is_cut in ((tokens.count - 1, False), (after_first, True), (after_first - 1, True)):
        if not 0 < place < tokens.count:
            continue
        scan = _EodScan(index, tokens, eod := tokens.item(place), is_cut=is_cut)
        try:
            needed = sum(int(lengths.sum()) for lengths in scan.lengths()) * tokens.dtype.itemsize
        except _Contradiction:
            continue
        size, is_proven = (
            tokens.source.size,
            scan.telling_documents and scan.telling_documents + scan.counted >= _DOCUMENTS_FOR_PROOF,
        )
        if (needed > size and is_proven) if is_cut else (needed == size and scan.added):
            return UncountedEods(index, tokens, eod, scan.added, scan.first_sequence, is_cut)
    return None
