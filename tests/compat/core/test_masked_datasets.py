import itertools
import pickle
import shutil
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from indexed.errors import IndexedWarning, OptionError, TokenizerError
from tests.compat.masked_twins import OURS, THEIRS, masked_class, masked_config, masked_dataset
from tests.datasets import write_dataset
from tests.masked import differing_keys, host_tokenizer, write_tokenizer
from tests.samples.test_bert_t5 import random_documents

both = pytest.mark.parametrize("model", ["BERT", "T5"])


@pytest.fixture
def setting(tmp_path):
    """The vocabulary is out of order, as a Hugging Face tokenizer's is."""
    tokenizer = host_tokenizer(write_tokenizer(tmp_path, 200))
    tokenizer.inv_vocab = dict(reversed(tokenizer.inv_vocab.items()))
    return write_dataset(tmp_path / "data", random_documents(0)), tokenizer, tmp_path


def assert_same(ours, theirs):
    assert len(ours) == len(theirs) > 0
    served = []
    for dataset in (ours, theirs):
        np.random.seed(5)
        served.append(([dataset[at] for at in range(-1, len(dataset))], np.random.random()))
    (our_items, our_next), (their_items, their_next) = served
    assert not any(map(differing_keys, our_items, their_items))
    assert our_next == their_next


@both
@pytest.mark.parametrize("case", range(12))
def test_items_equal_megatron_cores(model, case, setting):
    rng = np.random.default_rng(case)
    setting[1].pad = [0, 7, setting[1].eos][case % 3]  # 7 occurs in the text.
    geometric = case % 4 == 0
    options = {
        "random_seed": int(rng.integers(2**31)),
        "sequence_length": int(rng.integers(12, 90)),
        "masking_probability": float(rng.choice([0.15, 0.4])),
        "masking_max_ngram": int(rng.integers(1, 6)),
        "masking_do_full_word": case % 5 > 0,
        "masking_do_permutation": case % 2 == 1,
        "masking_use_longer_ngrams": case % 4 == 3,
        "masking_use_geometric_distribution": geometric,
        "documents": range(case, 30),
        **({"classification_head": case < 8} if model == "BERT" else {}),
    }
    ours, theirs = (masked_dataset(package, model, *setting, **options) for package in (OURS, THEIRS))
    assert ours.unique_description == theirs.unique_description
    assert_same(ours, theirs)


class OwnMask:
    def _get_token_mask(self, random_state):
        return (
            int(random_state.randint(5, 50))
            if random_state.rand() < 0.5
            else super()._get_token_mask(random_state)
        )


class OwnPredictions:
    def _create_masked_lm_predictions(self, token_ids, target, random_state):
        random_state.rand()
        return super()._create_masked_lm_predictions(token_ids[::-1], target, random_state)


class OwnIndex:
    def _build_sample_index(self, length, sentences):
        return super()._build_sample_index(length - 9, sentences)[::-2]


@both
@pytest.mark.parametrize("mixin", [OwnMask, OwnPredictions, OwnIndex])
@pytest.mark.parametrize("permuted", [False, True])
def test_overridden_methods_are_honoured(model, mixin, permuted, setting):
    options = {"masking_do_permutation": permuted, "masking_use_geometric_distribution": not permuted}
    assert_same(*(masked_dataset(side, model, *setting, mixin=mixin, **options) for side in (OURS, THEIRS)))


@both
def test_predictions_equal_megatron_cores(model, setting):
    tokens, results = np.random.default_rng(0).integers(1, 60, 70).tolist(), []
    for package in (OURS, THEIRS):
        dataset, state = masked_dataset(package, model, *setting), np.random.RandomState(3)
        results.append([dataset._create_masked_lm_predictions(tokens, 70, state) for _ in range(20)])
    assert results[0] == results[1]


@both
def test_blends_through_the_builder(model, setting, monkeypatch):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)
    other = write_dataset(setting[2] / "other", random_documents(1))
    built = []
    for package in (OURS, THEIRS):
        config = masked_config(package, model, *setting, blend=([setting[0], other], [1, 2]), split="3,1")
        builder = import_module(f"{package}.blended_megatron_dataset_builder").BlendedMegatronDatasetBuilder
        built.append(builder(masked_class(package, model), [30, 9, 0], lambda: True, config).build()[:2])
    for ours, theirs in zip(*built, strict=True):
        for mine, real in zip(DataLoader(ours, 4), DataLoader(theirs, 4), strict=True):
            torch.testing.assert_close(mine, real, rtol=0, atol=0)


def test_a_newer_host_sorts_the_vocabulary_of_bert_alone(setting, monkeypatch):
    monkeypatch.setattr("megatron.core.package_info.MINOR", 18)
    ids = list(setting[1].inv_vocab)
    assert masked_dataset(OURS, "BERT", *setting).token_lookup == sorted(ids) != ids
    assert masked_dataset(OURS, "T5", *setting).token_lookup == ids


@both
def test_pickles_without_its_index(model, setting):
    dataset = masked_dataset(OURS, model, *setting, size=50_000)
    saved = pickle.dumps(dataset)
    shutil.rmtree(dataset.config.path_to_cache)
    assert len(saved) < 20_000
    assert not differing_keys(pickle.loads(saved)[49_999], dataset[49_999])


def test_attention_masks_equal_megatron_cores(monkeypatch):
    encoder, decoder = torch.tensor([[4, 0, 2, 0], [1, 1, 1, 3]]), torch.tensor([[5, 5, 0], [0, 1, 2]])
    ours, theirs = (masked_class(package, "T5").config_attention_mask for package in (OURS, THEIRS))
    for local, version, flash in itertools.product(
        [False, True], ["1.6.0", "1.7.0", "1.9.1", "1.10.0"], "01"
    ):
        monkeypatch.setenv("NVTE_FLASH_ATTN", flash)
        arguments = (encoder, decoder, encoder < 1, decoder < 1, local, version)
        if (local, version, flash) == (False, "1.6.0", "1"):
            with pytest.raises(OptionError, match="NVTE_FLASH_ATTN=0"):
                ours(*arguments)
        else:
            torch.testing.assert_close(ours(*arguments), theirs(*arguments))


def test_bad_settings_are_named(setting):
    for name, value in [
        ("classification_head", None),
        ("masking_probability", 0),
        ("masking_max_ngram", None),
    ]:
        with pytest.raises(OptionError, match=name):
            masked_config(OURS, "BERT", *setting, **{name: value})
    with pytest.warns(IndexedWarning, match="decoder-seq-length"):
        assert masked_dataset(OURS, "T5", *setting, sequence_length_decoder=4)[0]["text_dec"].shape == (4,)
    setting[1].additional_special_tokens_ids = []
    with pytest.raises(TokenizerError, match="vocab-extra-ids"):
        masked_config(OURS, "T5", *setting)
