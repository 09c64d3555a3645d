"""The base of megatron-core's sample datasets."""

import hashlib
import json
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from indexed.compat.core.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from indexed.compat.core.indexed_dataset import IndexedDataset
from indexed.compat.core.utils import Split
from indexed.errors import IndexedWarning, OptionError

LowLevelDataset = IndexedDataset | Iterable

_PAD_TOKEN_ID = -1


def describe(identifiers: Mapping[str, Any]) -> tuple[str, str]:
    """`unique_description` and its hash. Subclasses name files by them; our own cache does not."""
    text = json.dumps(identifiers, indent=4, default=lambda value: value.unique_identifiers)
    return text, hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def as_range(indices: Any) -> Any:
    """An array of consecutive numbers as a range, which takes no room. Anything else as it is."""
    if isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.size and indices.dtype.kind in "iu":
        span = range(int(indices[0]), int(indices[-1]) + 1)
        if len(span) == len(indices) and (indices[1:] > indices[:-1]).all():
            return span
    return indices


def _other_special_tokens(tokenizer: Any) -> list[Any]:
    found = []
    with suppress(AttributeError, IndexError, ValueError):
        found = [token for role, token in tokenizer.special_tokens_dict.items() if role != "pad_token"]
    for role in () if found else ("eos", "eod"):
        with suppress(AttributeError, NotImplementedError):
            found.append(getattr(tokenizer, role))
    return found


def _pad_token(config: BlendedMegatronDatasetConfig) -> int:
    pad = _PAD_TOKEN_ID
    with suppress(Exception):  # Tokenizers without one raise errors of many kinds.
        pad = config.tokenizer.pad
    if pad is None:
        return _PAD_TOKEN_ID
    if pad not in _other_special_tokens(config.tokenizer):
        return pad
    if config.allow_ambiguous_pad_tokens:
        outcome = "that token gets no loss either, since allow_ambiguous_pad_tokens is set"
    else:
        outcome = "padding stored in the data is not masked. Give the tokenizer a pad token of its own"
    warnings.warn(f"the pad id {pad} is also another special token, so {outcome}", IndexedWarning, 3)
    return pad if config.allow_ambiguous_pad_tokens else _PAD_TOKEN_ID


class MegatronDataset(ABC, torch.utils.data.Dataset):
    """One split's samples, drawn from the elements `indices` of `dataset`."""

    def __init__(
        self,
        dataset: Any,
        dataset_path: str | None,
        indices: np.ndarray,
        num_samples: int | None,
        index_split: Split,
        config: BlendedMegatronDatasetConfig,
    ) -> None:
        self.dataset, self.dataset_path, self.indices = dataset, dataset_path, indices
        self.num_samples, self.index_split = num_samples, index_split
        self.config: Any = config
        self.unique_identifiers: dict[str, Any] = OrderedDict(
            {"class": type(self).__name__},
            dataset_path=dataset_path,
            num_samples=num_samples,
            index_split=index_split.name,
            **{name: getattr(config, name) for name in self._key_config_attributes()},
        )
        self.unique_description, self.unique_description_hash = describe(self.unique_identifiers)
        self._pad_token_id = _pad_token(config)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if (span := as_range(state.get("indices"))) is not state.get("indices"):
            state["_indices_span"] = span.start, span.stop, 1, state.pop("indices").dtype
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if span := self.__dict__.pop("_indices_span", None):
            self.indices = np.arange(*span)

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: Any) -> int:
        """How many elements there are to divide among the splits."""
        raise OptionError("to go through the builder, a dataset class must define numel_low_level_dataset")

    @staticmethod
    def build_low_level_dataset(dataset_path: Any, config: Any) -> Any:
        raise OptionError("to go through the builder, a dataset class must define build_low_level_dataset")

    @staticmethod
    def _key_config_attributes() -> list[str]:
        return ["random_seed", "sequence_length", "split", "split_matrix", "tokenizer"]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, idx: Any) -> dict[str, Any]: ...
