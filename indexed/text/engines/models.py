"""A vocabulary as the kernels read it, and the last step: from words to ids."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from indexed.errors import InputError
from indexed.native import NativeKernel
from indexed.text import kernels
from indexed.text.engines.stages import CODE_POINTS, Batch, Buffers, Unsupported, build_trie, packed
from indexed.text.tokenizer.base import Encoded
from indexed.text.utf8 import Utf8Texts

# 64 MB, which holds the different words of about 200 MB of mixed text.
CACHE_SLOTS = 1 << 21
CACHE_OVERFLOW = 12 << 20
# BPE and Unigram need 32 bytes for each byte of a word.
LONGEST_WORD_BYTES = 1 << 22

_fill_pairs, _fill_joined = (
    NativeKernel("indexed.text.kernels.primitives", name) for name in ("fill_pairs", "fill_joined")
)
_cut_between_pieces = NativeKernel("indexed.text.kernels.splitting", "cut_between_pieces")
_encode_words = NativeKernel("indexed.text.kernels.words", "encode_words")

Merge = tuple[int, int, int, int]  # Left symbol, right symbol, rank and result.


class Unknowns(NamedTuple):
    """What becomes of a character that the vocabulary lacks."""

    id: int
    fuse: bool = True  # A run of them is one token.
    byte_ids: Sequence[int] | None = None  # Or each is spelled in these.


class Arithmetic(NamedTuple):
    """How a Unigram reference adds up its scores."""

    rounding: int = kernels.DOUBLE
    reset_threshold: float = float("inf")  # A total beyond this starts again from 0.


class WordCache:
    def __init__(self) -> None:
        # Zeroed pages cost nothing until they are used. A slot must not straddle two cache lines.
        memory = np.zeros(4 * CACHE_SLOTS + 8, np.int64)
        self.slots = memory[-memory.__array_interface__["data"][0] % 64 // 8 :][: 4 * CACHE_SLOTS]
        self.overflow = np.empty(CACHE_OVERFLOW, np.int32)
        self.usage = np.zeros(3, np.int64)
        self.usage[kernels.OVERFLOW_SIZE] = CACHE_OVERFLOW


@dataclass
class Model:
    """A table that its kind of model does not use has one entry."""

    settings: np.ndarray
    symbols: np.ndarray = field(default_factory=partial(np.zeros, 1, np.int32))
    byte_ids: np.ndarray = field(default_factory=partial(np.zeros, 1, np.int32))
    trie: np.ndarray = field(default_factory=partial(np.zeros, 1, np.int64))
    pairs: np.ndarray = field(default_factory=partial(np.zeros, 1, np.int64))
    scores: np.ndarray = field(default_factory=partial(np.zeros, 1, np.float64))
    # For a model whose words may be whole texts: where those can be cut. See `cut_between_pieces`.
    joined: np.ndarray | None = None
    unknown: np.ndarray | None = None

    def encode(self, batch: Batch, cache: WordCache) -> Encoded:
        """The ids lie in one of the batch's buffers."""
        groups = batch.rows
        rows = np.arange(len(groups))
        if self.joined is not None:
            rows, groups = batch.rows, batch.divide(_cut_between_pieces, self.joined, self.unknown)
        out = batch.buffers.get("ids", batch.size + len(batch.spans) + 16, np.int32)
        made = np.zeros(len(groups), np.int64)
        tables = (self.settings, self.symbols, self.byte_ids, self.trie, self.pairs, self.scores)
        remembered = (cache.slots, len(cache.slots) // 4 - 1, cache.overflow, cache.usage)
        room = kernels.LANES * kernels.LANE_ROOM
        keys = batch.buffers.get("keys", room, np.int32)
        sizes = {
            "block": 3 * kernels.WORDS_IN_BLOCK,
            "doubts": kernels.WORDS_IN_BLOCK,
            "lanes": 3 * kernels.LANES,
        }
        lists = [batch.buffers.get(name, size, np.int64) for name, size in sizes.items()]
        while True:
            work = batch.buffers.get("work", 4 * room, np.int32)
            # A model needs either the tree or the totals, so they share their memory.
            tree = batch.buffers.get("tree", 2 * room, np.int64)
            scratch = (work, room, keys, tree, tree.view(np.float64), *lists)
            count = _encode_words(
                batch.text, batch.spans, groups, len(groups) - 1, out, made, *tables, *remembered, *scratch
            )
            if count >= 0:
                return Encoded(out[:count], np.diff(made[rows]))
            room = 1 + int((batch.spans[:, 1] - batch.spans[:, 0]).max())
            if room > LONGEST_WORD_BYTES + 1:
                raise InputError(
                    f"a word of {room - 1:,} bytes, inside which this tokenizer never splits; "
                    f"the limit is {LONGEST_WORD_BYTES:,}"
                )

    def _not_reached_by_merges(self, vocabulary: Mapping[bytes, int]) -> dict[bytes, int]:
        """Only these few tokens need to be looked up whole, which is slow among all of them."""
        spellings, ids = list(filter(None, vocabulary)), [n for token, n in vocabulary.items() if token]
        merged = self.encode(Batch.of(Utf8Texts(*packed(spellings)), Buffers()), WordCache())
        is_reached = merged.lengths == 1
        is_reached[is_reached] = (
            merged.ids[np.cumsum(merged.lengths)[is_reached] - 1] == np.array(ids)[is_reached]
        )
        return {spellings[row]: ids[row] for row in np.flatnonzero(~is_reached).tolist()}

    def _set_trie(self, vocabulary: Mapping[bytes, int], prefix: bytes = b"") -> None:
        self.trie, self.settings[kernels.CONTINUATION] = build_trie(vocabulary, prefix=prefix)
        self.settings[kernels.TRIE_MASK] = len(self.trie) - 1

    def _set_merges(self, merges: Iterable[Merge]) -> None:
        rows = np.array(list(merges), np.int64).reshape(-1, 4)
        if rows[:, 2].max(initial=0) >= (1 << kernels.RANK_BITS) - 1:
            raise Unsupported("its vocabulary is too large")
        for bits in range(max(4, (9 * len(rows) // 4).bit_length()), 26):
            self.pairs, self.settings[kernels.PAIR_MASK] = np.full(2 << bits, -1, np.int64), (1 << bits) - 1
            if _fill_pairs(self.pairs, (1 << bits) - 1, rows, len(rows)) != kernels.TOO_SMALL:
                return
        raise Unsupported("its vocabulary is too large")

    def _set_cuts(self, pieces: Collection[str], unknowns: Unknowns) -> None:
        """No piece can cross two characters that none holds side by side, so a text can be cut there."""
        self.settings[kernels.UNKNOWN_ID], self.settings[kernels.FUSES_UNKNOWNS] = unknowns.id, unknowns.fuse
        self.unknown = np.zeros(CODE_POINTS, np.uint8)
        if unknowns.byte_ids is not None:
            self.settings[kernels.FALLS_BACK_TO_BYTES] = 1
            self.byte_ids = np.array(unknowns.byte_ids, np.int32)
        elif unknowns.fuse:
            self.unknown[:] = 1
            self.unknown[[ord(piece) for piece in pieces if len(piece) == 1]] = 0
        codes = np.frombuffer("".join(pieces).encode("utf-32-le"), np.int32)
        characters = np.insert(codes, np.cumsum([len(piece) for piece in pieces], dtype=np.int64), -1)
        self.joined = np.zeros(128 * 128 + (1 << kernels.PAIR_HASH_BITS), np.uint8)
        self.joined[: 128 * 128] = np.outer(self.unknown[:128], self.unknown[:128]).ravel()
        _fill_joined(self.joined, characters, len(characters))

    @classmethod
    def _of_kind(cls, kind: int, first_unknown_symbol: int) -> "Model":
        _check_symbol(first_unknown_symbol)
        settings = np.zeros(kernels.SETTINGS, np.int64)
        settings[kernels.KIND], settings[kernels.FIRST_UNKNOWN_SYMBOL] = kind, first_unknown_symbol
        return cls(settings)

    @classmethod
    def byte_bpe(
        cls,
        vocabulary: Mapping[bytes, int],
        merges: Iterable[Merge],
        *,
        id_limit: int,
        takes_whole_words: bool,
    ) -> "Model":
        """A byte that the vocabulary lacks is left out, as `tokenizers` does."""
        model = cls._of_kind(kernels.BYTE_BPE, id_limit)
        model.symbols = np.array([vocabulary.get(bytes([byte]), -1) for byte in range(256)], np.int32)
        model._set_merges(merges)
        if takes_whole_words and (exceptions := model._not_reached_by_merges(vocabulary)):
            model.settings[kernels.TAKES_WHOLE_WORDS] = 1
            model._set_trie(exceptions)
        return model

    @classmethod
    def character_bpe(
        cls,
        vocabulary: Mapping[str, int],
        merges: Iterable[Merge],
        unknowns: Unknowns,
        *,
        id_limit: int,
        parts: Mapping[str, int],
    ) -> "Model":
        """`parts` numbers, above `id_limit`, the characters that can merge although they are no pieces."""
        model = cls._of_kind(kernels.CHARACTER_BPE, id_limit)
        _check_symbol(max(parts.values(), default=0))
        singles = {
            ord(piece): symbol for piece, symbol in (*vocabulary.items(), *parts.items()) if len(piece) == 1
        }
        model.symbols = np.full(CODE_POINTS, id_limit, np.int32)
        model.symbols[list(singles)] = list(singles.values())
        model._set_merges(merges)
        model._set_cuts(vocabulary, unknowns)
        return model

    @classmethod
    def unigram(
        cls,
        vocabulary: Mapping[str, int],
        scores: Sequence[float],
        unknown_score: float,
        unknowns: Unknowns,
        arithmetic: Arithmetic,
    ) -> "Model":
        model = cls._of_kind(kernels.UNIGRAM, len(scores))
        largest = max(abs(unknown_score), *(abs(scores[piece]) for piece in vocabulary.values()))
        if not largest < 1e30:
            raise Unsupported("its scores are not all finite")
        model.scores = np.array([unknown_score, largest, arithmetic.reset_threshold, *scores], np.float64)
        model.settings[kernels.ROUNDING] = arithmetic.rounding
        model._set_trie({piece.encode(): number for piece, number in vocabulary.items()})
        model._set_cuts(vocabulary, unknowns)
        return model

    @classmethod
    def wordpiece(
        cls, vocabulary: Mapping[str, int], *, unknown_id: int, prefix: str, longest_word: int
    ) -> "Model":
        model = cls._of_kind(kernels.WORDPIECE, 0)
        model.settings[kernels.UNKNOWN_ID], model.settings[kernels.LONGEST_WORD] = (
            unknown_id,
            min(longest_word, 2**62),
        )
        model._set_trie({piece.encode(): number for piece, number in vocabulary.items()}, prefix.encode())
        return model


def _check_symbol(symbol: int) -> None:
    if (symbol + 1) >> kernels.SYMBOL_BITS:
        raise Unsupported("its vocabulary is too large")


def merges_by_spelling(symbols: Mapping, ranks: Mapping) -> Iterator[Merge]:
    """For a model with no list of merges: any two symbols merge if together they spell one in `ranks`."""
    for spelling, rank in ranks.items():
        for cut in range(1, len(spelling)):
            if (left := symbols.get(spelling[:cut])) is not None and (
                right := symbols.get(spelling[cut:])
            ) is not None:
                yield left, right, rank, symbols[spelling]
