"""With a pad id of 0 these items are megatron-core's, but for BERT's padding mask and T5's square masks."""

import pickle
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from indexed.compat.legacy import bert_dataset, dataset_utils, host, t5_dataset
from indexed.compat.legacy.dataset_utils import build_train_valid_test_datasets as build
from indexed.errors import FormatError, MissingFileError, OptionError, TokenizerError
from tests.compat.masked_twins import THEIRS, masked_dataset
from tests.datasets import write_dataset
from tests.masked import differing_keys, host_tokenizer, write_tokenizer
from tests.samples.test_bert_t5 import random_documents

SIZES = [60, 20, 10]
T5 = {"max_seq_length_dec": 128, "dataset_type": "t5"}


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    found = host_tokenizer(write_tokenizer(tmp_path, 200))
    found.inv_vocab = dict(reversed(found.inv_vocab.items()))
    found.bos_token_id, found.eos_token_id = found.bos, found.eos
    monkeypatch.setattr(host, "get_tokenizer", lambda: found)
    return found


@pytest.fixture(autouse=True)
def args(monkeypatch):
    found = SimpleNamespace()
    monkeypatch.setattr(host, "get_args", lambda: found)
    return found


@pytest.fixture
def prefix(tmp_path):
    return write_dataset(tmp_path / "data", random_documents(0))


def bert(prefix, probability=0.15):
    return build([prefix], "mmap", "3,2,1", SIZES, 48, probability, 0.1, 1234, True, True)


def same_items(first, second):
    return len(first) == len(second) and not any(map(differing_keys, first, second))


@pytest.mark.parametrize("model", ["BERT", "T5"])
def test_items_follow_from_megatron_cores(model, prefix, tokenizer, tmp_path):
    built = build(
        [prefix], "infer", "3,2,1", SIZES, 48, 0.15, 0.1, 1234, True, True, **T5 if model == "T5" else {}
    )
    for ours, size, documents in zip(built, SIZES, [range(15), range(15, 25), range(25, 30)], strict=True):
        theirs = masked_dataset(THEIRS, model, prefix, tokenizer, tmp_path, size=size, documents=documents)
        assert len(ours) == len(theirs)
        for at in range(len(ours)):
            expected = theirs[at]
            if model == "T5":
                encoder, decoder = expected["enc_mask"], expected["dec_mask"]
                expected["enc_mask"] = np.outer(encoder, encoder)
                expected["enc_dec_mask"] = np.outer(decoder, encoder)
                expected["dec_mask"] = np.tril(np.outer(decoder, decoder))
            else:
                expected["padding_mask"] |= expected["loss_mask"]
            assert not differing_keys(ours[at], expected)


def test_unmasked_samples_keep_the_pad_id(prefix, tokenizer):
    tokenizer.pad = 99
    items = list(bert(prefix, probability=0)[0])
    assert any(99 in item["types"] for item in items)
    for item in items:
        assert not item["loss_mask"].any()
        assert np.array_equal(item["padding_mask"], item["text"] != 99)


def test_yuans_signatures_read_the_probabilities_from_the_host(prefix, args):
    expected = build([prefix], "mmap", "1", SIZES, 48, 0.3, 0.5, 1, True, True)[0]
    args.mask_prob, args.short_seq_prob = 0.3, 0.5
    start = ([prefix], "mmap", "1", SIZES, 48)
    for built in (
        build(*start, 1, True, True),
        build(*start, 1, skip_warmup=True, binary_head=True),
        build(*start, seed=1, skip_warmup=True, binary_head=True),
        dataset_utils.build_train_valid_test_datasets_with_prefixes(
            "mmap", SIZES, 48, 1, True, prefix, binary_head=True
        ),
    ):
        assert same_items(built[0], expected)
        assert built[1:] == (None, None)
    assert build(*start, 0, 0, 7, True)[0].seed == 7


def test_deepspeeds_arguments(prefix, args, tmp_path):
    plain = bert(prefix)
    args.train_data_exact_num_epochs, args.return_data_index = 1, True
    args.train_idx_path = str(tmp_path / "rows.npy")
    train, valid, _ = bert(prefix)
    assert len(set(train.samples_mapping[:, 0].tolist())) == len(train) < SIZES[0]
    assert np.array_equal(valid.samples_mapping, plain[1].samples_mapping)
    assert train[3]["index"].tolist() == [3]
    assert np.array_equal(np.load(args.train_idx_path), train.samples_mapping)
    np.save(tmp_path / "chosen.npy", train.samples_mapping[:2])
    args.train_idx_path = str(tmp_path / "chosen.npy")
    assert same_items(pickle.loads(pickle.dumps(bert(prefix)[0])), [train[0], train[1]])
    np.save(args.train_idx_path, np.arange(4))
    with pytest.raises(FormatError, match="three to a row"):
        bert(prefix)


def test_blends(prefix, tmp_path):
    other = write_dataset(tmp_path / "other", random_documents(1))
    rest = (48, 0.15, 0.1, 1234, True)
    train, valid, test = build(["1", prefix, "2", other], "mmap", "2,1", (100, 0, 0), *rest)
    assert (len(train), len(valid), test) == (34 + 67, 0, None)
    alone = build([other], "mmap", "2,1", (67, 0, 0), *rest)[0]
    assert not differing_keys(train[0], {"dataset_idx": np.uint8(1), **alone[0]})


def test_a_chosen_document_index_outlives_its_restoring(prefix, tmp_path):
    data = dataset_utils.get_indexed_dataset_(prefix, "mmap", True)
    edges, expected = data.get_doc_idx(), list(bert(prefix)[1])
    data.set_doc_idx(edges[15:26])
    dataset = bert_dataset.BertDataset("valid", data, prefix, None, 20, 0.15, 48, 0.1, 1234, True)
    data.set_doc_idx(edges)
    saved = pickle.dumps(dataset)
    shutil.rmtree(tmp_path / "indexed-cache")
    assert same_items(pickle.loads(saved), expected)


def test_ict_is_the_hosts_class_on_each_splits_documents(prefix, args, monkeypatch):
    module = SimpleNamespace(ICTDataset=lambda block_dataset, **_: len(block_dataset.doc_idx) - 1)
    monkeypatch.setitem(sys.modules, "megatron.data.ict_dataset", module)
    args.titles_data_path = prefix
    assert build([prefix], "mmap", "3,2,1", SIZES, 48, 0.15, 0.1, 1, True, dataset_type="ict") == (15, 10, 5)


@pytest.mark.parametrize("at", range(10))
def test_the_steps_on_lists_make_the_datasets_items(at, prefix, tokenizer):
    words = (list(tokenizer.inv_vocab), tokenizer.inv_vocab)
    ids = (tokenizer.cls, tokenizer.sep, tokenizer.mask)

    def sample(dataset):
        first, end, target = dataset.samples_mapping[at]
        return dataset.indexed_dataset[first:end], target, dataset[at], np.random.RandomState(1234 + at)

    sentences, target, item, state = sample(dataset := bert(prefix)[0])
    first, second, swapped = dataset_utils.get_a_and_b_segments(sentences, state)
    cut = dataset_utils.truncate_segments(first, second, len(first), len(second), target, state)
    tokens, types = dataset_utils.create_tokens_and_tokentypes(first, second, *ids[:2])
    tokens, *masked = dataset_utils.create_masked_lm_predictions(
        tokens, *words, 0.15, *ids, 0.15 * target, state
    )
    arrays = dataset_utils.pad_and_convert_to_numpy(tokens, types, *masked[:2], 0, 48)
    keys = ("text", "types", "labels", "padding_mask", "loss_mask")
    assert not differing_keys(
        dict(zip(keys, arrays, strict=True), is_random=int(swapped), truncated=int(cut)), item
    )
    whole = bert_dataset.build_training_sample(
        sentences, target, 48, *words, *ids, 0, 0.15, sample(dataset)[3], True
    )
    assert not differing_keys(whole, item)

    dataset = build([prefix], "mmap", "1", SIZES, 48, 0.15, 0.1, 1234, True, **T5)[0]
    sentences, target, item, state = sample(dataset)
    framing = (tokenizer.bos, tokenizer.eos, tokenizer.additional_special_tokens_ids)
    whole = t5_dataset.build_training_sample(
        sentences, target, 48, 128, *words, *ids, 0, 0.15, state, *framing
    )
    assert not differing_keys(whole, item)
    tokens, positions, labels, _, spans = dataset_utils.create_masked_lm_predictions(
        np.concatenate(sentences)[:target],
        *words,
        0.15,
        *ids,
        0.15 * target,
        sample(dataset)[3],
        10,
        geometric_dist=True,
        masking_style="t5",
    )
    arrays = t5_dataset.pad_and_convert_to_numpy(tokens, positions, labels, 0, 48, 128, spans, *framing)
    keys = ("text_enc", "text_dec", "labels", "enc_mask", "dec_mask", "enc_dec_mask", "loss_mask")
    assert not differing_keys(dict(zip(keys, arrays, strict=True), truncated=item["truncated"]), item)


def test_batched_masks():
    block = torch.tensor([[3, 0]])
    assert t5_dataset.make_attention_mask_3d(block, torch.tensor([[0, 1, 2]])).tolist() == [
        [[0, 1, 1], [0, 0, 0]]
    ]
    assert t5_dataset.make_history_mask_3d(block).tolist() == [[[1, 0], [1, 1]]]
    assert t5_dataset.make_history_mask(np.zeros(2)).tolist() == [[1, 0], [1, 1]]


def test_what_the_hosts_import_exists():
    names = """MaskedLmInstance build_train_valid_test_datasets compile_helper create_masked_lm_predictions
    create_tokens_and_tokentypes get_a_and_b_segments get_datasets_weights_and_num_samples
    get_indexed_dataset_ get_samples_mapping get_train_valid_test_split_ pad_and_convert_to_numpy
    truncate_segments is_start_piece"""
    assert set(names.split()) <= set(vars(dataset_utils))
    assert dataset_utils.get_train_valid_test_split_("1,1,1", 10) == [0, 4, 7, 10]


@pytest.mark.filterwarnings("ignore:there is no dataset")
def test_mistakes_are_named(prefix, monkeypatch):
    with pytest.raises(MissingFileError, match="absent"):
        bert(f"{prefix}-absent")
    for blend in (["1", prefix, "2"], [prefix, prefix], ["-1", prefix]):
        with pytest.raises(OptionError, match=r"blend is a list|has weight"):
            dataset_utils.get_datasets_weights_and_num_samples(blend, 10)
    with pytest.raises(OptionError, match="'gpt' is none of"):
        build([prefix], "mmap", "1", SIZES, 48, 1, True, dataset_type="gpt")
    monkeypatch.setattr(host, "get_tokenizer", lambda: None)
    with pytest.raises(TokenizerError, match="get_tokenizer"):
        bert(prefix)
