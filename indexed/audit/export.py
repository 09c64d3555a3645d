"""Documents as the records from which `indexed preprocess` would make them again."""

from collections.abc import Sequence

import numpy as np

from indexed.audit.decoding import visible_text
from indexed.audit.documents import StoredSequence
from indexed.errors import InputError
from indexed.format.dtypes import MEGATRON_CODES
from indexed.text.engines import choose_engine
from indexed.text.tokenizer.base import Tokenizer


def spelled_ids(ids: np.ndarray) -> str:
    return " ".join(ids.astype(str).tolist())


class IdExport:
    """Every id, as the text that NullTokenizer reads."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._largest = dtype, 0

    def texts(self, document: Sequence[StoredSequence]) -> tuple[list[str], bool]:
        """A text for each sequence, and whether they give the same ids again."""
        rows = [sequence.ids for sequence in document]
        self._largest = max([self._largest, *(int(ids.max(initial=0)) for ids in rows)])
        return list(map(spelled_ids, rows)), all(len(ids) and ids.min() >= 0 for ids in rows)

    def flags(self) -> str:
        """What preprocessing needs in order to read the texts so far."""
        dtype = f" --dtype {self._dtype}" if self._dtype in MEGATRON_CODES else ""
        return f"--tokenizer-type NullTokenizer --vocab-size {self._largest + 1}{dtype}"


class TextExport:
    """Text without what preprocessing adds: the appended EOD, and a BOS or the like around each sequence.

    With `append_eod=None`, the first document that has tokens settles it.
    """

    def __init__(self, tokenizer: Tokenizer, *, append_eod: bool | None) -> None:
        self._tokenizer, self._append_eod = tokenizer, append_eod
        self._encoder = choose_engine(tokenizer).start()

    def texts(self, document: Sequence[StoredSequence]) -> tuple[list[str], bool]:
        """A text for each sequence, and whether they give the same ids again."""
        rows = [sequence.ids for sequence in document]
        if not any(map(len, rows)):
            return [], not rows
        ending = [*self._tokenizer.trailing_ids, self._tokenizer.eod]
        has_eod = rows[-1][-len(ending) :].tolist() == ending
        if self._append_eod is None:
            self._append_eod = has_eod
        if self._append_eod and has_eod:
            rows[-1] = rows[-1][:-1]
        texts = [visible_text(self._tokenizer, self._unframed(ids)) for ids in rows]
        return texts, (has_eod or not self._append_eod) and self._gives(texts, rows)

    def flags(self) -> str:
        return f"the same tokenizer, {'and' if self._append_eod else 'without'} --append-eod"

    def _unframed(self, ids: np.ndarray) -> np.ndarray:
        leading, trailing = self._tokenizer.leading_ids, self._tokenizer.trailing_ids
        if tuple(ids[: len(leading)]) == leading:
            ids = ids[len(leading) :]
        return ids[: -len(trailing)] if trailing and tuple(ids[-len(trailing) :]) == trailing else ids

    def _gives(self, texts: list[str], rows: list[np.ndarray]) -> bool:
        try:
            found = self._encoder.encode(texts)
        except InputError:
            return False
        lengths = list(map(len, rows))
        # Preprocessing drops a text that has no ids.
        is_aligned = all(lengths) and found.lengths.tolist() == lengths
        return is_aligned and np.array_equal(found.ids, np.concatenate(rows))
