"""From spans of text to a mask of tokens. A token is masked in if any of it lies in a span."""

import json
import unicodedata
from collections.abc import Sequence

import numpy as np

from indexed.text.chat.turns import Rendered
from indexed.text.tokenizer.base import Encoded
from indexed.text.tokenizer.serialized import SerializedTokenizer


def _token_bytes(backend_json: str) -> np.ndarray:
    """How many bytes of text each id of a byte-level vocabulary stands for."""
    saved = json.loads(backend_json)
    sizes = {value: len(token) for token, value in saved["model"]["vocab"].items()}
    sizes |= {token["id"]: len(token["content"].encode()) for token in saved["added_tokens"]}
    table = np.zeros(max(sizes) + 1, np.int64)
    table[list(sizes)] = list(sizes.values())
    return table


def _byte_places(text: str, places: list[int]) -> list[int]:
    if text.isascii():
        return places
    found, position = [], 0
    for start, end in zip([0, *places], places, strict=False):
        found.append(position := position + len(text[start:end].encode()))
    return found


class MaskMaker:
    def __init__(self, tokenizer: SerializedTokenizer, *, byte_level: bool) -> None:
        self._tokenizer = tokenizer
        self._sizes = _token_bytes(tokenizer.json) if byte_level else None

    def __call__(self, rendered: Sequence[Rendered], batch: Encoded, *, extra: int = 0) -> np.ndarray:
        """Each row of `batch` ends in `extra` ids that are not from its text."""
        mask = np.zeros(len(batch.ids), np.uint8)
        edges = [0, *np.cumsum(batch.lengths).tolist()]
        for (text, spans), first, stop in zip(rendered, edges, edges[1:], strict=False):
            starts, ends, places = self._extents(
                text, batch.ids[first : stop - extra], [at for span in spans for at in span]
            )
            for low, high in zip(
                ends.searchsorted(places[::2], "right"), starts.searchsorted(places[1::2]), strict=True
            ):
                mask[first + low : first + high] = 1
        return mask

    def _extents(
        self, text: str, ids: np.ndarray, places: list[int]
    ) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Where each token starts and ends, and `places`, all in one unit."""
        if self._sizes is not None and unicodedata.is_normalized("NFC", text):
            sizes = self._sizes.take(ids)
            ends = sizes.cumsum()
            *in_bytes, total = _byte_places(text, [*places, len(text)])
            # Otherwise the tokenizer has dropped or swallowed some of the text.
            if len(ends) and ends[-1] == total:
                return ends - sizes, ends, in_bytes
        offsets = np.array(self._tokenizer.offsets(text), np.int64).reshape(-1, 2)
        starts, ends = offsets.T
        # A role's token may swallow the white space with which the assistant starts.
        for token in ends.searchsorted(places[::2], "right").tolist():
            spelling = text[starts[token] : ends[token]].rstrip() if token < len(ends) else ""
            if spelling.lstrip() in self._tokenizer.special_strings:
                ends[token] = starts[token] + len(spelling)
        return starts, ends, places
