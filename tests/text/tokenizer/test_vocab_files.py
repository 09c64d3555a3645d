import json

import pytest
import transformers

from indexed.errors import TokenizerError
from indexed.text.tokenizer import load_tokenizer
from tests.models import BERT, BERT_CASED, GPT2, folder
from tests.text.tokenizer.samples import check_encodes_like, megatron


def gpt2(path, **options):
    return load_tokenizer(vocab_file=path / "vocab.json", merge_file=path / "merges.txt", **options)


@pytest.mark.parametrize("legacy", [False, True])
def test_gpt2(legacy):
    auto = transformers.AutoTokenizer.from_pretrained(folder(GPT2), split_special_tokens=legacy)
    tokenizer = gpt2(folder(GPT2), legacy=legacy)
    check_encodes_like(tokenizer, auto.encode)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.specials_are_plain_text) == (50257, 50256, legacy)
    assert (tokenizer.special_strings, tokenizer.notes) == (("<|endoftext|>",), ())
    assert tokenizer.decode([*tokenizer.encode("naïve 你好"), 50256]) == "naïve 你好<|endoftext|>"


def test_only_the_old_reader_drops_merges_and_maps_unknown_bytes_to_zero(tmp_path):
    vocabulary = ["<|endoftext|>", "a", "b", "ab", "ba", "aa"]
    (tmp_path / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(vocabulary)}))
    (tmp_path / "merges.txt").write_text("a b\nb a\na a")
    new, old = gpt2(tmp_path), gpt2(tmp_path, legacy=True)
    assert [new.encode(text) for text in ("ab", "ba", "aa")] == [[3], [4], [5]]
    assert [old.encode(text) for text in ("ab", "ba", "aa", "zz")] == [[1, 2], [4], [1, 1], [0, 0]]
    assert "drops a real merge" in old.notes[0]


@pytest.mark.parametrize(
    ("model", "type", "extra", "add"),
    [(BERT, "BertWordPieceLowerCase", 0, True), (BERT_CASED, "BertWordPieceCase", 100, None)],
)
def test_new_wordpiece(model, type, extra, add):
    sentinels = [f"<extra_id_{n}>" for n in range(extra)]
    oracle = megatron(
        "huggingface", folder(model), additional_special_tokens=sentinels, include_special_tokens=bool(add)
    )
    tokenizer = load_tokenizer(type=type, vocab_file=folder(model) / "vocab.txt", add_special_tokens=add)
    check_encodes_like(tokenizer, oracle.tokenize)
    for role in ("vocab_size", "eod", "cls", "sep", "mask", "pad", "bos", "eos"):
        assert getattr(tokenizer, role) == getattr(oracle, role)
    assert tokenizer.sentinels == tuple(range(tokenizer.vocab_size - extra, tokenizer.vocab_size))


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_old_wordpiece(tmp_path, start, newline):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[", "]", "mask", "x", "##x", "a\u2028b", "e"]
    (tmp_path / "vocab.txt").write_bytes((start + newline.join(tokens)).encode())
    tokenizer = load_tokenizer(tmp_path, type="BertWordPieceLowerCase", legacy=True, extra_ids=2)
    expected = {"[MASK] É": [5, 7, 6, 11], "x" * 200: [8] + [9] * 199, "x" * 201: [1], "[EOS]": [5, 1, 6]}
    check_encodes_like(tokenizer, expected.get, list(expected))
    assert (tokenizer.bos, tokenizer.eos, tokenizer.sentinels, tokenizer.vocab_size) == (12, 13, (14, 15), 16)
    assert list(tokenizer.vocabulary().values()).count(15) == 1
    assert tokenizer.decode([8, 9, 14]) == "xx<extra_id_0>"


def test_the_wrong_file_is_named():
    with pytest.raises(TokenizerError, match=r"vocab\.json is not a BERT vocab\.txt"):
        load_tokenizer(type="BertWordPieceCase", vocab_file=folder(GPT2) / "vocab.json")
    with pytest.raises(TokenizerError, match="a merge is two tokens"):
        load_tokenizer(vocab_file=folder(GPT2) / "vocab.json", merge_file=folder(BERT) / "vocab.txt")
