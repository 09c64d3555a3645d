import pickle

import pytest

from indexed.text.engines.choice import choose_engine
from indexed.text.engines.rows import split
from indexed.text.tokenizer import load_tokenizer
from tests.models import BERT, BERT_CASED, folder

# The tokens that Megatron-LM 23.06 gives, uncased and cased.
CASES = {
    "A b.": ("a b .", "A b ."),
    "ΑΣ Σ ΑΣ.Α": ("α ##ς σ α ##σ . α", "Α ##Σ Σ Α ##Σ . Α"),
    "Α\u200dΣ": ("α ##ς", "Α ##Σ"),
    "É\x00\x85\ufffd\u2028b": ("e b", "É b"),
    "a\ue000b c": ("[UNK] c", "[UNK] c"),  # Private use.
    "a\U0002b820b": ("a [UNK] b", "a [UNK] b"),  # The first ideograph of extension E.
    "a\u2e43b": ("a [UNK] b", "a [UNK] b"),  # Punctuation, a format character and a mark of Unicode 9.
    "a\u08e2b": ("ab", "a ##b"),
    "a\u1dfbb": ("ab", "[UNK]"),
}


@pytest.mark.parametrize(
    ("model", "type", "column"), [(BERT, "BertWordPieceLowerCase", 0), (BERT_CASED, "BertWordPieceCase", 1)]
)
def test_both_engines_class_characters_as_python_does(model, type, column):
    loaded = load_tokenizer(type=type, vocab_file=folder(model) / "vocab.txt", legacy=True)
    tokenizer, vocabulary = pickle.loads(pickle.dumps(loaded)), loaded.vocabulary()
    expected = [[vocabulary[token] for token in tokens[column].split()] for tokens in CASES.values()]
    assert list(map(tokenizer.encode, CASES)) == expected
    choice = choose_engine(tokenizer)
    engine = choice.start()
    assert [row.tolist() for row in split(engine.encode(list(CASES)))] == expected
    assert (choice.name, engine.encode(["Plain text.", "Café, οδος, 中文"]).left_to_reference) == (
        "kernels",
        0,
    )
    assert tokenizer.notes == ()


def test_final_sigma_is_left_to_the_reference_when_no_other_context_shows_it(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nας\nασ\n", encoding="utf-8")
    choice = choose_engine(load_tokenizer(tmp_path, type="BertWordPieceLowerCase", legacy=True))
    assert (choice.name, choice.start().encode(["ΑΣ"]).ids.tolist()) == ("kernels", [5])
