import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

import indexed
from indexed.errors import OptionError, TokenizerError
from indexed.noise.masked_lm_examples import bert_example
from indexed.rng.twister import mt19937
from indexed.samples.bert import BERTDataset, bert_item
from indexed.samples.splits import build_splits
from indexed.samples.t5 import T5Dataset
from tests.datasets import write_dataset
from tests.masked import differing_keys, host_tokenizer, megatron_twin, write_tokenizer

both = pytest.mark.parametrize("kind", [BERTDataset, T5Dataset])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("vocabulary"), 200)


def random_documents(seed, count=30, longest=25):
    """With empty sentences, and [CLS] and [SEP] in the text."""
    rng = np.random.default_rng(seed)
    return [
        [rng.integers(1, 60, size) for size in rng.integers(0, longest, sentences)]
        for sentences in rng.integers(1, 12, count)
    ]


@pytest.fixture
def prefix(tmp_path):
    return write_dataset(tmp_path / "data", random_documents(0))


@both
@pytest.mark.parametrize("case", range(40))
def test_items_equal_megatron_core(kind, case, tokenizer, tmp_path):
    rng = np.random.default_rng(case)
    flags = dict(
        zip(("whole_words", "longer_ngrams", "geometric"), (rng.random(3) < 0.5).tolist(), strict=True)
    )
    count, short = int(rng.integers(1, 150)), float(rng.choice([0, 0.1, 0.7]))
    ours = kind(
        write_dataset(tmp_path / "data", random_documents(case), rng.choice([np.uint16, np.int32])),
        tokenizer=tokenizer,
        seq_length=int(rng.integers(10, 100)),
        num_samples=count,
        seed=int(rng.integers(1, 2**31)),
        documents=range(case % 7, 30 - case % 5),
        short_seq_probability=short,
        masking_probability=float(rng.choice([0.15, 0.3, 0.6])),
        max_ngram=int(rng.integers(1, 11)),
        permutation=not flags["geometric"] and case % 3 > 0,
        **flags,
        **({"classification_head": case % 4 > 0} if kind is BERTDataset else {}),
    )
    theirs = megatron_twin(ours, host_tokenizer(tokenizer), tmp_path, count, short)
    np.testing.assert_array_equal(ours.sample_index, theirs.sample_index, strict=True)
    for index in range(min(len(ours), 40)):
        np.random.seed(~(ours.seed + index) % 2**32)
        item = ours[index]
        if kind is BERTDataset:  # Megatron hides a random token that happens to be the pad.
            assert item["padding_mask"][item["loss_mask"] == 1].all()
            item["padding_mask"][(item["text"] == 0) & (item["loss_mask"] == 1)] = 0
        assert differing_keys(item, theirs[index]) == []


def test_megatrons_usual_t5_lengths_are_accepted(tokenizer, tmp_path):
    prefix = write_dataset(tmp_path / "data", random_documents(0, longest=200))
    ours = T5Dataset(prefix, tokenizer=tokenizer, seq_length=512, decoder_seq_length=128, num_samples=1)
    theirs = megatron_twin(ours, host_tokenizer(tokenizer), tmp_path, 1)
    assert {key for index, item in enumerate(ours) for key in differing_keys(item, theirs[index])} == set()


def test_the_pieces_give_megatrons_padding_by_value(prefix, tokenizer, tmp_path):
    ours, pad = BERTDataset(prefix, tokenizer=tokenizer, seq_length=64, num_samples=1), 7
    theirs = megatron_twin(ours, host_tokenizer(tokenizer, pad=pad), tmp_path, 1)
    for index, (first, end, target) in enumerate(ours.sample_index.tolist()):
        stream = mt19937(ours.seed + index)
        example = bert_example(
            ours.data[first:end], target, ours.vocabulary, ours.masking, stream, pairs=True
        )
        item = bert_item(example, 64, pad=pad)
        item["padding_mask"] = np.where(item["text"] == pad, pad, 1)
        item.update({key: np.where(item[key] == pad, 0, item[key]) for key in ("text", "labels")})
        assert differing_keys(item, theirs[index]) == []


def test_the_pad_id_in_the_text_is_attended_to(tokenizer, tmp_path):
    prefix = write_dataset(tmp_path / "data", [[[0] * 5, [0] * 5]])
    options = {"tokenizer": tokenizer, "seq_length": 16, "short_seq_probability": 0}
    assert BERTDataset(prefix, **options)[0]["padding_mask"].tolist() == [1] * 13 + [0] * 3
    item = T5Dataset(prefix, **options)[0]
    assert item["enc_mask"].sum() + item["dec_mask"].sum() == 10 + 1 + 2 * (item["text_enc"] > 0).sum()


def test_one_epoch_covers_just_the_chosen_documents(prefix, tokenizer):
    ours = T5Dataset(prefix, tokenizer=tokenizer, seq_length=32, documents=np.array([9, 2, 20]))
    edges = ours.data.document_indices
    covered = sorted(at for first, end, _ in ours.sample_index.tolist() for at in range(first, end))
    assert covered == [at for number in (2, 9, 20) for at in range(edges[number], edges[number + 1])]


@both
def test_shards_copies_and_workers_give_the_same_items(kind, prefix, tokenizer, tmp_path):
    documents = random_documents(0)
    shards = [write_dataset(tmp_path / "a", documents[:11]), write_dataset(tmp_path / "b", documents[11:])]
    options = {"tokenizer": tokenizer, "seq_length": 48, "geometric": False, "permutation": True}
    whole, sharded = kind(prefix, **options), pickle.loads(pickle.dumps(kind(shards, **options)))
    assert not any(differing_keys(a, b) for a, b in zip(whole, sharded, strict=True))
    batches = DataLoader(whole, batch_size=8, num_workers=1)
    labels = np.concatenate([batch["labels"].numpy() for batch in batches])
    np.testing.assert_array_equal(labels, [item["labels"] for item in whole])
    assert len(pickle.dumps(kind(prefix, num_samples=100_000, **options))) < 10_000


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([[[5, 6]]] * 9, "split_sentences.*classification_head=False"),
        ([[[5] * 513, [6]]], "over 512 tokens"),
        ([[], []], "all empty"),
    ],
)
def test_data_without_samples_is_explained(documents, message, tokenizer, tmp_path):
    with pytest.raises(OptionError, match=message):
        BERTDataset(
            write_dataset(tmp_path / "d", documents), tokenizer=tokenizer, seq_length=32, num_samples=9
        )


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": range(4, 4)}, "larger share"),
        ({"documents": range(31)}, "no document 30"),
        ({"documents": [3, -1]}, "no document -1"),
        ({"documents": [0.5]}, "document numbers"),
        ({"tokenizer": None}, "pass tokenizer="),
        ({"special_ids": {"msk": 4}}, "no role 'msk'"),
        ({"masking_probability": 15}, "0 to 1, not 15"),
        ({"masking_probability": 0}, "above 0"),
        ({"masking_probability": 0.01}, "less than one token"),
        ({"short_seq_probability": float("nan")}, "not nan"),
        ({"geometric": True, "permutation": True}, "turn one off"),
        ({"max_ngram": 0}, "max_ngram"),
        ({"seq_length": 3}, "seq_length"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_are_named(kind, options, message, prefix, tokenizer):
    with pytest.raises(OptionError, match=message):
        kind(prefix, **{"tokenizer": tokenizer, "seq_length": 32, **options})


def test_missing_special_tokens_are_named_and_can_be_supplied(prefix):
    lacking = indexed.load_tokenizer("bytes")
    lacking.mask = None
    options = {"tokenizer": lacking, "seq_length": 32}
    with pytest.raises(TokenizerError, match=r"no mask token.*special_ids"):
        BERTDataset(prefix, special_ids={"cls": 300, "sep": 301}, **options)
    assert (
        BERTDataset(prefix, special_ids={"cls": 300, "sep": 301, "mask": 302}, **options)[0]["text"][0] == 300
    )
    with pytest.raises(TokenizerError, match=r"no sentinels.*extra_ids"):
        T5Dataset(prefix, **options)


@both
def test_splits_keep_to_their_documents(kind, prefix, tokenizer):
    train, valid, _ = build_splits(kind, prefix, split="2,1", tokenizer=tokenizer, seq_length=32)
    assert train.sample_index[:, 1].max() <= train.data.document_indices[20] <= valid.sample_index[:, 0].min()


def test_t5_limits_that_samples_would_overrun_are_refused(prefix, tokenizer, tmp_path):
    with pytest.raises(OptionError, match=r"has 10 sentinels.*extra_ids=76"):
        T5Dataset(prefix, tokenizer=write_tokenizer(tmp_path, 200, sentinels=10), seq_length=512)
    with pytest.raises(OptionError, match="decoder_seq_length=153"):
        T5Dataset(prefix, tokenizer=tokenizer, seq_length=512, decoder_seq_length=96)
