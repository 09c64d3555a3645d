"""The bytes that each token stands for in running text."""

import re
from collections.abc import Iterable

import numpy as np

from indexed.errors import OptionError
from indexed.storage.cache import remembered
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.byte_level import spelled_bytes
from indexed.version import __version__

# No UTF-8 text has this byte, so a token that is spelled with it matches no phrase.
NO_TEXT = b"\xff"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_UNKNOWN = re.compile("<unk>|\\[UNK]|\u2047".encode())  # The last is SentencePiece's.


def _fragment(spelling: str) -> bytes:
    """A token that holds part of a character, which decoding would replace."""
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    try:
        return spelled_bytes(spelling)
    except UnicodeEncodeError:  # tiktoken's, or a real replacement character.
        return spelling.replace("\u2581", " ").encode(errors="surrogateescape")


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        description = [__version__, tokenizer.identity()]
        self._spellings = list(map(bytes.fromhex, remembered("token-bytes", description, self._decode_each)))

    def _decode_each(self) -> list[str]:
        tokenizer, vocabulary = self._tokenizer, self._tokenizer.vocabulary()
        # At the start of a text, decoders drop a token's space or keep its "##". So another goes first.
        lead = self._plain_ids("1")[-1:]
        skipped = len(tokenizer.decode(lead))
        spellings = [""] * (max(vocabulary.values()) + 1)
        for spelling, value in vocabulary.items():
            text = tokenizer.decode([*lead, value])[skipped:]
            spellings[value] = (_fragment(spelling) if "\ufffd" in text else text.encode()).hex()
        return spellings

    def _plain_ids(self, text: str) -> list[int]:
        tokenizer, ids = self._tokenizer, self._tokenizer.encode(text)
        return ids[len(tokenizer.leading_ids) : len(ids) - len(tokenizer.trailing_ids)]

    def spell(self, ids: Iterable[int]) -> bytes:
        return b"".join(self._spellings[value] for value in ids)

    def as_stored(self, phrase: str) -> bytes:
        """The phrase after what the tokenizer does to any text, such as lowering its case."""
        stored = self.spell(self._plain_ids(phrase))
        if _UNKNOWN.search(stored) and not _UNKNOWN.search(phrase.encode()):
            raise OptionError(
                f"{self._tokenizer.name} has no tokens for part of {phrase!r}, so the data cannot tell it "
                "from other unknown text: search for the words beside it"
            )
        return phrase.encode() if phrase.encode() in stored else stored.strip(b" ")

    def table(self, phrase: bytes) -> tuple[np.ndarray, np.ndarray]:
        """All spellings end to end, and their edges. The last stands for every id beyond the vocabulary.

        A special token counts only if the phrase spells it out: "text" is not found in <|endoftext|>.
        """
        tokenizer, spellings = self._tokenizer, [*self._spellings, b""]
        for value in {
            getattr(tokenizer, role) for role in ("eod", "bos", "eos", "pad", "cls", "sep", "mask")
        }:
            if value in range(len(spellings)) and spellings[value].strip() not in phrase:
                spellings[value] = b""
        spellings = [spelling or NO_TEXT for spelling in spellings]
        return np.frombuffer(b"".join(spellings), np.uint8), np.cumsum([0, *map(len, spellings)])
