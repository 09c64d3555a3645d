"""The accelerator libraries behind one interface. Each gives a text's own ids, with no BOS or EOS."""

import mmap
import platform
import re
import tempfile
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from indexed.text.engines.structures import BYTE_LEVEL_CUT, WORDPIECE_CUT, Structure
from indexed.text.tokenizer.base import Encoded

Encode = Callable[[Sequence[str]], Encoded]

WORD_CACHE_BYTES = 140 << 20


class Accelerator(ABC):
    tested_version: str
    cut: re.Pattern[str]  # Where a text may be cut,
    piece_characters: int  # and after how many characters.

    @abstractmethod
    def __init__(self, structure: Structure) -> None: ...

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Encoded: ...

    def too_long(self, texts: Sequence[str]) -> set[int]:
        """The texts that this library may get wrong for their length alone."""
        return set()

    def character_judges(self, reference: Encode) -> tuple[Encode, Encode]:
        """This library and the reference, set up to show how each treats a character."""
        return self.encode, reference

    def describe_judges(self) -> Any:
        """All that the judges depend on, if their verdicts are worth keeping across jobs."""
        return None


class Gigatoken(Accelerator):
    tested_version = "0.10.0"
    cut = BYTE_LEVEL_CUT
    piece_characters = 1 << 16

    def __init__(self, structure: Structure) -> None:
        from tokenizers.pre_tokenizers import ByteLevel

        vocab = structure.model["vocab"]
        alphabet = sorted(ByteLevel.alphabet())
        # gigatoken wants a token for every byte. The screen keeps texts that would use these fillers away.
        absent = [byte for byte in alphabet if byte not in vocab]

        def filled(model: dict[str, Any], added: list[dict[str, Any]]) -> bytes:
            free = 1 + max([*model["vocab"].values(), *(token["id"] for token in added)])
            fillers = {byte: free + offset for offset, byte in enumerate(absent)}
            return structure.to_json({**model, "vocab": model["vocab"] | fillers}, added)

        revealing = _revealing_model([byte for byte in alphabet if byte in vocab])
        self._revealing_json = filled(revealing, []), structure.to_json(revealing, [])
        self._json = filled(structure.model, structure.added)
        self._encode = _load_gigatoken(self._json)
        self._encode([""])  # The first call imports a library, which is no part of the word cache.
        self._fed = 0
        self._ceiling = self._usual_ceiling = self._memory() + WORD_CACHE_BYTES

    def encode(self, texts: Sequence[str]) -> Encoded:
        if self._memory() > self._ceiling:
            self._forget_words()
        # While something else holds the memory, such as a huge text, reloading every time would not help.
        self._ceiling = max(self._usual_ceiling, min(self._ceiling, self._memory() + WORD_CACHE_BYTES // 4))
        self._fed += sum(map(len, texts))
        return self._encode(texts)

    def character_judges(self, reference: Encode) -> tuple[Encode, Encode]:
        from tokenizers import Tokenizer

        ours, theirs = self._revealing_json
        twin = Tokenizer.from_buffer(theirs)

        def encode(texts: Sequence[str]) -> Encoded:
            return Encoded.from_lists([row.ids for row in twin.encode_batch_fast(list(texts))])

        return _load_gigatoken(ours), encode

    def describe_judges(self) -> Any:
        import tokenizers

        return [
            self.tested_version,
            tokenizers.__version__,
            platform.machine(),
            self._revealing_json[1].decode(),
        ]

    def _forget_words(self) -> None:
        """The library has no call that bounds its word cache, so start it afresh."""
        del self._encode
        self._encode = _load_gigatoken(self._json)
        self._fed = 0
        self._ceiling = self._memory() + WORD_CACHE_BYTES // 4

    def _memory(self) -> int:
        """Resident bytes. Where the system does not tell, the text seen so far stands in."""
        with suppress(OSError):
            return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return 4 * self._fed


def _load_gigatoken(json: bytes) -> Encode:
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(json)

    def encode(texts: Sequence[str]) -> Encoded:
        rows = tokenizer.encode_batch(list(texts), parallel=False).layout
        return Encoded(rows.content.data, np.diff(rows.offsets.data))

    return encode


def _revealing_model(alphabet: list[str]) -> dict[str, Any]:
    """A BPE model in which a letter, a digit, a mark and a tab merge with whichever byte follows.

    Its ids show where words were split. A real vocabulary hides most splits beside a rare character.
    """
    merges = [(first, byte) for first in "a1!ĉ" if first in alphabet for byte in alphabet]
    tokens = alphabet + [first + second for first, second in merges]
    return {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


class Tokie(Accelerator):
    tested_version = "0.1.4"
    cut = WORDPIECE_CUT
    piece_characters = 8000
    # From this size on, tokie shares a text among threads, and may split it inside a word or a character.
    _THREADED_BYTES = 1 << 16

    def __init__(self, structure: Structure) -> None:
        import tokie

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_bytes(structure.to_json(structure.model, structure.added))
            self._tokenizer = tokie.Tokenizer.from_json(str(path))

    def too_long(self, texts: Sequence[str]) -> set[int]:
        limit = self._THREADED_BYTES
        if 4 * max(map(len, texts), default=0) < limit:
            return set()
        return {
            row for row, text in enumerate(texts) if 4 * len(text) >= limit and len(text.encode()) >= limit
        }

    def encode(self, texts: Sequence[str]) -> Encoded:
        ids, ends, encode = array("I"), [0], self._tokenizer.encode
        for text in texts:
            ids.fromlist(encode(text, False).ids)
            ends.append(len(ids))
        return Encoded(np.frombuffer(ids, np.uint32), np.diff(ends).astype(np.int64))


ACCELERATORS: dict[str, type[Accelerator]] = {"gigatoken": Gigatoken, "tokie": Tokie}
