import errno
import os
import pickle
import resource
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.datasets import gpt_dataset as core
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from torch.utils.data import DataLoader

from indexed.errors import OptionError
from indexed.order.split import SPLIT_NAMES
from indexed.samples.bert import BERTDataset
from indexed.samples.gpt import GPTDataset
from indexed.samples.splits import build_splits, plan_splits
from tests.datasets import write_dataset


@pytest.fixture(scope="module")
def prefixes(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("blend"), np.random.default_rng(0)

    def documents():
        return [[rng.integers(1, 9999, rng.integers(9, 20))] for _ in range(rng.integers(30, 60))]

    return [write_dataset(folder / f"set{number:02}", documents()) for number in range(12)]


def megatron_splits(data, split, sizes, seq_length=8, seed=1234):
    def blend(one):
        return one and (list(one), list(one.values()) if isinstance(one, dict) else None)

    config = core.GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_length,
        blend=blend(data) if split else None,
        blend_per_split=None if split else [blend(data.get(name)) for name in SPLIT_NAMES],
        split=split,
        path_to_cache=None,
        tokenizer=SimpleNamespace(vocab_size=10_000, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.distributed.get_rank", lambda: 0)
        return BlendedMegatronDatasetBuilder(core.GPTDataset, list(sizes), lambda: True, config).build()


def contents(items):
    return [(item.get("dataset_id"), item["tokens"].tolist(), item["labels"].tolist()) for item in items]


def random_blend(rng, prefixes, kind):
    chosen = rng.choice(prefixes, rng.choice([1, 2, 3, 11]), replace=False).tolist()
    if kind == "list":
        return chosen
    return dict(zip(chosen, (rng.integers(1, 9, len(chosen)) / 10).tolist(), strict=True))


@pytest.mark.parametrize("kind", ["list", "weights"])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_samples_are_megatron_cores(prefixes, tmp_path, kind, shared, seed):
    rng = np.random.default_rng([seed, shared])
    sizes = [None if kind == "list" and rng.random() < 0.4 else int(rng.integers(1, 300)) for _ in range(3)]
    if shared:
        data, split = random_blend(rng, prefixes, kind), ",".join(map(str, rng.integers(2, 9, 3)))
    else:
        data, split = {name: random_blend(rng, prefixes, kind) for name in SPLIT_NAMES}, None
    ours = build_splits(GPTDataset, data, split=split, num_samples=sizes, seq_length=8, seed=seed)
    for mine, theirs in zip(ours, megatron_splits(data, split, sizes, seed=seed), strict=True):
        expected = contents(theirs[index] for index in range(len(theirs)))
        assert contents(mine) == expected
        assert contents(mine.__getitems__(range(len(mine)))) == expected


def test_a_dataset_that_megatron_overdraws_is_sized_from_demand(tmp_path):
    # One sample an epoch, so a dataset has no more than it was asked for.
    small = [write_dataset(tmp_path / str(number), [[[number + 1] * 8]]) for number in range(6)]
    data = dict(zip(small, [0.9] + [0.02] * 5, strict=True))
    with pytest.raises(IndexError, match="oversamples"):
        megatron_splits(data, "1", (51, 0, 0))
    train, _, _ = build_splits(GPTDataset, data, split="1", num_samples=(51, 0, 0), seq_length=8)
    assert [item["tokens"][0] - 1 for item in train] == train.dataset_index.tolist()
    assert (len(train), len(train.datasets[0])) == (56, train.demand[0])


@pytest.mark.parametrize("size", [1, 10, 999, 1001])
def test_every_sample_of_a_lopsided_blend_can_be_read(prefixes, size):
    data = {prefixes[0]: 0.001, prefixes[1]: 0.999}
    train, _, _ = build_splits(GPTDataset, data, split="1", num_samples=(size, 0, 0), seq_length=8)
    theirs = megatron_splits(data, "1", (size, 0, 0))[0]
    assert contents(train) == contents(theirs[index] for index in range(len(theirs)))


def test_a_folder_is_one_dataset_and_unwanted_splits_are_none(prefixes):
    folder = os.path.dirname(prefixes[0])
    train, valid, test = build_splits(GPTDataset, folder, split="9,1", num_samples=(0, 9, None), seq_length=8)
    assert (train, test) == (None, None)
    assert [shard.path_prefix for shard in valid.data.shards] == prefixes


def test_a_dataset_is_opened_once(prefixes):
    data = {"train": prefixes[:2], "valid": f"{prefixes[0]}.idx"}
    train, valid, _ = build_splits(GPTDataset, data, seq_length=8)
    assert train.datasets[0].data is valid.data
    assert contents(pickle.loads(pickle.dumps(train))) == contents(train)


@pytest.mark.parametrize(
    ("data", "split", "sizes", "message"),
    [
        ("ten", "9998,1,1", (5, 5, 0), "valid split of ten is empty.*raise the share"),
        ("ten", "1,0,0", (5, 5, 0), "5 valid samples.*'1,0,0' gives it no share"),
        ({"train": "ten"}, None, (5, 0, 5), "no 'test' entry"),
        ({"ten": -1}, "1", (5, 0, 0), "all splits.*ten has weight -1.*above 0"),
        ({"valid": {"ten": float("nan")}}, None, (0, 5, 0), "valid split: ten has weight nan"),
        ({"ten": float("inf")}, "1", (5, 0, 0), "ten has weight inf"),
        ({"ten": 1}, "1", None, "train split is a blend by weights"),
        ({"train": "ten", "validation": "ten"}, None, None, "no split called 'validation'"),
        ({"train": "ten"}, "9,1", None, "nothing for split='9,1' to cut"),
        ([0.5, "ten"], "1", None, "Weights go in a dict"),
        ("ten", None, None, "give split"),
        ("ten", "1", 5, "three entries"),
        ("ten", "1", (-5, 0, 0), "num_samples for train"),
    ],
)
def test_mistakes_are_named_before_anything_is_built(tmp_path, monkeypatch, data, split, sizes, message):
    monkeypatch.chdir(tmp_path)
    write_dataset("ten", [[range(20)]] * 10)
    with pytest.raises(OptionError, match=message):
        build_splits(GPTDataset, data, split=split, num_samples=sizes, seq_length=8)
    assert sorted(os.listdir()) == ["ten.bin", "ten.idx"]


def test_a_file_system_that_refuses_maps(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    data = {write_dataset(tmp_path / str(size), [[range(size)]] * 10): size for size in (20, 30)}
    options = {"split": "8,2", "num_samples": (40, 9, 0), "seq_length": 8}
    with monkeypatch.context() as patch:
        patch.setattr("indexed.storage.source.map_bytes", refuse)
        with pytest.raises(OptionError, match="mmap=False"):
            build_splits(GPTDataset, data, **options)
        unmapped = [contents(one) for one in build_splits(GPTDataset, data, mmap=False, **options)[:2]]
    assert unmapped == [contents(one) for one in build_splits(GPTDataset, data, **options)[:2]]


@pytest.mark.parametrize(("sets", "mmap"), [(5000, True), (1100, False)])
def test_more_datasets_than_file_descriptors(tmp_path, sets, mmap):
    # Equal indices share one cache entry, which keeps this quick.
    first = write_dataset(tmp_path / "first", [[[1] * 9]])
    for number in range(sets):
        shutil.copyfile(f"{first}.idx", tmp_path / f"{number}.idx")
        np.full(9, number, np.uint16).tofile(tmp_path / f"{number}.bin")
    data = [tmp_path / str(number) for number in range(sets)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[0]), limits[1]))
    try:
        train, _, _ = build_splits(GPTDataset, data, split="1", seq_length=8, mmap=mmap)
        assert [item["tokens"][0] for item in train] == list(range(sets))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_loader_collates_a_blend_from_its_workers(prefixes):
    train, _, _ = build_splits(GPTDataset, prefixes[:3], split="1", num_samples=(12, 0, 0), seq_length=8)
    batches = list(DataLoader(train, batch_size=6, num_workers=1, multiprocessing_context="fork"))
    for key in ("dataset_id", "tokens"):
        assert [row for batch in batches for row in batch[key].tolist()] == [
            item[key].tolist() for item in train
        ]


@pytest.mark.parametrize(("dataset_class", "count"), [(GPTDataset, 30), (BERTDataset, 10)])
def test_gpt_splits_sequences_and_bert_splits_documents(tmp_path, dataset_class, count):
    prefix = write_dataset(tmp_path / "sentences", [[range(5)] * 3] * 10)
    (train, _), (valid, _), _ = plan_splits(dataset_class, prefix, split="1,1", num_samples=None)
    assert (train.parts[0].documents, valid.parts[0].documents) == (
        range(count // 2),
        range(count // 2, count),
    )
