"""Tokenizers that models use, as a user loads them."""

import pytest

from indexed.text.engines import choose_engine
from indexed.text.engines.program import cached_program
from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.presets import PRESETS
from tests import models
from tests.text.engines.differential import FUZZ, PROSE, Comparison, awkward_texts, long_words

# Garay and Tulu-Tigalari from Unicode 16; Tolong Siki and the end of Arabic Extended-B from 17.
RECENT = [*range(0x10D40, 0x10D90), *range(0x11380, 0x113E3), *range(0x11DB0, 0x11DEA), *range(0x880, 0x8A0)]
USUAL_WHEEL_FILES = ["mistral/tokenizer.model", "tekken/tekken.json", "deepseek/tokenizer.json"]


def check(tokenizer, *, by_reference=0.0):
    choice = choose_engine(tokenizer)
    assert (choice.name, choice.reason) == ("kernels", None)
    comparison = Comparison(tokenizer, cached_program(tokenizer, choice.key))
    comparison.check([*PROSE, "Привет, 世界. Ελλάδα, 한국어, हिन्दी, déjà vu", *long_words(0)[:11]])
    comparison.check([f"{each}'s a{each}b e{each}\u0323" for each in map(chr, RECENT)])
    specials = tokenizer.special_strings
    texts = awkward_texts(11, specials[:1] + specials[-1:], count=300 * FUZZ)
    batch = comparison.check(texts, by_reference=by_reference)
    assert batch.with_specials == sum(any(special in text for special in specials) for text in texts)


@pytest.mark.parametrize(
    ("model", "file"),
    [
        (models.GPT2, "tokenizer.json"),  # Its model has no `type`.
        (models.SMOL, "tokenizer.json"),
        (models.T5, "tokenizer.json"),
        (models.T5, "spiece.model"),
        (models.XLMR, "tokenizer.json"),
    ],
)
def test_files_from_the_hub(model, file):
    check(load_tokenizer(models.folder(model) / file))


@pytest.mark.parametrize("model", [models.T5, models.SMOL, models.XLMR] if FUZZ > 1 else [models.T5])
def test_as_auto_tokenizer_builds_them(model):
    check(load_tokenizer(models.folder(model)))


@pytest.mark.parametrize("name", models.IN_WHEELS if FUZZ > 1 else USUAL_WHEEL_FILES)
def test_files_from_wheels(name):
    family = name.split("/")[0]
    check(load_tokenizer(models.from_wheel(name), preset=family if family in PRESETS else None))


@pytest.mark.parametrize(
    ("kind", "model", "files", "legacy"),
    [
        ("GPT2BPETokenizer", models.GPT2, {"vocab_file": "vocab.json", "merge_file": "merges.txt"}, True),
        ("BertWordPieceLowerCase", models.BERT, {"vocab_file": "vocab.txt"}, False),
        ("BertWordPieceLowerCase", models.BERT, {"vocab_file": "vocab.txt"}, True),
        ("BertWordPieceCase", models.BERT_CASED, {"vocab_file": "vocab.txt"}, False),
        ("BertWordPieceCase", models.BERT_CASED, {"vocab_file": "vocab.txt"}, True),
    ],
)
def test_vocabulary_files(kind, model, files, legacy):
    paths = {option: models.folder(model) / name for option, name in files.items()}
    lowercases_in_python = legacy and kind == "BertWordPieceLowerCase"  # Which has two forms of sigma.
    check(load_tokenizer(type=kind, legacy=legacy, **paths), by_reference=0.3 if lowercases_in_python else 0)
