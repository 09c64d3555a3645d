"""Traced samples in words, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from indexed.audit.runs.findings import Outcome, Piece, Unread
from indexed.audit.words import counted
from indexed.cli.terminal import say

_OPEN, _CLOSE = "⟦", "⟧"
_ESCAPED_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}
_CONTEXT = 60
_LONGEST_MATCH = 160
_MATCHES_SHOWN = 3


class TracedSample(NamedTuple):
    step: int
    rank: int | None
    position: int
    item: int
    dataset_id: int
    dataset: str
    padding: int
    pieces: list[Piece]


def sample_title(sample: TracedSample) -> str:
    rank = "" if sample.rank is None else f", rank {sample.rank}"
    padding = f", {counted(sample.padding, 'token')} of padding" if sample.padding else ""
    return f"step {sample.step}{rank}, item {sample.item}, from {sample.dataset}{padding}"


def piece_title(piece: Piece) -> str:
    parts = [f"document {piece.document}", f"tokens {piece.offset}:{piece.offset + piece.length}"]
    parts += [] if piece.trained is None else [f"{piece.trained} trained"]
    parts += [] if piece.source is None else [str(piece.source)]
    return ", ".join(parts + ["holds only part of it"] * any(not match.whole for match in piece.matches))


def unread_title(unread: Unread) -> str:
    source = f", {unread.source}" if unread.source else ""
    return f"document {unread.document} of {unread.dataset}{source}: {unread.reason}"


def summary(outcome: Outcome, phrase: str | None, *, is_narrowed: bool) -> Iterator[str]:
    if phrase is not None:
        times, documents = counted(outcome.occurrences, "time"), counted(outcome.documents, "document")
        yield f"{phrase!r} occurs {times}, in {documents}."
    if outcome.occurrences:
        shown = len(outcome.positions)
        more = f" The first {shown:,} follow; --limit sets how many." if shown < outcome.samples else ""
        samples, steps = counted(outcome.samples, "sample"), counted(outcome.steps, "step")
        reader = "The chosen steps and ranks read" if is_narrowed else "Training reads"
        yield f"{reader} it in {samples}, at {steps}.{more}"


def unread_heading(outcome: Outcome) -> str:
    return f"Never trained on, in {counted(outcome.unread_documents, 'document')}:"


def segments(piece: Piece) -> list[str]:
    """The piece's text or ids, cut so that every second segment is a match. Those that overlap are joined."""
    words = [f"{value} " for value in piece.ids or ()]
    content = words if piece.text is None else piece.text
    cuts = [0]
    for start, stop in sorted(match.characters or match.tokens for match in piece.matches):
        if len(cuts) > 1 and start <= cuts[-1]:
            cuts[-1] = max(cuts[-1], stop)
        else:
            cuts += [start, stop]
    return ["".join(content[low:high]) for low, high in zip(cuts, [*cuts[1:], len(content)], strict=True)]


def _excerpts(piece: Piece) -> Iterator[str]:
    parts = [part.translate(_ESCAPED_MARKS) for part in segments(piece)]
    places = range(1, len(parts), 2)
    for at in places[:_MATCHES_SHOWN]:
        before, match, after = "".join(parts[:at]), parts[at], "".join(parts[at + 1 :])
        before = "…" * (len(before) > _CONTEXT) + before[-_CONTEXT:]
        match = match[:_LONGEST_MATCH] + "…" * (len(match) > _LONGEST_MATCH)
        after = after[:_CONTEXT] + "…" * (len(after) > _CONTEXT)
        yield f"{before}{_OPEN}{match}{_CLOSE}{after}".replace("\n", "\\n")
    if len(places) > _MATCHES_SHOWN:
        yield f"and {len(places) - _MATCHES_SHOWN:,} more"


def print_sample(sample: TracedSample, *, only_matches: bool) -> None:
    """Corpus text is set behind a bar, so that none of it can pass for a heading."""
    lines = ["", sample_title(sample)]
    for piece in sample.pieces:
        if piece.matches or not only_matches:
            body = _excerpts(piece) if only_matches else segments(piece)[0].split("\n")
            lines += [f"  {piece_title(piece)}", *(f"  | {line}" for line in body)]
    say("\n".join(lines))
