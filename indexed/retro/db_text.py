"""From many chunks of tokens to their texts at once."""

import json
from itertools import pairwise

import numpy as np

from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.serialized import SerializedTokenizer

# Byte-level BPE spells a printable byte as itself, and the others, in order, as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100))
_ALPHABET = frozenset(map(chr, [*_PRINTABLE, *_BYTE_OF]))


class ChunkDecoder:
    """`tokenizer.decode` for each chunk. Byte-level tokens are looked up in a table, which is far faster."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spellings = _byte_spellings(tokenizer)
        self._table = np.array([spellings.get(at, b"") for at in range(tokenizer.vocab_size)], object)
        self._sizes = np.fromiter(map(len, self._table), np.int64, len(self._table))

    def decode(self, tokens: np.ndarray, lengths: np.ndarray | None = None) -> list[str]:
        """The text of each row of `tokens`, or of its first `lengths` tokens."""
        if lengths is None:
            lengths = np.full(len(tokens), tokens.shape[1])
        ids = tokens[np.arange(tokens.shape[1]) < lengths[:, None]]
        in_range = ids.size and ids.min() >= 0 and ids.max() < len(self._table)
        if not in_range or not (sizes := self._sizes[ids]).all():
            rows = zip(tokens.tolist(), lengths.tolist(), strict=True)
            return [self._tokenizer.decode(row[:length]) for row, length in rows]
        joined = b"".join(self._table[ids].tolist())
        edges = np.r_[0, np.cumsum(sizes)][np.r_[0, np.cumsum(lengths, dtype=np.int64)]]
        return [joined[start:end].decode(errors="replace") for start, end in pairwise(edges.tolist())]


def _byte_spellings(tokenizer: Tokenizer) -> dict[int, bytes]:
    """Each id's bytes, if a text is nothing but those in a row. Else empty."""
    backend = tokenizer.backend() if isinstance(tokenizer, SerializedTokenizer) else None
    if backend is None:
        return {}
    description = json.loads(backend.json)
    if (description["decoder"] or {}).get("type") != "ByteLevel" or description["model"]["type"] != "BPE":
        return {}
    spellings = {
        number: token.translate(_BYTE_OF).encode("latin-1")
        for token, number in description["model"]["vocab"].items()
        if _ALPHABET.issuperset(token)
    }
    for added in description["added_tokens"]:
        spellings.pop(added["id"], None)
        if (text := tokenizer.decode([added["id"]])).isascii():
            spellings[added["id"]] = text.encode()
    return spellings
