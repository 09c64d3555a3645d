"""Every kind of dataset, through DataLoader's default collation and a spawned worker."""

import warnings

import numpy as np
import torch

import indexed
from tests.datasets import write_dataset


def datasets_in(folder):
    rng = np.random.default_rng(0)
    prefixes = [str(folder / name) for name in ("a", "b")]
    for prefix in prefixes:
        write_dataset(
            prefix, [[rng.integers(1, 256, rng.integers(3, 20)) for _ in range(5)] for _ in range(20)]
        )
    tokenizer = indexed.load_tokenizer("bytes", extra_ids=20)
    kinds = [
        (indexed.GPTDataset, {"create_attention_mask": True}),
        (indexed.GPTDataset, {"inter_document_masking": True}),
        (indexed.BERTDataset, {}),
        (indexed.T5Dataset, {}),
        (indexed.SpanCorruptionDataset, {}),
    ]
    for kind, extra in kinds:
        options = {"seq_length": 32, "tokenizer": tokenizer, **extra}
        yield kind(prefixes[0], **options)
        blend = dict(zip(prefixes, (2, 1), strict=True))
        yield indexed.build_splits(kind, blend, split="1", num_samples=(12, 0, 0), **options)[0]


def test_a_spawned_worker_collates_the_items_of_this_process(tmp_path):
    datasets = list(datasets_in(tmp_path))
    joined = torch.utils.data.ConcatDataset(datasets)  # So that one worker, slow to start, serves them all.
    batches = [list(range(start, start + 8)) for start in [0, *joined.cumulative_sizes[:-1]]]
    loader = torch.utils.data.DataLoader(
        joined, batch_sampler=batches, num_workers=1, multiprocessing_context="spawn", timeout=120
    )
    for dataset, spawned in zip(datasets, loader, strict=True):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            local = next(iter(torch.utils.data.DataLoader(dataset, batch_size=8)))
        torch.testing.assert_close(spawned, local, rtol=0, atol=0)
        assert spawned.keys() == dataset[0].keys()
        for key, values in spawned.items():
            np.testing.assert_array_equal(values, [dataset[number][key] for number in range(8)])
