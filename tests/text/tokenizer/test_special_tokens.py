"""`special_tokens_as_text`, for each kind of tokenizer."""

import pytest
import sentencepiece
import tokenizers

from indexed.errors import TokenizerError
from indexed.text.engines import choose_engine
from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.recorded import reload_tokenizer
from tests.commands import write_jsonl
from tests.models import BERT, GPT2, T5, folder
from tests.text.tokenizer.samples import TEXTS, check_encodes_like, train_sentencepiece, write_ranks


def both(*name, **options):
    usual = load_tokenizer(*name, **options)
    plain = load_tokenizer(*name, special_tokens_as_text=True, **options)
    assert plain.describe().differs_from(usual.describe())
    assert (plain.eod, plain.vocabulary()) == (usual.eod, usual.vocabulary())
    assert reload_tokenizer(plain.describe()).describe() == plain.describe()
    spelling = f"a {usual.decode([usual.eod])}"
    assert usual.eod in usual.encode(spelling)
    assert usual.eod not in plain.encode(spelling)
    return plain


@pytest.mark.parametrize("model", [GPT2, BERT])
def test_a_tokenizer_json(model):
    oracle = tokenizers.Tokenizer.from_file(str(folder(model) / "tokenizer.json"))
    oracle.encode_special_tokens = True
    plain = both(folder(model) / "tokenizer.json", add_special_tokens=False)
    check_encodes_like(plain, lambda text: oracle.encode(text, add_special_tokens=False).ids)


def test_a_unigram_model_does_not_find_them_itself():
    plain = both(folder(T5) / "tokenizer.json", add_special_tokens=False)
    oracle = sentencepiece.SentencePieceProcessor(str(folder(T5) / "spiece.model"))
    check_encodes_like(plain, oracle.encode, ["a </s> b<pad>"])
    engine = choose_engine(plain)
    assert engine.name == "kernels"
    assert engine.start().encode(TEXTS).ids.tolist() == plain.encode_batch(TEXTS).ids.tolist()


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_sentencepiece_cuts_at_none_and_matches_none(tmp_path, kind):
    model = train_sentencepiece(tmp_path / "a.model", model_type=kind, user_defined_symbols=["<eod>"])
    twin = train_sentencepiece(tmp_path / "b.model", model_type=kind, control_symbols=["<eod>"])
    oracle = sentencepiece.SentencePieceProcessor(str(twin))
    check_encodes_like(both(model, type="Yuan"), oracle.encode, [*TEXTS, "a<eod><sep> b"])
    check_encodes_like(both(model, eod="<eod>"), oracle.encode, ["a<eod> b"])


def test_tiktoken(tmp_path):
    plain = both(write_ranks(tmp_path / "ranks.json"), type="TikTokenizer", vocab_size=1261)
    check_encodes_like(plain, lambda text: [1257, *(1000 + byte for byte in b"<s>")], ["the<s>"])


def test_a_model_that_gives_the_id_all_the_same_is_refused(tmp_path):
    built = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "</s>": 1}, unk_token="<unk>"))
    built.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    built.add_special_tokens(["</s>"])
    built.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(TokenizerError, match="gives the id of '</s>' for plain text too"):
        load_tokenizer(tmp_path / "tokenizer.json", special_tokens_as_text=True)


def test_the_summary_names_the_flag(tmp_path, cli):
    source = write_jsonl(tmp_path / "a.jsonl", ["a</s>"])
    words = ["preprocess", "--input", source, "--output-prefix", tmp_path / "o", "--engine", "reference"]
    words += ["--tokenizer", write_ranks(tmp_path / "r.json"), "--tokenizer-type", "TikTokenizer"]
    words += ["--vocab-size", 1261, "--force"]
    assert "each encoded as one id. --special-tokens-as-text encodes" in cli(*words)[1]
    assert "in 1, encoded as plain text" in cli(*words, "--special-tokens-as-text")[1]
