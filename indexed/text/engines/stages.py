"""The steps from texts to words. Each holds its tables, and calls one kernel for a whole batch."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from indexed.errors import InputError
from indexed.native import NativeKernel
from indexed.text.kernels import (
    BACKTRACK,
    CUT,
    ENDS_GAP,
    FOR_REFERENCE,
    IF_ABSENT_AT_START,
    NEVER,
    PADDING,
    TOO_SMALL,
)
from indexed.text.utf8 import Utf8Texts

CODE_POINTS = 0x110000
MAX_TEXT_BYTES = 2**31 - 1024  # Spans are int32.
_LARGEST_KEPT_BYTES = 1 << 26
_LARGEST_TRIE = 1 << 23
_MOST_DOUBLE_STEPS = 1 << 22

_fill_trie = NativeKernel("indexed.text.kernels.primitives", "fill_trie")
_strip, _split_at_tokens, _scan = (
    NativeKernel("indexed.text.kernels.splitting", name) for name in ("strip", "split_at_tokens", "scan")
)
_find_stretches, _rewrite, _normalize_as_sentencepiece = (
    NativeKernel("indexed.text.kernels.normalizing", name)
    for name in ("find_stretches", "rewrite", "normalize_as_sentencepiece")
)


class Unsupported(Exception):
    """Why the kernels cannot be trusted with a tokenizer, as the end of a sentence."""


class Buffers:
    """Memory that is used again for each batch, since fresh pages cost about as much as filling them."""

    def __init__(self) -> None:
        self._kept: dict[str, np.ndarray] = {}

    def get(self, name: str, size: int, dtype: type) -> np.ndarray:
        if name in self._kept and len(self._kept[name]) >= size:
            return self._kept[name][:size]
        if size * np.dtype(dtype).itemsize > _LARGEST_KEPT_BYTES:
            return np.empty(size, dtype)
        self._kept[name] = np.empty(size + size // 4, dtype)
        return self._kept[name][:size]

    def other(self, name: str, size: int, dtype: type, than: np.ndarray) -> np.ndarray:
        """One of two buffers, so that a stage never writes to what it reads."""
        is_taken = name in self._kept and np.may_share_memory(self._kept[name], than)
        return self.get(f"other {name}" if is_taken else name, size, dtype)


@dataclass
class Batch:
    """Texts on their way to ids. Spans `rows[i]` to `rows[i + 1]` belong to text `i`."""

    text: np.ndarray
    size: int  # No more of `text` is in use.
    spans: np.ndarray
    rows: np.ndarray
    for_reference: np.ndarray  # Marks the texts whose ids must come from the reference.
    buffers: Buffers
    normalize: Callable[[str], str] | None  # The reference's own, where it is written in Python.

    @classmethod
    def of(cls, texts: Utf8Texts, buffers: Buffers, normalize: Callable[[str], str] | None = None) -> "Batch":
        size = _checked_size(int(texts.offsets[-1]))
        spans = np.stack([texts.offsets[:-1], texts.offsets[1:]], axis=1).astype(np.int32)
        has_text = spans[:, 0] < spans[:, 1]
        rows = np.concatenate([[0], np.cumsum(has_text)])
        return cls(texts.data, size, spans[has_text], rows, np.zeros(len(texts), bool), buffers, normalize)

    def room_for_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """A kernel's `out` and `made`. Each span that it makes has a byte of text, or was a token already."""
        most = self.size + len(self.spans) + 2
        out = self.buffers.other("spans", 2 * most, np.int32, than=self.spans)
        return out.reshape(-1, 2), np.zeros(len(self.spans) + 1, np.int64)

    def divide(self, kernel: NativeKernel, *arguments: object) -> np.ndarray:
        """Replace the spans by those that a kernel makes of them. Returns its `made`."""
        out, made = self.room_for_spans()
        kernel(self.text, self.spans, len(self.spans), out, made, *arguments)
        self.spans, self.rows = out[: made[-1]], made[self.rows]
        return made

    def find(self, kernel: NativeKernel, *arguments: object) -> tuple[np.ndarray, np.ndarray]:
        """The spans that a kernel makes, and its `made`, leaving the batch as it is."""
        out, made = self.room_for_spans()
        kernel(self.text, self.spans, len(self.spans), out, made, *arguments)
        return out[: made[-1]].copy(), made

    def rewrite(self, kernel: NativeKernel, *arguments: object, extra: int) -> None:
        """Replace the text by what a kernel makes of it, which may add `extra` bytes to each span."""
        out, made = self.room_for_spans()
        room, size = self.size + self.size // 2 + 1024, TOO_SMALL
        while size == TOO_SMALL:
            capacity = _checked_size(room + extra * len(self.spans))
            target = self.buffers.other("text", capacity + extra + PADDING, np.uint8, than=self.text)
            size = kernel(self.text, self.spans, len(self.spans), out, made, target, capacity, *arguments)
            room *= 2
        self.text, self.size, self.spans, self.rows = target, size, out[: made[-1]], made[self.rows]

    def leave_to_reference(self, spans: np.ndarray) -> None:
        """Mark the texts to which the spans of these numbers belong."""
        self.for_reference[self.rows.searchsorted(spans, "right") - 1] = True

    def first_spans(self) -> np.ndarray:
        return self.rows[:-1][self.rows[:-1] < self.rows[1:]]


def _checked_size(size: int) -> int:
    if size > MAX_TEXT_BYTES:
        raise InputError("a text that takes over 2 GB while it is tokenized; divide it")
    return size


def packed(strings: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Strings end to end, with padding, and their offsets."""
    offsets = np.concatenate([[0], np.cumsum(np.fromiter(map(len, strings), np.int64, len(strings)))])
    return np.frombuffer(b"".join(strings) + bytes(PADDING), np.uint8), offsets


def build_trie(values: Mapping[bytes, int], *, prefix: bytes = b"") -> tuple[np.ndarray, int]:
    """A trie for the kernels, and the node that `prefix` leads to."""
    text, offsets = packed([*values, prefix])
    numbers = np.array([*values.values(), -1], np.int64)
    size = 1 << max(4, (3 * len(values)).bit_length())
    while size < _LARGEST_TRIE:
        trie = np.zeros(size, np.int64)
        if (node := _fill_trie(trie, size - 1, text, offsets, numbers, len(numbers))) != TOO_SMALL:
            return trie, node
        size *= 2
    raise Unsupported("its vocabulary is too large")


class Token(NamedTuple):
    """A string that is searched for before the model sees the text."""

    spelling: bytes
    id: int
    flags: int = 0


@dataclass
class SplitAtTokens:
    openings: np.ndarray
    first_byte: int
    trie: np.ndarray
    tokens: np.ndarray
    most_in_a_text: int = 0  # If not 0, a text with more tokens is left to the reference.

    @classmethod
    def of(cls, tokens: Sequence[Token], *, longest_wins: bool = True) -> "SplitAtTokens":
        """Of the tokens that start at one place, the longest wins or else the first that is listed."""
        rows = {token.spelling: row for row, token in enumerate(tokens)}
        if len(rows) < len(tokens) or b"" in rows:
            raise Unsupported("two of its added tokens are spelled alike, or one is empty")
        openings = np.zeros((256, 256), np.uint8)
        for spelling in rows:
            openings[spelling[1] if len(spelling) > 1 else slice(None), spelling[0]] = 1
        firsts = {spelling[0] for spelling in rows}
        table = [
            (each.id, each.flags, -len(each.spelling) if longest_wins else row)
            for row, each in enumerate(tokens)
        ]
        first_byte = firsts.pop() if len(firsts) == 1 else -1
        return cls(openings, first_byte, build_trie(rows)[0], np.array(table, np.int64))

    @classmethod
    def marking(cls, strings: Iterable[str]) -> "SplitAtTokens":
        """A stage that only marks the texts which hold one of `strings`, as if for the reference."""
        return cls.of([Token(string.encode(), 0, FOR_REFERENCE) for string in dict.fromkeys(strings)])

    def __call__(self, batch: Batch) -> None:
        marked, rows = np.zeros(len(batch.spans), np.uint8), batch.rows
        tables = (self.openings, self.first_byte, self.trie, len(self.trie) - 1, self.tokens)
        batch.divide(_split_at_tokens, marked, *tables)
        batch.for_reference[rows.searchsorted(np.flatnonzero(marked), "right") - 1] = True
        if self.most_in_a_text:
            tokens_before = np.concatenate([[0], np.cumsum(batch.spans[:, 1] < 0)])
            batch.for_reference |= np.diff(tokens_before[batch.rows]) > self.most_in_a_text


@dataclass
class Scan:
    classes: np.ndarray
    steps: np.ndarray  # By class and state. The last class is the end of a span.
    keeps_matches: bool
    keeps_gaps: bool
    columns: np.ndarray
    double_steps: np.ndarray

    @classmethod
    def of(cls, classes: np.ndarray, steps: np.ndarray, keeps_matches: bool, keeps_gaps: bool) -> "Scan":
        present, kinds = np.unique(classes[:128], return_inverse=True)
        count, states = len(present) + 1, steps.shape[1]  # The last kind is any byte beyond ASCII.
        if count * count * states > _MOST_DOUBLE_STEPS:
            raise Unsupported("its pattern is too large")
        first = steps[present][:, None]
        second = steps[present[None, :, None], first[..., 0]]
        is_plain = (first[..., 1] | second[..., 1]) & (BACKTRACK | ENDS_GAP) == 0
        double_steps = np.full((count, count, states, 2), -1, np.int32)
        double_steps[:-1, :-1, :, 0] = second[..., 0]
        double_steps[:-1, :-1, :, 1] = np.where(
            is_plain, first[..., 1] & CUT | (second[..., 1] & CUT) << 1, -1
        )
        offsets = np.r_[kinds, np.full(128, count - 1)] * double_steps.strides[1]
        columns = np.r_[offsets * count, offsets].astype(np.int32)
        return cls(classes, steps, keeps_matches, keeps_gaps, columns, double_steps)

    def arguments(self, batch: Batch) -> tuple:
        actions = batch.buffers.get("actions", batch.size + len(batch.spans) + 2, np.uint8)
        classes, states, _ = self.steps.shape
        tables = (self.classes, self.steps, self.columns, self.double_steps)
        return actions, *tables, states, classes - 1, self.keeps_matches, self.keeps_gaps

    def __call__(self, batch: Batch) -> None:
        batch.divide(_scan, *self.arguments(batch))


@dataclass
class Strip:
    left: bool
    right: bool

    def __call__(self, batch: Batch) -> None:
        batch.divide(_strip, self.left, self.right)


def _bytes(string: str) -> np.ndarray:
    return np.frombuffer(string.encode() + bytes(PADDING), np.uint8)


@dataclass
class Rewrite:
    """Replaces characters, then the matches of a pattern, and puts a prefix before each span.

    A character marked -1 in `mapping` depends on its neighbours. Each stretch of those goes to the
    reference's own `normalizer`, which is one step of a tokenizer.json, or else to the batch's.
    """

    ascii_mapping: np.ndarray
    mapping: np.ndarray
    spellings: np.ndarray
    has_stretches: bool = False
    normalizer: dict | None = None
    # Where an earlier character is removed, `tokenizers` may no longer count a span as the text's start.
    guards_start: bool = False
    pattern: Scan | None = None
    replacement: str = ""
    prefix: str = ""
    prefix_rule: int = NEVER
    _normalize: Callable[[str], str] | None = field(default=None, init=False)

    @classmethod
    def of(cls, replacements: Mapping[str, str], in_context: np.ndarray | None = None) -> "Rewrite":
        mapping = np.zeros(CODE_POINTS, np.int32)
        spelled = [text.encode() for text in replacements.values()]
        spellings, offsets = packed([b"\0", *spelled])
        ascii_spelled = [replacements.get(chr(code), chr(code)).encode() for code in range(128)]
        if max(map(len, ascii_spelled)) > 7 or max(map(len, spelled), default=0) > 200 or offsets[-1] >> 23:
            raise Unsupported("its normalizer makes too long a text of one character")
        mapping[list(map(ord, replacements))] = offsets[1:-1] << 8 | np.diff(offsets[1:])
        if in_context is not None:
            mapping[in_context] = -1
        entries = [int.from_bytes(each, "little") | len(each) << 56 for each in ascii_spelled]
        return cls(np.array(entries, np.int64), mapping, spellings, has_stretches=in_context is not None)

    def __call__(self, batch: Batch) -> None:
        holes, made = np.empty((0, 2), np.int32), np.zeros(len(batch.spans) + 1, np.int64)
        fillings, places = _bytes(self.replacement), holes
        if self.pattern:
            holes, made = self._matches(batch, self.pattern)
            places = np.tile(np.array([0, len(fillings) - PADDING], np.int32), (len(holes), 1))
        elif self.has_stretches:
            holes, made = batch.find(_find_stretches, self.mapping, int(self.mapping[:128].min() >= 0))
            fillings, places = self._normalized(batch, holes, made)
        prefix, starts_text = _bytes(self.prefix), np.zeros(len(batch.spans), np.uint8)
        if self.prefix_rule == IF_ABSENT_AT_START:
            starts_text[batch.first_spans()] = 1
        tables = (self.ascii_mapping, self.mapping, self.spellings)
        prefixing = (prefix, len(prefix) - PADDING, self.prefix_rule, starts_text)
        batch.rewrite(
            _rewrite, *tables, holes, made, fillings, places, *prefixing, extra=len(prefix) - PADDING
        )

    @staticmethod
    def _matches(batch: Batch, pattern: Scan) -> tuple[np.ndarray, np.ndarray]:
        found, made = batch.find(_scan, *pattern.arguments(batch))
        is_match = found[:, 1] >= 0  # The rest are tokens, which the kernel passes on.
        return found[is_match], np.concatenate([[0], np.cumsum(is_match)])[made]

    def _normalized(self, batch: Batch, holes: np.ndarray, made: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(holes):
            return _bytes(""), holes
        if self.guards_start:
            firsts = batch.first_spans()
            firsts = firsts[made[firsts] < made[firsts + 1]]
            batch.leave_to_reference(firsts[holes[made[firsts], 0] == batch.spans[firsts, 0]])
        if self._normalize is None:
            self._normalize = normalizing_function(self.normalizer) if self.normalizer else batch.normalize
        normalize, text = self._normalize or str, batch.text.data
        stretches = [str(text[start:stop], "utf-8") for start, stop in holes.tolist()]
        results = {stretch: normalize(stretch).encode() for stretch in set(stretches)}
        fillings, offsets = packed([results[stretch] for stretch in stretches])
        _checked_size(int(offsets[-1]))
        return fillings, np.stack([offsets[:-1], offsets[1:]], axis=1).astype(np.int32)


def normalizing_function(normalizer: dict) -> Callable[[str], str]:
    """`tokenizers`' own normalizer, without the cost of loading a vocabulary."""
    from tokenizers import Tokenizer

    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_str(json.dumps({"normalizer": normalizer, "model": model})).normalizer.normalize_str


@dataclass
class NormalizeAsSentencePiece:
    shortcuts: np.ndarray
    rules: np.ndarray
    spellings: np.ndarray
    protected: np.ndarray
    adds_prefix: bool
    adds_suffix: bool
    squeezes: bool
    escapes: bool

    def __call__(self, batch: Batch) -> None:
        rules = (self.shortcuts, self.rules, len(self.rules), self.spellings, len(self.spellings) - PADDING)
        options = (self.adds_prefix, self.adds_suffix, self.squeezes, self.escapes)
        batch.rewrite(
            _normalize_as_sentencepiece, *rules, self.protected, len(self.protected) - 1, *options, extra=2
        )


Stage = SplitAtTokens | Scan | Strip | Rewrite | NormalizeAsSentencePiece
