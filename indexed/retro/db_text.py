"""From many chunks of tokens to their texts, and to those texts' BERT lengths."""

from itertools import pairwise

import msgspec
import numpy as np

from indexed.text.engines import EngineChoice
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.byte_level import ALPHABET, spelled_bytes
from indexed.text.tokenizer.serialized import SerializedTokenizer


class ChunkDecoder:
    """`tokenizer.decode` for each chunk. Byte-level tokens are looked up in a table, which is far faster."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spellings = _byte_spellings(tokenizer)
        pieces = [spellings.get(at, b"") for at in range(tokenizer.vocab_size)]
        self._table = np.frombuffer(b"".join(pieces), np.uint8)
        self._sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        self._stops = np.cumsum(self._sizes)
        self.starts_with_space = np.array([piece.startswith(b" ") for piece in pieces])

    def decode(self, tokens: np.ndarray, lengths: np.ndarray | None = None) -> list[str]:
        """The text of each row of `tokens`, or of its first `lengths` tokens."""
        if lengths is None:
            lengths = np.full(len(tokens), tokens.shape[1])
        return self.decode_flat(tokens[np.arange(tokens.shape[1]) < lengths[:, None]], lengths)

    def spells(self, ids: np.ndarray) -> bool:
        """Whether the table has all of `ids`."""
        return bool(ids.size and ids.min() >= 0 and ids.max() < len(self._sizes) and self._sizes[ids].all())

    def decode_flat(self, ids: np.ndarray, lengths: np.ndarray) -> list[str]:
        """The texts of chunks that lie end to end."""
        ends = np.r_[0, np.cumsum(lengths, dtype=np.int64)]
        if not self.spells(ids):
            return [self._tokenizer.decode(ids[start:end].tolist()) for start, end in pairwise(ends.tolist())]
        sizes = self._sizes[ids]
        stops = np.cumsum(sizes)
        joined = self._table[np.repeat(self._stops[ids] - stops, sizes) + np.arange(stops[-1])].tobytes()
        edges = np.r_[0, stops][ends]
        return [joined[start:end].decode(errors="replace") for start, end in pairwise(edges.tolist())]


class BertLengths:
    """How many tokens a second tokenizer makes of each chunk's text, without CLS and SEP.

    WordPiece counts add up across spaces. So a token that is a whole word between spaces, as most
    are, is counted once and for all, and only the rest of a chunk is turned into text.
    """

    def __init__(self, decoder: ChunkDecoder, bert: EngineChoice) -> None:
        self._decoder, self._encoder = decoder, bert.start()
        self._frame = len(bert.tokenizer.leading_ids) + len(bert.tokenizer.trailing_ids)
        self._adds_up = bert.splits_at_spaces
        self._word_lengths = np.full(len(decoder.starts_with_space), -1)

    def count(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For chunks that lie end to end, none of them empty."""
        if not (self._adds_up and self._decoder.spells(ids)):
            return self._encoded(ids, lengths)
        starts = np.cumsum(lengths) - lengths
        opens = np.r_[self._decoder.starts_with_space[ids], True]
        opens[starts] = True
        alone = opens[:-1] & opens[1:]
        counts = self._word_lengths[ids] * alone
        if len(new := np.unique(ids[counts < 0])):
            self._word_lengths[new] = self._encoded(new, np.ones(len(new), np.int64))
            counts = self._word_lengths[ids] * alone
        rest = self._encoded(ids.compress(~alone), lengths - np.add.reduceat(alone, starts))
        return np.add.reduceat(counts, starts) + rest

    def _encoded(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._encoder.encode(self._decoder.decode_flat(ids, lengths)).lengths - self._frame


def _byte_spellings(tokenizer: Tokenizer) -> dict[int, bytes]:
    """Each id's bytes, if a text is nothing but those in a row. Else empty."""
    if not isinstance(tokenizer, SerializedTokenizer):
        return {}
    description = msgspec.json.decode(tokenizer.json)
    if (description["decoder"] or {}).get("type") != "ByteLevel" or description["model"]["type"] != "BPE":
        return {}
    spellings = {
        number: spelled_bytes(token)
        for token, number in description["model"]["vocab"].items()
        if ALPHABET.issuperset(token)
    }
    for added in description["added_tokens"]:
        spellings.pop(added["id"], None)
        if added["content"].isascii() and not (added["normalized"] and description["normalizer"]):
            spellings[added["id"]] = added["content"].encode()
    return spellings
