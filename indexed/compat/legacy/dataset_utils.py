"""`megatron.data.dataset_utils`: splits, blend sizes, and the builder of BERT, T5 and ICT datasets."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from indexed.compat.legacy import host
from indexed.compat.legacy.bert_dataset import BertDataset
from indexed.compat.legacy.blendable_dataset import (
    BlendableDataset,  # noqa: F401
    blend_from,
    build_legacy_split,
    weighted_prefixes,
)
from indexed.compat.legacy.indexed_dataset import make_dataset as make_indexed_dataset
from indexed.compat.legacy.masking import (  # noqa: F401
    create_masked_lm_predictions,
    create_tokens_and_tokentypes,
    get_a_and_b_segments,
    is_start_piece,
    pad_and_convert_to_numpy,
    truncate_segments,
)
from indexed.compat.legacy.sentence_dataset import get_samples_mapping  # noqa: F401
from indexed.compat.legacy.t5_dataset import T5Dataset
from indexed.compat.masked import MaskedLmInstance  # noqa: F401
from indexed.errors import FormatError, MissingFileError, OptionError
from indexed.order.blend import blend_sizes
from indexed.order.split import SPLIT_NAMES, legacy_bounds, split_fractions, split_ranges

DSET_TYPE_BERT, DSET_TYPE_ICT, DSET_TYPE_T5, DSET_TYPE_MULTIMODAL = "standard_bert", "ict", "t5", "multimodal"
DSET_TYPES = [DSET_TYPE_BERT, DSET_TYPE_ICT, DSET_TYPE_T5, DSET_TYPE_MULTIMODAL]


def compile_helper() -> None:
    """There is nothing to compile."""


def get_train_valid_test_split_(splits_string: str, size: int) -> list[int]:
    """The four edges that cut `size` things into train, valid and test."""
    return legacy_bounds(split_fractions(splits_string, legacy=True), int(size))


def get_datasets_weights_and_num_samples(
    data_prefix: Sequence[Any], train_valid_test_num_samples: Any
) -> tuple[list[str], list[float], list[Any]]:
    """The prefixes of `[weight, prefix, ...]`, their shares, and each one's size or sizes."""
    prefixes, weights = weighted_prefixes(data_prefix)
    shares = blend_sizes(weights, 0, legacy=True).weights
    if not np.ndim(train_valid_test_num_samples):
        return prefixes, shares, blend_sizes(weights, train_valid_test_num_samples, legacy=True).requests
    by_split = [blend_sizes(weights, size, legacy=True).requests for size in train_valid_test_num_samples]
    return prefixes, shares, [list(requests) for requests in zip(*by_split, strict=True)]


def get_indexed_dataset_(data_prefix: str, data_impl: str, skip_warmup: bool) -> Any:
    """A dataset whose sequences all belong to documents."""
    data = make_indexed_dataset(data_prefix, data_impl, skip_warmup)
    if data is None:
        raise MissingFileError(
            f"there is no {data_impl!r} dataset at {data_prefix}: "
            "give the path without .bin or .idx, and 'mmap' or 'infer' as the implementation"
        )
    if (covered := data.doc_idx[-1]) != len(data):
        raise FormatError(
            f"the documents of {data_prefix} cover {covered} of its {len(data)} sentences: "
            "preprocess it again, with `split_sentences=True`"
        )
    return data


def _host_class(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"megatron.data.{module}"), name)
    except ModuleNotFoundError as error:
        raise OptionError(f"{name} comes from Megatron's own megatron/data/{module}.py: {error}") from error


@dataclass(frozen=True)
class _Recipe:
    """What the datasets of one call have in common."""

    data_impl: str
    max_seq_length: int
    masked_lm_prob: float
    short_seq_prob: float
    seed: int
    skip_warmup: bool
    binary_head: bool
    max_seq_length_dec: Any
    dataset_type: str

    def __post_init__(self) -> None:
        if self.dataset_type not in DSET_TYPES:
            raise OptionError(f"dataset_type {self.dataset_type!r} is none of {', '.join(DSET_TYPES)}")

    def open(self, prefix: str) -> Any:
        return get_indexed_dataset_(prefix, self.data_impl, self.skip_warmup)

    def dataset(self, name: str, prefix: str, data: Any, size: int, documents: range | None = None) -> Any:
        common = (name, data, prefix, None, size, self.masked_lm_prob, self.max_seq_length)
        order = (self.short_seq_prob, self.seed)
        if self.dataset_type == DSET_TYPE_BERT:
            return BertDataset(*common, *order, self.binary_head, documents=documents)
        if self.dataset_type == DSET_TYPE_T5:
            return T5Dataset(*common, self.max_seq_length_dec, *order, documents=documents)
        if documents is None:
            return self._hosts_dataset(name, prefix, data, size)
        # The host's classes learn their split from the dataset's document index.
        edges = data.get_doc_idx()
        data.set_doc_idx(edges[documents.start : documents.stop + 1])
        try:
            return self._hosts_dataset(name, prefix, data, size)
        finally:
            data.set_doc_idx(edges)

    def _hosts_dataset(self, name: str, prefix: str, data: Any, size: int) -> Any:
        common = {"name": name, "data_prefix": prefix, "seed": self.seed}
        if self.dataset_type == DSET_TYPE_MULTIMODAL:
            image = {side: host.argument(side, 224) for side in ("img_h", "img_w")}
            kind = _host_class("multimodal_dataset", "MultiModalDataset")
            return kind(
                indexed_dataset=data, num_samples=size, seq_length=self.max_seq_length, **image, **common
            )
        if (titles := host.argument("titles_data_path")) is None:
            raise OptionError("dataset_type 'ict' needs the documents' titles: pass --titles-data-path")
        return _host_class("ict_dataset", "ICTDataset")(
            block_dataset=data,
            title_dataset=self.open(titles),
            num_epochs=None,
            max_num_samples=size,
            max_seq_length=self.max_seq_length,
            query_in_block_prob=host.argument("query_in_block_prob", 0.1),
            use_one_sent_docs=host.argument("use_one_sent_docs", False),
            binary_head=self.binary_head,
            **common,
        )


def _hosts_probabilities() -> tuple[float, float]:
    return host.argument("mask_prob", 0.15), host.argument("short_seq_prob", 0.1)


def build_train_valid_test_datasets(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Train, valid and test, each None if its split is empty.

    The arguments are data_prefix, data_impl, splits_string, train_valid_test_num_samples, max_seq_length,
    masked_lm_prob, short_seq_prob, seed, skip_warmup, binary_head, max_seq_length_dec and dataset_type.
    Yuan leaves out the two probabilities, which are then the host's.
    """
    # In Yuan's order, a seed and a flag stand in their places.
    sixth, seventh = (*args[5:7], None, None)[:2]
    is_seed = isinstance(sixth, Integral) and (int(sixth) > 1 or isinstance(seventh, bool | None))
    probabilities = _hosts_probabilities()
    if len(args) <= 5:
        kwargs = dict(zip(("masked_lm_prob", "short_seq_prob"), probabilities, strict=True)) | kwargs
    elif is_seed and "short_seq_prob" not in kwargs:
        args = (*args[:5], *probabilities, *args[5:])
    return _build_splits(*args, **kwargs)


def _build_splits(
    data_prefix: Sequence[Any],
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    max_seq_length: int,
    masked_lm_prob: float,
    short_seq_prob: float,
    seed: int,
    skip_warmup: bool,
    binary_head: bool = False,
    max_seq_length_dec: int | None = None,
    dataset_type: str = DSET_TYPE_BERT,
) -> tuple[Any, ...]:
    kind = (binary_head, max_seq_length_dec, dataset_type)
    recipe = _Recipe(data_impl, max_seq_length, masked_lm_prob, short_seq_prob, seed, skip_warmup, *kind)
    blend, fractions = blend_from(data_prefix), split_fractions(splits_string, legacy=True)
    data = list(map(recipe.open, blend.names))
    cuts = [split_ranges(fractions, len(one.doc_idx) - 1, legacy=True) for one in data]

    def child(name: str, number: int, documents: range, size: int) -> Any:
        return recipe.dataset(name, blend.names[number], data[number], size, documents)

    return tuple(
        build_legacy_split(name, blend, [cut[at] or range(0) for cut in cuts], size, partial(child, name))
        for at, (name, size) in enumerate(zip(SPLIT_NAMES, train_valid_test_num_samples, strict=True))
    )


def build_dataset(
    name: str,
    data_prefix: Any,
    data_impl: str,
    max_num_samples: int,
    max_seq_length: int,
    seed: int,
    skip_warmup: bool,
    binary_head: bool,
    max_seq_length_dec: int | None,
    dataset_type: str = DSET_TYPE_BERT,
    indexed_dataset: Any = None,
) -> Any:
    """Yuan's: one dataset of all the documents."""
    kind = (binary_head, max_seq_length_dec, dataset_type)
    masked, short = _hosts_probabilities()
    recipe = _Recipe(data_impl, max_seq_length, masked, short, seed, skip_warmup, *kind)
    data = recipe.open(data_prefix) if indexed_dataset is None else indexed_dataset
    return recipe.dataset(name, data_prefix, data, max_num_samples)


def build_train_valid_test_datasets_with_prefixes(
    data_impl: str,
    train_valid_test_num_samples: Sequence[int],
    max_seq_length: int,
    seed: int,
    skip_warmup: bool,
    train_data_prefix: str | None = None,
    valid_data_prefix: str | None = None,
    test_data_prefix: str | None = None,
    binary_head: bool = False,
    max_seq_length_dec: int | None = None,
    dataset_type: str = DSET_TYPE_BERT,
) -> tuple[Any, ...]:
    """Yuan's: each split has data of its own, or is None."""
    prefixes = (train_data_prefix, valid_data_prefix, test_data_prefix)
    rest = (max_seq_length, seed, skip_warmup, binary_head, max_seq_length_dec, dataset_type)
    return tuple(
        None if prefix is None else build_dataset(name, prefix, data_impl, size, *rest)
        for name, prefix, size in zip(SPLIT_NAMES, prefixes, train_valid_test_num_samples, strict=True)
    )
