import pytest

import indexed
from indexed.errors import InputError
from indexed.text.tokenizer import load_tokenizer
from tests.commands import write_jsonl
from tests.models import BERT, GPT2, T5, folder
from tests.text.tokenizer.samples import TEXTS, train_sentencepiece


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("indexed.text.tokenizer.serialized.LONG_TEXT", 1000)
    monkeypatch.setattr("indexed.text.tokenizer.long_texts._PART", 300)
    monkeypatch.setattr("indexed.text.tokenizer.long_texts._OVERLAP", 200)


@pytest.mark.parametrize("model", [GPT2, BERT, T5])
def test_a_long_text_is_encoded_in_parts_with_the_same_ids(model):
    tokenizer, text = load_tokenizer(folder(model) / "tokenizer.json"), " a b ".join(TEXTS)
    tokenizer.longest_text_bytes = len(text) // 5  # So only parts can pass.
    ids, lengths = tokenizer.encode_batch(["a", text, ""])
    expected = [tokenizer.encode(each) for each in ("a", text, "")]
    assert lengths.tolist() == list(map(len, expected))
    assert ids.tolist() == [value for row in expected for value in row]
    with pytest.raises(InputError, match="too long for tokenizers"):
        tokenizer.encode_batch(["я" * len(text)])


def test_a_text_with_no_spaces_is_cut_at_punctuation():
    tokenizer, text = load_tokenizer(folder(GPT2) / "tokenizer.json"), "你好，世界。" * 1000
    tokenizer.longest_text_bytes = len(text)
    assert tokenizer.encode_batch([text]).ids.tolist() == tokenizer.encode(text)


def test_a_text_past_the_limit_is_a_bad_record(tmp_path):
    tokenizer = load_tokenizer(train_sentencepiece(tmp_path / "a.model"))
    tokenizer.longest_text_bytes = 100
    source = write_jsonl(tmp_path / "a.jsonl", ["a" * 100, "你" * 34])
    with pytest.raises(InputError, match=r"a\.jsonl:2: the text is too long for sentencepiece"):
        indexed.preprocess(source, tmp_path / "o", tokenizer=tokenizer, engine="reference", workers=1)
