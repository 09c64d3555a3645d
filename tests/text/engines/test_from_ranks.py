"""The tiktoken types give the ids of tiktoken."""

from base64 import b64encode

import pytest
import tiktoken

from indexed.errors import InputError
from indexed.text.engines import choose_engine
from indexed.text.engines.program import build_program
from indexed.text.engines.stages import Unsupported
from indexed.text.tokenizer import load_tokenizer
from tests.text.engines.differential import PROSE, Comparison, awkward_texts, long_words
from tests.text.engines.structures import megatron_ranks, ranked_tokens


def check(tokenizer, specials=()):
    Comparison(tokenizer).check([*PROSE, *awkward_texts(0, ["zebra", *specials], 900), *long_words(0)])


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_megatrons_list_of_ranks(tmp_path, pattern, legacy):
    check(megatron_ranks(tmp_path, tiktoken_pattern=pattern, legacy=legacy), ["<s>", "<SPECIAL_19>", "<SP"])


def test_a_named_encoding_still_refuses_its_special_tokens(monkeypatch):
    ranks = {token: rank for rank, token in enumerate(ranked_tokens())}
    pattern = r"'(?i:[sdmt]|ll)| ?\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
    encoding = tiktoken.Encoding(
        "small", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": len(ranks)}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "small", encoding)
    check(tokenizer := load_tokenizer("small", type="TiktokenTokenizer"))
    choice = choose_engine(tokenizer)
    assert choice.reason is None
    with pytest.raises(InputError, match="the text contains"):
        choice.start().encode(["a", "a<|endoftext|>"])


def test_special_tokens_that_start_alike_are_refused(tmp_path):
    tokenizer = megatron_ranks(
        tmp_path, legacy=False, special_tokens=[*megatron_ranks(tmp_path).special_strings[:7], "<s>>"]
    )
    with pytest.raises(Unsupported, match="starts with another"):
        build_program(tokenizer)


@pytest.mark.parametrize("preset", ["llama3", "llama4", "qwen"])
def test_rank_files(tmp_path, preset):
    lines = (b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(ranked_tokens()))
    (path := tmp_path / "ranks").write_bytes(b"".join(lines))
    check(load_tokenizer(path, preset=preset), ["<|end_of_text|>", "<|endoftext|>", "<|extra_1|>", "\u0338"])
