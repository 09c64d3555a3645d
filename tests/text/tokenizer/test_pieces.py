import pytest
from sentencepiece import SentencePieceProcessor

from indexed.errors import TokenizerError
from indexed.text.tokenizer import load_tokenizer
from tests.text.tokenizer.samples import check_encodes_like, megatron, train_sentencepiece


@pytest.fixture(scope="module", params=["unigram", "bpe"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("pieces") / "tokenizer.model"
    return train_sentencepiece(path, model_type=request.param, user_defined_symbols=["<SEP>", "<sep>"])


@pytest.fixture
def library(model):
    return SentencePieceProcessor(model_file=str(model))


@pytest.mark.parametrize(
    "type", [None, "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"]
)
def test_the_new_types_are_plain(model, type):
    oracle, tokenizer = megatron("sentencepiece", model), load_tokenizer(model, type=type)
    check_encodes_like(tokenizer, oracle.tokenize)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.bos) == (oracle.vocab_size, oracle.eod, oracle.bos)
    assert tokenizer.decode([1, *tokenizer.encode("the fox"), 2]) == "<s>the fox</s>"


def test_the_new_types_with_special_tokens(model):
    tokens = ["<EOD>", "</s>", "<mask>", "<mask><s>"]
    oracle = megatron("sentencepiece", model, legacy=True, special_tokens=tokens)
    tokenizer = load_tokenizer(model, special_tokens=tokens)
    check_encodes_like(tokenizer, oracle.tokenize)
    assert tokenizer.vocab_size == oracle.vocab_size


def test_the_old_type_appends_what_is_missing(model, library):
    size, encode = len(library), library.encode
    tokenizer = load_tokenizer(model, type="SentencePieceTokenizer", legacy=True, extra_ids=2)
    assert (tokenizer.cls, tokenizer.eod, tokenizer.mask, tokenizer.pad) == tuple(range(size, size + 4))
    assert (tokenizer.sep, tokenizer.bos, tokenizer.eos) == (3, 1, 2)
    assert (tokenizer.sentinels, tokenizer.vocab_size) == ((size + 4, size + 5), size + 6)
    expected = [*encode("the"), size + 1, *encode(" 你"), 2, size + 5, *encode("fox")]
    check_encodes_like(tokenizer, lambda text: expected, ["the<EOD> 你</s><extra_id_1>fox"])
    assert sorted(tokenizer.vocabulary().values()) == list(range(size + 6))


@pytest.mark.parametrize(
    ("options", "bos"),
    [({}, [1]), ({"add_bos": True}, [1]), ({"add_bos": False}, []), ({"add_special_tokens": False}, [])],
)
def test_the_old_llama_adds_a_bos_unless_told_not_to(model, library, options, bos):
    tokenizer = load_tokenizer(model, type="Llama2Tokenizer", legacy=True, **options)
    check_encodes_like(tokenizer, lambda text: bos + library.encode(text))


def test_yuan(model, library):
    size, encode = len(library), library.encode
    tokenizer = load_tokenizer(model.parent, type="Yuan")
    assert (tokenizer.eod, tokenizer.sep, tokenizer.pad, tokenizer.vocab_size) == (
        size,
        4,
        size + 1,
        size + 15,
    )
    expected = [*encode("the"), 4, *encode("fox"), 0, size + 14]
    check_encodes_like(tokenizer, lambda text: expected, ["the<sep>fox<unk><empty_output>"])
    check_encodes_like(tokenizer, lambda text: [*encode("a "), size + 1, *encode("</s>")], ["a <pad></s>"])


def test_neox_ends_documents_with_endoftext(model, tmp_path):
    assert load_tokenizer(type="SPMTokenizer", vocab_file=model).eod is None
    having_it = train_sentencepiece(tmp_path / "m.model", user_defined_symbols=["<|endoftext|>"])
    assert load_tokenizer(type="SPMTokenizer", vocab_file=having_it).eod == 3


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n"])
def test_another_kind_of_file_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(TokenizerError, match="not a SentencePiece model"):
        load_tokenizer(tmp_path / "tokenizer.model")
