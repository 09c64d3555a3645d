import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexed.errors import InputError, OptionError, TokenizerError
from indexed.text.tokenizer import load_tokenizer
from tests.text.tokenizer.samples import check_encodes_like, megatron


@given(st.lists(st.text()), st.booleans())
def test_bytes_round_trip(texts, add_bos):
    tokenizer = load_tokenizer("bytes", add_bos=add_bos)
    check_encodes_like(tokenizer, lambda text: [257] * add_bos + list(text.encode()), texts)
    for text in texts:
        assert (
            tokenizer.decode([*tokenizer.encode(text), tokenizer.eod]) == "<bos>" * add_bos + text + "<eod>"
        )


def test_bytes_with_sentinels_and_neoxs_variant():
    tokenizer = load_tokenizer("bytes", extra_ids=2)
    assert (tokenizer.sentinels, sorted(tokenizer.vocabulary().values())) == ((262, 263), list(range(264)))
    neox = load_tokenizer(type="CharLevelTokenizer")
    assert (neox.encode("é"), neox.eod, neox.vocab_size) == ([195, 169], 0, 512)


def test_null():
    oracle, tokenizer = megatron("null", vocab_size=100), load_tokenizer(type="NullTokenizer", vocab_size=100)
    check_encodes_like(tokenizer, oracle.tokenize, ["0", "5 007 100", "3 4\n"])
    assert (tokenizer.eod, tokenizer.vocab_size, tokenizer.encode("")) == (oracle.eod, oracle.vocab_size, [])


@pytest.mark.parametrize(
    ("text", "named"), [("1 two", "two"), ("1  2", "single"), ("101", "101"), ("-1", "-1")]
)
def test_null_refuses_what_is_no_id(text, named):
    with pytest.raises(InputError, match=named):
        load_tokenizer(type="NullTokenizer", vocab_size=100).encode(text)


def test_a_tokenizer_passes_through_unchanged():
    tokenizer = load_tokenizer("bytes")
    assert load_tokenizer(tokenizer) is tokenizer
    with pytest.raises(OptionError, match="already loaded"):
        load_tokenizer(tokenizer, extra_ids=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "SFTTokenizer"}, "conversations"),
        ({"type": "GPT2"}, "choose from .*GPT2BPETokenizer"),
        ({"type": "NullTokenizer"}, "`vocab_size`"),
        ({"type": "HuggingFaceTokenizer"}, "`name`"),
        ({"type": "Llama2Tokenizer"}, "`name`"),
        ({"type": "CharLevelTokenizer", "extra_ids": 1}, "cannot take new tokens"),
        ({"vocab_file": "vocab.txt"}, "`type`"),
        ({"merge_file": "merges.txt"}, "both"),
        ({"name": ""}, "empty"),
        ({"name": 7}, "name or path"),
        ({"name": "bytes", "eod": "</s>"}, "</s>"),
        ({"name": "bytes", "eod": 262}, "262"),
        ({"name": "bytes", "special_tokens": "<a>"}, "a list"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(OptionError, match=message):
        load_tokenizer(**options)


def test_what_a_tokenizer_lacks_is_named():
    with pytest.raises(TokenizerError, match="no BOS"):
        load_tokenizer(type="CharLevelTokenizer", add_bos=True)
    with pytest.raises(TokenizerError, match="id 300"):
        load_tokenizer("bytes").decode([300])
