import pickle

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer, BertConfig, BertModel

from indexed.errors import OptionError
from indexed.retro.embedder import DEFAULT_MODEL, Embedder, Encoder
from tests import models

TEXTS = ["A cat.", "", "word " * 400, "Ünïcode and 漢字", "The dog sat on the mat, and slept.", " \n"]


def test_the_default_model_gives_sentence_transformers_vectors():
    expected = SentenceTransformer(DEFAULT_MODEL).encode(TEXTS)
    np.testing.assert_allclose(Encoder(DEFAULT_MODEL, batch_size=4)(TEXTS), expected, atol=1e-5)


def test_a_plain_bert_is_pooled_as_in_megatron_and_known_by_its_weights(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(models.folder(models.BERT))
    tokenizer.save_pretrained(tmp_path)
    config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = BertModel(config, add_pooling_layer=False).eval()
    model.save_pretrained(tmp_path)
    encoder = Encoder(tmp_path, max_length=16)
    for text, vector in zip(TEXTS, encoder(TEXTS), strict=True):
        with torch.no_grad():
            inner = model(**tokenizer(text, truncation=True, max_length=16, return_tensors="pt"))[0][0, 1:-1]
        np.testing.assert_allclose(vector, inner.mean(0) if len(inner) else 0, atol=1e-5)

    assert encoder.identity == Encoder(tmp_path, max_length=16).identity != Encoder(tmp_path).identity
    assert len(pickle.dumps(encoder)) < 1000
    BertModel(config).save_pretrained(tmp_path)
    assert Encoder(tmp_path, max_length=16).identity != encoder.identity


@pytest.mark.parametrize("name", ["latest_checkpointed_iteration.txt", "mp_rank_00", "__0_0.distcp"])
def test_a_megatron_checkpoint_must_be_converted(name, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(OptionError, match="must be converted"):
        Encoder(tmp_path)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(OptionError, match="cannot be loaded"):
        Encoder(tmp_path)(TEXTS)


@pytest.mark.parametrize(
    ("result", "message"), [([1, 2], "shape"), ([[1]], "shape"), ([[1], [np.nan]], "NaN .* 'b'")]
)
def test_a_functions_results_are_checked(result, message):
    with pytest.raises(OptionError, match=message):
        Embedder(lambda texts: result)(["a", "b"])
