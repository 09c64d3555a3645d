"""The BERT and T5 datasets of megatron-core and of our adapters, from one set of options."""

from importlib import import_module
from unittest import mock

import numpy as np

OURS, THEIRS = "indexed.compat.core", "megatron.core.datasets"


def masked_config(package, model, prefix, tokenizer, cache, **changes):
    options = {
        "random_seed": 1234,
        "sequence_length": 48,
        "blend": ([prefix], None),
        "split": "1",
        "path_to_cache": str(cache / package),
        "tokenizer": tokenizer,
        "masking_probability": 0.15,
        "short_sequence_probability": 0.1,
        "masking_max_ngram": 3 if model == "BERT" else 10,
        "masking_do_full_word": True,
        "masking_do_permutation": False,
        "masking_use_longer_ngrams": False,
        "masking_use_geometric_distribution": model == "T5",
        **({"classification_head": True} if model == "BERT" else {"sequence_length_decoder": 128}),
    }
    module = import_module(f"{package}.{model.lower()}_dataset")
    return getattr(module, f"{model}MaskedWordPieceDatasetConfig")(**options | changes)


def masked_class(package, model):
    return getattr(import_module(f"{package}.{model.lower()}_dataset"), f"{model}MaskedWordPieceDataset")


def masked_dataset(package, model, prefix, *setting, size=40, documents=None, mixin=None, **changes):
    config, kind = masked_config(package, model, prefix, *setting, **changes), masked_class(package, model)
    if mixin:
        kind = type("Subclass", (mixin, kind), {})
    data = kind.build_low_level_dataset(prefix, config)
    documents = np.array(documents or range(kind.numel_low_level_dataset(data)))
    with mock.patch("torch.distributed.get_rank", return_value=0):
        return kind(data, prefix, documents, size, import_module(f"{package}.utils").Split.train, config)
