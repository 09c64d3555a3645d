"""Tokenizers with no vocabulary file: the text's bytes, or the numbers written in it."""

import sys
from collections.abc import Sequence

import numpy as np

from indexed.errors import InputError
from indexed.text.tokenizer.base import Encoded
from indexed.text.tokenizer.reference import Reference, sentinels_in


class Bytes(Reference):
    """Ids 0 to 255 are UTF-8 bytes. Special tokens follow, and no text can produce them."""

    name = "bytes"
    library = "indexed"
    recipe = "bytes"

    def __init__(self, special_tokens: Sequence[str] = ()) -> None:
        tokens = dict.fromkeys(["<eod>", "<bos>", "<pad>", "<cls>", "<sep>", "<mask>", *special_tokens])
        self.appended = {token: value for value, token in enumerate(tokens, 256)}
        self.vocab_size = 256 + len(tokens)
        self.eod, self.bos, self.pad, self.cls, self.sep, self.mask = range(256, 262)
        self.eos = self.eod
        self.sentinels = sentinels_in(self.appended)

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        try:
            rows = [text.encode() for text in texts]
        except UnicodeEncodeError:
            return super().encode_batch(texts)
        ids = np.frombuffer(b"".join(rows), np.uint8).astype(np.uint16)  # Wide enough for the EOD.
        return Encoded(ids, np.fromiter(map(len, rows), np.int64, len(rows)))

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def _vocabulary(self) -> dict[str, int]:
        return {chr(value) if value < 128 else f"<0x{value:02X}>": value for value in range(256)}


class CharLevel(Bytes):
    """GPT-NeoX's variant: the bytes 0 and 1 double as EOD and padding, and half the ids are unused."""

    name = "CharLevelTokenizer"

    def __init__(self) -> None:
        self.appended = {f"<unused_{value}>": value for value in range(256, 512)}
        self.vocab_size, self.eod, self.pad = 512, 0, 1


class Numbers(Reference):
    """Texts that are already ids, with single spaces between them."""

    name = "NullTokenizer"
    library = "indexed"
    recipe = "numbers"
    longest_text_bytes = sys.maxsize  # Python raises an error when memory runs out.

    def __init__(self, size_without_eod: int) -> None:
        self.vocab_size = size_without_eod + 1
        self.eod = size_without_eod

    def _encode(self, text: str) -> list[int]:
        try:
            ids = list(map(int, text.split(" "))) if text else []
        except ValueError as error:
            raise InputError(f"NullTokenizer takes whole numbers between single spaces: {error}") from error
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            bad = min(ids) if min(ids) < 0 else max(ids)
            raise InputError(f"id {bad} is outside 0 to {self.vocab_size - 1}: check `vocab_size`")
        return ids

    def _decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def _vocabulary(self) -> dict[str, int]:
        return {str(value): value for value in range(self.vocab_size)}
