"""What a repair may rely on in one .bin/.idx pair."""

import numpy as np

from indexed.audit.damage.findings import KNOWN_CORRUPTIONS, Kind
from indexed.audit.damage.outline import refusal
from indexed.audit.damage.remains import Remains
from indexed.audit.damage.structure import has_only_stray_pointers
from indexed.audit.damage.survey import Survey
from indexed.audit.damage.tokens import Tokens
from indexed.errors import OptionError
from indexed.format.dialects import code_meanings
from indexed.format.paths import bin_path, idx_path


def _trusted_index(survey: Survey, size: int) -> Remains | None:
    """The index, if all that is wrong with it is understood. `size` is the .bin's."""
    index, faults = survey.index, survey.kinds(idx_path(survey.prefix))
    if index is None:
        return None
    if Kind.SURPLUS in survey.kinds() and (faults or not survey.record):
        return None  # Only a checksum can show that this is the index of those tokens.
    if faults - {Kind.CHECKSUM} == {Kind.POINTERS}:
        fits = index.tokens * index.dtype.itemsize == size
        # The manifest's checksum will judge the result.
        return index if fits and (survey.record or has_only_stray_pointers(index, size)) else None
    explains_checksum = faults & KNOWN_CORRUPTIONS - {Kind.CUT_COPY}
    return None if faults - KNOWN_CORRUPTIONS - ({Kind.CHECKSUM} if explains_checksum else set()) else index


class Salvage:
    """Refuses a pair whose tokens are lost or changed. `dtype` is the user's word on them."""

    def __init__(self, survey: Survey, dtype: np.dtype | None) -> None:
        self.survey, self.record, path = survey, survey.record, bin_path(survey.prefix)
        for finding in survey.findings:
            if finding.file == path and finding.kind not in (Kind.CUT_COPY, Kind.SURPLUS):
                raise refusal(f"{finding.message}. Nothing else holds those tokens: copy or build them again")
            if finding.kind == Kind.LOSS_MASK or (finding.kind == Kind.MANIFEST and self.record):
                raise refusal(finding.message)
        if survey.bin is None or survey.is_flat:
            raise refusal(f"{path} is a flat token file, with no index to mend: copy or build it again")
        if (found := survey.index) and found.has_shapes and Kind.HEADER not in survey.kinds():
            raise refusal(f"{path} holds tensors, not sequences of tokens: copy or build it again")
        if found and found.header.dialect == "multimodal" and Kind.CUT_COPY in survey.kinds(found.idx.path):
            raise refusal(f"{found.idx.path} has lost modes, which nothing else holds: copy it again")
        index = _trusted_index(survey, survey.bin.size)
        known = self.record.dtype if self.record else index.dtype if index else None
        is_settled = self.record or (index and index.has_lengths)
        if is_settled and dtype is not None and dtype != known:
            raise OptionError(f"{path} holds {known}, not {dtype}: leave out --dtype")
        if (dtype := dtype or known) is None:
            raise refusal(f"{path} has no usable index and no manifest. To build one, give --eod and --dtype")
        if index and dtype not in (
            [index.dtype] if index.has_lengths else code_meanings(index.header.dtype_code)
        ):
            index = None
        self.header = index.header if index else None
        self.index = index if index and index.has_lengths else None
        self.tokens = Tokens(survey.bin, dtype, index.id_shift if index else 0)
        self.is_cut, self.has_surplus = (kind in survey.kinds(path) for kind in (Kind.CUT_COPY, Kind.SURPLUS))
        if self.record and self.has_surplus and not self.index:
            raise refusal(f"{path} is longer than its manifest says, and has no usable index: copy it again")
