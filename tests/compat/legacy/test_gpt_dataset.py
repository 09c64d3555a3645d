import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.datasets import gpt_dataset as oracle
from megatron.core.datasets import helpers as oracle_helpers
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split

from indexed.compat.legacy import helpers
from indexed.compat.legacy.blendable_dataset import BlendableDataset
from indexed.compat.legacy.gpt_dataset import GPTDataset, build_train_valid_test_datasets
from indexed.compat.legacy.indexed_dataset import MMapIndexedDataset
from indexed.errors import FormatError, IndexedWarning, MissingFileError, OptionError, TokenizerError


def build(blend, sizes=(100, 10, 10), split="1,1,1", seed=7, **options):
    return build_train_valid_test_datasets(blend, "mmap", split, sizes, 8, seed, True, **options)


def whole(prefix, data=None, kind=GPTDataset, **options):
    return kind("train", prefix, np.arange(10), data or MMapIndexedDataset(prefix), "1", 30, 8, 7, **options)


def texts(dataset):
    return [item["text"].tolist() for item in dataset.__getitems__(range(len(dataset)))]


def megatron_texts(prefix, documents, num_samples):
    tokenizer = SimpleNamespace(eod=1, vocab_size=1000, unique_identifiers={})
    config = oracle.GPTDatasetConfig(
        random_seed=7,
        sequence_length=8,
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    chosen = np.array(documents, np.int32)
    dataset = oracle.GPTDataset(IndexedDataset(prefix), prefix, chosen, num_samples, Split.train, config)
    return [[*dataset[at]["tokens"].tolist(), int(dataset[at]["labels"][-1])] for at in range(len(dataset))]


@pytest.mark.parametrize("count", [0, 9, 17, 100])
def test_splits_round_the_older_way_and_hold_megatrons_samples(prefixes, count):
    splits = build(prefixes[:1], [count] * 3)
    for dataset, documents in zip(splits, [range(4), range(4, 7), range(7, 10)], strict=True):
        assert texts(dataset) == megatron_texts(prefixes[0], documents, count)
    assert {key: value.dtype for key, value in splits[0][0].items()} == {"text": np.int64}


def test_blend(prefixes):
    blend = ["1", prefixes[0], "2", prefixes[1]]
    train, valid, test = build(blend, (100, 0, 5), "1,1,0")
    assert (len(train), valid, test) == (34 + 67, None, None)
    ids, samples = np.zeros(101, np.int16), np.zeros(101, np.int64)
    oracle_helpers.build_blending_indices(ids, samples, np.array([1 / 3, 2 / 3]), 2, 101, False)
    children = [megatron_texts(prefix, range(5), n) for prefix, n in zip(prefixes, (34, 67), strict=True)]
    expected = [children[number][at] for number, at in zip(ids, samples, strict=True)]
    assert texts(train) == [item["text"].tolist() for item in train] == expected
    for item in (train[0], *train.__getitems__([0])):
        assert (list(item), type(item["dataset_idx"])) == (["dataset_idx", "text"], np.uint8)
    own = build(None, valid_data_prefix=blend, test_data_prefix=prefixes[1:])
    assert (own[0], len(own[1]), texts(own[2])) == (None, 11, megatron_texts(prefixes[1], range(10), 10))


def test_a_blend_of_many_widens_and_a_short_child_starts_again():
    assert BlendableDataset([[{}]] * 300, [1] * 300)[299]["dataset_idx"] == 299
    children = [[{"n": 0}], [{"n": 1}, {"n": 2}]]
    blend = BlendableDataset(children, [1, 1], 4)
    for items in ([blend[at] for at in range(4)], blend.__getitems__(range(4))):
        assert [item["n"] for item in items] == [0, 1, 0, 2]
    with pytest.warns(IndexedWarning, match="dataset 0 is too short"):
        BlendableDataset(children, [1, 1], 40)


def test_doc_ids(prefixes):
    dataset = whole(prefixes[0], return_doc_ids=True)
    for at, item in enumerate(dataset.__getitems__(range(len(dataset)))):
        (first, _), (last, _) = dataset.sample_idx[dataset.shuffle_idx[at] :][:2]
        assert item["doc_ids"].tolist() == dataset.doc_idx[first : last + 1].tolist()


def test_overrides_are_never_bypassed(prefixes):
    class Shifted(MMapIndexedDataset):
        def get(self, idx, offset=0, length=None):
            return super().get(idx, offset, length) + 1

    class Doubled(GPTDataset):
        def __getitem__(self, idx):
            return {"text": 2 * super().__getitem__(idx)["text"]}

    plain = whole(prefixes[0])
    expected, shifted = np.array(texts(plain)), Shifted(prefixes[0])
    for data in (shifted, SimpleNamespace(sizes=shifted.sizes, get=shifted.get)):
        assert texts(whole(prefixes[0], data)) == (expected + 1).tolist()
    assert texts(BlendableDataset([whole(prefixes[0], kind=Doubled)], [1])) == (2 * expected).tolist()
    plain.shuffle_idx = plain.shuffle_idx[::-1]
    assert texts(plain) == expected[::-1].tolist()


def test_deepspeed_arguments(prefixes, host_args):
    plain = whole(prefixes[0])
    host_args(return_data_index=True, use_dataset_only=True)
    item = whole(prefixes[0])[3]
    assert list(item) == ["input_ids", "index", "labels"]
    assert item["input_ids"].tolist() == item["labels"].tolist() == plain[3]["text"].tolist()
    assert item["index"].tolist() == [3]
    host_args(train_data_exact_num_epochs=5)
    train, valid, _ = build(prefixes[:1], (10, 1, 1))
    assert (len(train.doc_idx), len(valid.doc_idx)) == (5 * 4, 3)
    assert "Number of epochs 5\n" in train.desc


def test_index_files_pin_the_order(prefixes, host_args, tmp_path):
    paths = {f"train_{name}_idx_path": str(tmp_path / f"{name}.npy") for name in ("doc", "sample", "shuffle")}
    host_args(**paths)
    first, later = build(prefixes[:1])[0], build(prefixes[:1], (5, 5, 5), seed=8)[0]
    assert texts(first) == texts(later) == texts(pickle.loads(pickle.dumps(later)))
    (tmp_path / "sample.npy").unlink()
    with pytest.raises(OptionError, match="other data or options"):
        build(prefixes[:1], seed=8)
    np.save(tmp_path / "sample.npy", np.array([{}]))
    with pytest.raises(FormatError, match="sample"):
        build(prefixes[:1])


class Characters:
    eos_token_id = 1

    def __call__(self, text):
        sentinels = ["<FIM_PREFIX>", "<FIM_MIDDLE>", "<FIM_SUFFIX>", "<pad>"]
        return {"input_ids": [2 + sentinels.index(text)] if text in sentinels else list(map(ord, text))}

    def decode(self, ids):
        return "".join(map(chr, ids))


def test_yuan_fill_in_the_middle(prefixes, host_args):
    plain = texts(whole(prefixes[0]))
    at = next(at for at, text in enumerate(plain) if 1 not in text)
    host_args(fim_rate=1.0, fim_spm_rate=0.0)
    dataset, rng, text = whole(prefixes[0], tokenizer=Characters()), np.random.RandomState(7), plain[at]
    for _ in range(5):
        _, (left, right), _ = rng.binomial(1, 1.0), sorted(rng.randint(10, size=2)), rng.binomial(1, 0.0)
        assert dataset[at]["text"].tolist() == [2, *text[:left], 4, *text[right:], 3, *text[left:right]][:9]
    children = [whole(prefixes[0], tokenizer=Characters()) for _ in range(2)]
    blend = BlendableDataset(children[:1], [1], 10)
    children[1][9]
    assert texts(blend) == texts(children[1])[:10]
    with pytest.raises(OptionError, match="tokenizer="):
        whole(prefixes[0])
    with pytest.raises(TokenizerError, match="BOS"):
        whole(prefixes[0], tokenizer=lambda text: {"input_ids": [1, 2]})


def test_mistakes(prefixes):
    with pytest.raises(MissingFileError):
        build([prefixes[0] + "x"])
    with pytest.raises(OptionError, match="list"):
        build(prefixes[0])
    with pytest.raises(OptionError, match="a weight each"):
        BlendableDataset([[{}]], [1, 2], 1)


def test_sample_idx_helper(host_args):
    arguments = np.array([5, 0, 9, 3], np.int32), np.array([2, 1, 0, 3], np.int32), 4, 1, 17
    found = helpers.build_sample_idx(*arguments)
    assert (found.tolist(), found.dtype) == (oracle_helpers.build_sample_idx(*arguments).tolist(), np.int32)
    host_args(train_data_exact_num_epochs=None)
    assert helpers.build_sample_idx(*arguments).dtype == np.int64
