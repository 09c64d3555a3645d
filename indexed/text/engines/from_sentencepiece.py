"""Translates a SentencePiece model file into a program."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from indexed.text import kernels
from indexed.text.engines.models import Arithmetic, Model, Unknowns, merges_by_spelling
from indexed.text.engines.program import Program
from indexed.text.engines.stages import (
    NormalizeAsSentencePiece,
    SplitAtTokens,
    Stage,
    Token,
    Unsupported,
    build_trie,
)
from indexed.text.tokenizer.base import PiecesBackend
from indexed.text.tokenizer.reference import installed

# The numbers of fields, and of their values, in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_SPELLING, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_IS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_RULES, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)

_SPACE_SYMBOL = "▁"
_UNKNOWN_PENALTY = np.float32(10)
_MOST_NESTED_SYMBOLS = 64  # The library overlooks any longer ones that start at the same place.
_NO_RULES = b"\xff\0\0\0"  # A trie that no byte of UTF-8 enters. One of zeros would follow a run of NULs.


class _Piece(NamedTuple):
    spelling: str
    score: float
    type: int


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The fields of a protobuf message. Reading these few spares users the library."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 not in (0, 1, 2, 5):
            raise Unsupported("its model file has a field of an unknown kind")
        value, at = _varint(data, at) if tag & 7 in (0, 2) else (8 if tag & 7 == 1 else 4, at)
        yield tag >> 3, data[at : at + value] if tag & 7 else value
        at += value if tag & 7 else 0


def _piece(message: bytes) -> _Piece:
    found = dict(_fields(message))
    (score,) = struct.unpack("<f", found.get(_SCORE, bytes(4)))
    try:
        return _Piece(found.get(_SPELLING, b"").decode(), score, found.get(_TYPE, _NORMAL))
    except UnicodeDecodeError:
        raise Unsupported("one of its pieces is not UTF-8") from None


def translate(backend: PiecesBackend) -> Program:
    messages = defaultdict(list)
    for number, message in _fields(backend.model):
        messages[number].append(message)
    pieces = list(map(_piece, messages[_PIECES]))
    _check(pieces)
    trainer, normalizer = (dict(_fields(b"".join(messages[number]))) for number in (_TRAINER, _NORMALIZER))
    normalizing = _normalizing(normalizer, bool(trainer.get(_SPACE_IS_SUFFIX)), pieces)
    stages: list[Stage] = [normalizing]
    if backend.specials:
        tokens = [Token(spelling.encode(), number) for spelling, number in backend.specials.items()]
        stages.insert(0, splitting := SplitAtTokens.of(tokens, longest_wins=False))
        splitting.most_in_a_text = 1 if backend.trims_between_specials else 0

    vocabulary = _reachable(pieces, normalizing.escapes)
    byte_ids = None
    if trainer.get(_BYTE_FALLBACK):
        if normalizing.escapes and " " not in vocabulary:
            raise Unsupported(f"it has no piece {_SPACE_SYMBOL}")
        spelled = {piece.spelling: number for number, piece in enumerate(pieces) if piece.type == _BYTE}
        byte_ids = [spelled[f"<0x{byte:02X}>"] for byte in range(256)]
    unknowns = Unknowns(
        next((n for n, piece in enumerate(pieces) if piece.type == _UNKNOWN), 0), byte_ids=byte_ids
    )

    kind = trainer.get(_MODEL_TYPE, _UNIGRAM)
    if kind == _UNIGRAM:
        return Program(stages, _unigram(pieces, vocabulary, unknowns))
    if kind != _BPE:
        raise Unsupported("it is a SentencePiece model of whole words or of single characters")
    if any(piece.type == _UNUSED for piece in pieces):
        raise Unsupported("its BPE model has pieces that are marked as unused")
    # BPE finds the user-defined symbols first, and never merges them with anything.
    if frozen := [
        Token(text.encode(), n) for text, n in vocabulary.items() if pieces[n].type == _USER_DEFINED
    ]:
        stages.append(SplitAtTokens.of(frozen))
    return Program(stages, _bpe(pieces, vocabulary, unknowns))


def _is_old() -> bool:
    return [*map(int, re.findall(r"\d+", installed("sentencepiece")))] < [0, 2, 2]


def _check(pieces: list[_Piece]) -> None:
    if any(piece.type in (_CONTROL, _UNKNOWN) and len(piece.spelling) == 1 for piece in pieces):
        raise Unsupported("one of its control symbols is a single character")
    if len({piece.spelling for piece in pieces}) < len(pieces):
        raise Unsupported("two of its pieces are spelled alike")
    if not all(math.isfinite(piece.score) for piece in pieces):
        raise Unsupported("its scores are not all finite")
    symbols = {piece.spelling for piece in pieces if piece.type == _USER_DEFINED}
    for symbol in symbols:
        if sum(symbol[: end + 1] in symbols for end in range(len(symbol))) > _MOST_NESTED_SYMBOLS:
            raise Unsupported("too many of its user-defined symbols start with one another")


def _reachable(pieces: list[_Piece], escapes: bool) -> dict[str, int]:
    """The pieces that a text can be cut into, spelled as the normalizing kernel writes them."""
    usable = {piece.spelling: n for n, piece in enumerate(pieces) if piece.type in (_NORMAL, _USER_DEFINED)}
    if not escapes:
        return usable
    return {text.replace(_SPACE_SYMBOL, " "): number for text, number in usable.items() if " " not in text}


def _bpe(pieces: list[_Piece], vocabulary: dict[str, int], unknowns: Unknowns) -> Model:
    normal = {text: number for text, number in vocabulary.items() if pieces[number].type == _NORMAL}
    missing = sorted(set("".join(normal)) - normal.keys())
    parts = {character: symbol for symbol, character in enumerate(missing, len(pieces) + 1)}
    # Since version 0.2.2, a score of 0 comes before one of -0, which the trainer gives its first piece.
    zero_has_sign = not _is_old()
    priorities = {
        text: (pieces[number].score, zero_has_sign and math.copysign(1, pieces[number].score) > 0)
        for text, number in normal.items()
    }
    rank_of = {each: rank for rank, each in enumerate(sorted(set(priorities.values()), reverse=True))}
    merges = merges_by_spelling(normal | parts, {text: rank_of[each] for text, each in priorities.items()})
    return Model.character_bpe(normal, merges, unknowns, id_limit=len(pieces), parts=parts)


def _unigram(pieces: list[_Piece], vocabulary: dict[str, int], unknowns: Unknowns) -> Model:
    """Which of two nearly equal paths wins depends on the rounding, and version 0.2.2 changed that."""
    is_old = _is_old()
    normal = np.array([piece.score for piece in pieces if piece.type == _NORMAL], np.float32)
    limits = np.finfo(np.float32)
    highest, lowest = normal.max(initial=limits.tiny), normal.min(initial=limits.max)

    def score(piece: _Piece) -> float:
        size = len(piece.spelling.encode())
        if piece.type != _USER_DEFINED:
            return piece.score
        return float(np.float32(size) * highest) - 0.1 if is_old else float(np.float32(0.1 * (size - 1)))

    arithmetic = (
        Arithmetic(kernels.MIXED) if is_old else Arithmetic(kernels.SINGLE, reset_threshold=100_000.0)
    )
    return Model.unigram(
        vocabulary, list(map(score, pieces)), float(lowest - _UNKNOWN_PENALTY), unknowns, arithmetic
    )


def _normalizing(
    spec: dict[int, Any], space_is_suffix: bool, pieces: list[_Piece]
) -> NormalizeAsSentencePiece:
    blob = spec.get(_RULES, b"")
    size = int.from_bytes(blob[:4], "little")
    rules = np.frombuffer(blob[4 : 4 + size] or _NO_RULES, "<i4")
    spellings = blob[4 + size :] + bytes(kernels.PADDING)
    protected = [piece.spelling.encode() for piece in pieces if piece.type == _USER_DEFINED]
    shortcuts = _shortcuts(rules.view("<u4").tolist(), spellings)
    for symbol in protected:
        shortcuts[symbol[1] if len(symbol) > 1 else slice(None), symbol[0]] = 0
    adds_space = bool(spec.get(_DUMMY_PREFIX, True))
    return NormalizeAsSentencePiece(
        shortcuts,
        rules,
        np.frombuffer(spellings, np.uint8),
        build_trie(dict.fromkeys(protected, 0))[0],
        adds_prefix=adds_space and not space_is_suffix,
        adds_suffix=adds_space and space_is_suffix,
        squeezes=bool(spec.get(_REMOVE_EXTRA_SPACES, True)),
        escapes=bool(spec.get(_ESCAPE_SPACES, True)),
    )


def _shortcuts(units: list[int], spellings: bytes) -> np.ndarray:
    """By the next byte and an ASCII one: the one byte that it becomes, or 0 if the rules must be searched."""

    def children(node: int) -> int:
        return node ^ (units[node] >> 10) << ((units[node] & 512) >> 6)

    def child(node: int, byte: int) -> int | None:
        found = children(node) ^ byte
        return found if found < len(units) and units[found] & 0x800000FF == byte else None

    shortcuts = np.zeros((256, 256), np.uint8)
    for byte in range(1, 128):
        result, node = bytes([byte]), child(0, byte)
        if node is not None and units[node] & 256:
            place = units[children(node)] & 0x7FFFFFFF
            result = spellings[place : spellings.index(0, place)]
        if len(result) == 1:
            shortcuts[:, byte] = result[0]
            shortcuts[[] if node is None else [n for n in range(256) if child(node, n) is not None], byte] = 0
    return shortcuts
