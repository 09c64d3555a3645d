import sys

import pytest
import tiktoken

from indexed.errors import InputError, MissingDependencyError, OptionError
from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.tiktokens import PATTERNS
from tests.text.tokenizer.samples import check_encodes_like, megatron, write_ranks


@pytest.fixture
def ranks(tmp_path):
    return write_ranks(tmp_path / "ranks.json")


@pytest.mark.parametrize(("pattern", "size"), [("v1", 1261), ("v2", 1261), ("v2", 1257)])
def test_new(ranks, pattern, size):
    oracle = megatron("tiktoken", ranks, pattern=pattern, vocab_size=size)
    tokenizer = load_tokenizer(ranks, type="TikTokenizer", tiktoken_pattern=pattern, vocab_size=size)
    assert PATTERNS[pattern] == oracle._tokenizer.tokenizer._pat_str
    check_encodes_like(tokenizer, oracle.tokenize)
    for role in ("vocab_size", "eod", "bos", "pad", "cls", "sep", "mask"):
        assert getattr(tokenizer, role) == getattr(oracle, role)
    assert sorted(tokenizer.vocabulary().values()) == list(range(size))


def test_old_reads_special_tokens_as_text(ranks):
    tokenizer = load_tokenizer(ranks, type="TikTokenizer", vocab_size=1261, legacy=True)
    check_encodes_like(tokenizer, lambda text: [1257, *(1000 + byte for byte in b"<s>")], ["the<s>"])
    assert tokenizer.decode([1257, tokenizer.eod, 3]) == "the</s><SPECIAL_3>"


def test_mistakes_name_their_fix(ranks, monkeypatch):
    with pytest.raises(OptionError, match="pass `vocab_size=1261`"):
        load_tokenizer(ranks, type="TikTokenizer")
    with pytest.raises(OptionError, match="include <unk>"):
        load_tokenizer(ranks, type="TikTokenizer", special_tokens=["<s>"])
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    with pytest.raises(MissingDependencyError, match="pip install tiktoken"):
        load_tokenizer(ranks, type="TikTokenizer")


def test_a_named_encoding_refuses_special_tokens(monkeypatch):
    single_bytes = {bytes([value]): value for value in range(256)}
    encoding = tiktoken.Encoding(
        "tiny", pat_str=r"\S+|\s+", mergeable_ranks=single_bytes, special_tokens={"<|endoftext|>": 256}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "tiny", encoding)
    tokenizer = load_tokenizer(type="TiktokenTokenizer", vocab_file="tiny")
    check_encodes_like(tokenizer, encoding.encode, ["", "a 你"])
    assert (tokenizer.eod, tokenizer.vocab_size) == (256, 257)
    with pytest.raises(InputError, match="endoftext"):
        tokenizer.encode("a<|endoftext|>")
