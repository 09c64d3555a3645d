"""Verifying a dataset, with its loss mask if it has one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from indexed.audit.damage.contents import Progress
from indexed.audit.damage.findings import Finding, Kind
from indexed.audit.damage.structure import flagged_documents
from indexed.audit.damage.survey import Survey
from indexed.errors import OptionError
from indexed.format.discovery import has_any_file
from indexed.format.masks import MASK_OPTION, mask_prefix
from indexed.format.paths import MASK_SUFFIX, idx_path

_MASK_VALUES = 2


@dataclass
class Report:
    """The counts are None if the index cannot give them."""

    prefix: str
    sound: bool
    findings: list[Finding]
    checked: list[str]
    not_checked: list[str]
    dialect: str | None = None
    dtype: str | None = None
    documents: int | None = None
    sequences: int | None = None
    tokens: int | None = None


def _mask_findings(tokens: Survey, mask: Survey) -> Iterator[Finding]:
    path, alien = idx_path(mask.prefix), f"{mask.prefix} is not the loss mask of {tokens.prefix}"
    if tokens.record and mask.record and tokens.record.manifest.inputs != mask.record.manifest.inputs:
        yield Finding(Kind.LOSS_MASK, path, f"{alien}: it was made from other inputs")
    ours, theirs = tokens.index, mask.index
    if not ours or not theirs or tokens.kinds(ours.idx.path) or mask.kinds(path):
        return
    differences = map(np.not_equal, ours.length_blocks(), theirs.length_blocks())
    if theirs.dtype != np.uint8:
        yield Finding(Kind.LOSS_MASK, path, f"{alien}: it holds {theirs.dtype}, not uint8")
    elif (ours.sequences, ours.documents) != (theirs.sequences, theirs.documents):
        yield Finding(Kind.LOSS_MASK, path, f"{alien}: it has other numbers of sequences or documents")
    elif (affected := flagged_documents(ours, differences)).count:
        yield Finding(Kind.LOSS_MASK, path, f"{alien}: their lengths differ", affected)
    elif not all(np.array_equal(*pair) for pair in zip_longest(ours.document_ends(), theirs.document_ends())):
        yield Finding(Kind.LOSS_MASK, path, f"{alien}: their document boundaries differ")


def survey_with_mask(prefix: str, vocab_size: int | None, progress: Progress | None) -> list[Survey]:
    """The survey of the tokens, and then that of their mask if they have one or should have."""
    if prefix.endswith(MASK_SUFFIX):
        return [Survey(prefix, _MASK_VALUES, progress)]
    tokens, beside = Survey(prefix, vocab_size, progress), mask_prefix(prefix)
    if not (tokens.record.manifest.options.get(MASK_OPTION) if tokens.record else has_any_file(beside)):
        return [tokens]
    mask = Survey(beside, _MASK_VALUES, progress)
    mask.findings += list(_mask_findings(tokens, mask))
    return [tokens, mask]


def verify(prefix: str, *, vocab_size: int | None = None, progress: Progress | None = None) -> Report:
    if vocab_size is not None and vocab_size < 1:
        raise OptionError(f"--vocab-size must be at least 1, not {vocab_size}")
    tokens, *masks = survey_with_mask(prefix, vocab_size, progress)
    findings = [finding for survey in (tokens, *masks) for finding in survey.findings]
    report = Report(prefix, not findings, findings, tokens.checked, tokens.unchecked)
    for mask in masks:
        report.checked += ["loss mask"] * bool(mask.checked)
        report.not_checked += [f"in the loss mask, {what}" for what in mask.unchecked]
    if index := tokens.index:
        report.dialect, report.dtype = index.header.dialect, index.dtype.name
        if tokens.has_outline and not index.is_cut:
            report.documents, report.sequences, report.tokens = index.documents, index.sequences, index.tokens
    elif tokens.is_flat and tokens.record:
        manifest = tokens.record.manifest
        report.dialect, report.dtype, report.tokens = "flat", manifest.dtype, manifest.totals.tokens
    return report
