import argparse

import pytest

from indexed.cli.tokenizer_flags import add_tokenizer_flags, tokenizer_from_flags
from indexed.errors import OptionError
from tests.models import BERT, GPT2, folder
from tests.text.tokenizer.samples import train_sentencepiece, write_ranks

WORDPIECE = "--tokenizer-type BertWordPieceLowerCase"


def load(*words, legacy=False):
    """Strings are split at spaces, and paths are kept whole."""
    parser = argparse.ArgumentParser()
    add_tokenizer_flags(parser)
    argv = [part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])]
    return tokenizer_from_flags(parser.parse_args(argv), legacy=legacy)


@pytest.fixture
def pieces(tmp_path):
    return "--tokenizer-type Llama2Tokenizer --tokenizer-model", train_sentencepiece(tmp_path / "m.model")


def test_needless_flags_change_nothing():
    needless = (
        "--tokenizer-hf-use-fast --tokenizer-hf-no-use-fast --use-gigatoken --no-pad-vocab-size "
        "--vocab-size 786 --padded-vocab-size 512 --vocab-extra-ids 100 --trust-remote-code"
    )
    flagged, plain = load("--tokenizer bytes", needless).identity(), load("--tokenizer bytes").identity()
    assert flagged | {"arguments": None} == plain | {"arguments": None}


def test_both_ways_to_ask_for_the_older_generation():
    files = ("--tokenizer-type GPT2BPETokenizer --tokenizer-model", folder(GPT2))
    assert load(*files).encode("<|endoftext|>") == [50256]
    for old in (load(*files, legacy=True), load(*files, "--legacy-tokenizer --tokenizer-special-tokens <a>")):
        assert (old.encode("<|endoftext|>"), old.vocab_size) == ([27, 91, 437, 1659, 5239, 91, 29], 50257)


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("", [101, 1037, 102]),
        ("--tokenizer-hf-no-include-special-tokens", [1037]),
        ("--no-add-bos", [1037, 102]),
        (WORDPIECE, [1037]),
        (f"{WORDPIECE} --add-bos", [101, 1037]),
        (f"{WORDPIECE} --tokenizer-hf-include-special-tokens", [101, 1037, 102]),
        (
            f"{WORDPIECE} --tokenizer-hf-include-special-tokens --legacy-tokenizer",
            [1037],
        ),
    ],
)
def test_what_surrounds_a_text(flags, ids):
    assert load("--tokenizer-model", folder(BERT), flags).encode("a") == ids


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (101, 100, None)),
        ("--null-tokenizer-eod-id 0", (100, 0, None)),
        ("--null-tokenizer-pad-id 7", (100, 99, 7)),
    ],
)
def test_null_follows_the_version_that_has_the_flags(flags, expected):
    tokenizer = load("--tokenizer-type NullTokenizer --vocab-size 100", flags)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.pad) == expected


def test_tiktoken_flags(tmp_path):
    tokenizer = load(
        "--tokenizer-type TikTokenizer --vocab-size 271 --tiktoken-num-special-tokens 10",
        "--tiktoken-pattern v1",
        "--legacy-tokenizer --tiktoken-special-tokens </s> <s> <unk> --tokenizer-model",
        write_ranks(tmp_path / "ranks.json"),
    )
    assert (tokenizer.eod, tokenizer.encode("eB")) == (0, [269])


def test_special_tokens_for_sentencepiece(pieces):
    flags = "--tokenizer-special-tokens <end> --eod-token <end>"
    with pytest.raises(OptionError, match="--tokenizer-sentencepiece-legacy"):
        load(*pieces, flags)
    tokenizer = load(*pieces, flags, "--tokenizer-sentencepiece-legacy")
    assert tokenizer.encode("<end>") == [tokenizer.eod] == [load(*pieces).vocab_size]


def test_flags_that_cannot_be_honoured_are_errors(pieces, tmp_path):
    flag = "--no-tokenizer-sentencepiece-ignore-extra-whitespaces"
    with pytest.raises(OptionError, match="collapses spaces"):
        load(*pieces, flag)
    keeping = train_sentencepiece(tmp_path / "keeps.model", remove_extra_whitespaces=False)
    assert load("--tokenizer", keeping, flag).identity() == load("--tokenizer", keeping).identity()

    metadata = tmp_path / "metadata.json"
    metadata.write_text('{"library": "sentencepiece", "class_path": null}')
    assert load(*pieces, "--tokenizer-metadata", metadata).identity() == load(*pieces).identity()
    for content in ('{"library": "tiktoken"}', '{"library": "sentencepiece", "class_path": "mine"}', "{"):
        metadata.write_text(content)
        with pytest.raises(OptionError, match="--tokenizer-metadata"):
            load(*pieces, "--tokenizer-metadata", metadata)


def test_contradictions():
    with pytest.raises(OptionError, match="pass one"):
        load("--tokenizer bytes --tokenizer-model gpt2")
    with pytest.raises(OptionError, match="contradict"):
        load("--tokenizer-hf-include-special-tokens --tokenizer-hf-no-include-special-tokens")
