"""Shuffled windows over the joined sequences of a dataset, in the order of Megatron's GPT samples."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from indexed.errors import OptionError
from indexed.order.gpt import Documents, Epochs, build_indices, count_tokens, plan_epochs
from indexed.samples.base import whole_number
from indexed.samples.data import Data, DataLike, array_digest, cached_indices, open_data
from indexed.samples.gpt_reader import Batch, Indices, WindowReader
from indexed.storage.array_cache import Arrays
from indexed.storage.atomic import StrPath


def _chosen_sequences(data: Data, documents: Any) -> Documents:
    if documents is None:
        documents = range(len(data))
    chosen = documents if isinstance(documents, range) else np.array(documents)
    if isinstance(chosen, np.ndarray) and (
        chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu")
    ):
        raise OptionError(f"documents must be a range or a flat array of whole numbers, not {chosen!r}")
    if not len(chosen):
        raise OptionError(
            f"no documents of {data.path_prefix} are chosen: give this split a larger share, or more data"
        )
    for number in (chosen[0], chosen[-1]) if isinstance(chosen, range) else (chosen.min(), chosen.max()):
        if not 0 <= number < len(data):
            raise OptionError(f"documents names {number}, but {data.path_prefix} has {len(data)} sequences")
    return chosen


def describe_documents(documents: Documents) -> Any:
    """For a cache key."""
    if not isinstance(documents, range):
        return array_digest(documents)
    return [documents.start, documents.stop] + [documents.step] * (documents.step != 1)


def _plan(data: Data, documents: Documents, options: dict[str, Any]) -> Epochs:
    epochs = plan_epochs(count_tokens(data.sequence_lengths, documents), **options)
    if not epochs.samples and options["num_samples"] is None:
        raise OptionError(
            f"the chosen documents of {data.path_prefix} hold {epochs.tokens_per_epoch:,} tokens, too few "
            f"for one sample of {options['seq_length']:,}: lower seq_length, give this split a larger "
            "share, or set num_samples to repeat them"
        )
    return epochs


def _build(data: Data, documents: Documents, seed: int, options: dict[str, Any]) -> Arrays:
    epochs = _plan(data, documents, options)
    shape = {name: options[name] for name in ("seq_length", "extra_token")}
    return build_indices(data.sequence_lengths, documents, epochs, seed=seed, **shape)


class Windows:
    """Raw samples of `seq_length` tokens, and with `extra_token` the first token of the next one too.

    Without `drop_last`, the tokens left over form one more window, which is padded with zeros.
    """

    def __init__(
        self,
        data: DataLike,
        *,
        seq_length: int,
        num_samples: int | None = None,
        seed: int = 1234,
        cache_dir: StrPath | None = None,
        documents: Documents | None = None,
        extra_token: bool = True,
        drop_last: bool = True,
        shuffle_each_epoch: bool = False,
        exact_epochs: int | None = None,
    ) -> None:
        self.seq_length = whole_number("seq_length", seq_length, at_least=1, below=2**31 - 1)
        self.seed = whole_number("seed", seed, at_least=0, below=2**32)
        self.extra_token = bool(extra_token)
        if num_samples is not None:
            num_samples = whole_number("num_samples", num_samples, at_least=0)
        if exact_epochs is not None:
            exact_epochs = whole_number("exact_epochs", exact_epochs, at_least=1)
        self.data = open_data(data)
        self.documents = chosen = _chosen_sequences(self.data, documents)
        self._options = {
            "seq_length": self.seq_length,
            "num_samples": num_samples,
            "extra_token": self.extra_token,
            "drop_last": bool(drop_last),
        }
        # Named as the megatron-core drop-in names the same order, so that one entry serves both.
        unusual = {"shuffle_each_epoch": bool(shuffle_each_epoch), "exact_epochs": exact_epochs}
        self._options |= {name: value for name, value in unusual.items() if value}
        description = [describe_documents(chosen), self.seed, self._options]
        build = partial(_build, self.data, chosen, self.seed, self._options)
        self._indices = cached_indices("core-gpt", self.data, description, build, cache_dir)
        self.fingerprint = self._indices.key
        self._count = len(self.shuffle_index)
        if not self._count:
            _plan(self.data, chosen, self._options)  # The drop-in keeps empty orders, which this refuses.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> np.ndarray:
        return self._reader.batch((index,)).tokens[0]

    def read_many(self, indices: Indices) -> np.ndarray:
        return self._reader.batch(indices).tokens

    def batch(self, indices: Indices) -> Batch:
        """`read_many`, with how much of each row is padding and where the rest came from."""
        return self._reader.batch(indices)

    def pieces(self, index: int) -> np.ndarray:
        """Where a window's tokens come from: rows of (sequence, offset, length)."""
        return self._reader.pieces((index,))[:, 1:]

    @cached_property
    def epochs(self) -> Epochs:
        return _plan(self.data, self.documents, self._options)

    @property
    def document_index(self) -> np.ndarray:
        return self._indices["document_index"]

    @property
    def sample_index(self) -> np.ndarray:
        return self._indices["sample_index"]

    @property
    def shuffle_index(self) -> np.ndarray:
        return self._indices["shuffle_index"]

    @cached_property
    def _reader(self) -> WindowReader:
        return WindowReader(
            self.data, self._indices.arrays, seq_length=self.seq_length, extra_token=self.extra_token
        )
