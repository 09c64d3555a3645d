"""What `indexed analyze` says about a metric: its distribution, and its easiest and hardest samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from indexed.curriculum import TrainingSamples
from indexed.curriculum.analysis import VOCABULARY_MULTIPLE, padded_size
from indexed.curriculum.metrics import FREQUENCIES
from indexed.samples.base import whole_number
from indexed.text.tokenizer.base import Tokenizer

_PERCENTILES = (0, 1, 5, 25, 50, 75, 95, 99, 100)
_BINS = 100


def model_vocab_size(
    tokenizer: Tokenizer, *, extra_ids: int, divisible_by: int | None, tensor_parallel_size: int
) -> int:
    """The vocabulary's size after Megatron has padded it to split evenly among tensor-parallel ranks."""
    unit = VOCABULARY_MULTIPLE if divisible_by is None else divisible_by
    multiple = whole_number("the vocabulary's multiple", unit * tensor_parallel_size, at_least=1)
    return padded_size(tokenizer.vocab_size + extra_ids, multiple)


def describe_metric(
    name: str, values: np.ndarray, samples: TrainingSamples, tokenizer: Tokenizer
) -> dict[str, Any]:
    """The facts as JSON. `values` are what `analyze` returned for this metric."""
    if name == FREQUENCIES:
        return {"tokens": int(values.sum()), "distinct": int(np.count_nonzero(values))}

    def sample(number: np.integer) -> dict[str, Any]:
        item = samples[int(number)]
        ids = item["text"][item["padding_mask"] != 0] if "padding_mask" in item else item["text"]
        return {"sample": int(number), "value": int(values[number]), "text": tokenizer.decode(ids.tolist())}

    levels = np.percentile(values, _PERCENTILES, method="lower").tolist()
    return {
        "percentiles": dict(zip(_PERCENTILES, levels, strict=True)),
        "easiest": sample(values.argmin()),
        "hardest": sample(values.argmax()),
    }


def histograms(results: Mapping[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each metric's counts and bin edges. Token frequencies are left out unless there is nothing else."""
    shown = {name: values for name, values in results.items() if name != FREQUENCIES} or results
    return {name: np.histogram(values, _BINS) for name, values in shown.items()}
