"""Every entry of the allow-list gives the ids of `tokenizers`."""

import random
import sys
import unicodedata
from functools import cache
from pydoc_data.topics import topics

import pytest

from indexed.text.engines import choose_engine, encoder, rows
from indexed.text.engines.probe import FRAGMENTS, mixed_texts
from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.base import Encoded
from tests import models
from tests.text.engines.structures import ALLOWED, allowed

every_structure = pytest.mark.parametrize("name", ALLOWED)


@cache
def started(name):
    choice = choose_engine(allowed(name))
    assert (choice.name, choice.reason) == (
        "tokie 0.1.4" if "bert-" in name + "-" else "gigatoken 0.10.0",
        None,
    )
    return choice.start()


@cache
def characters_of_every_kind():
    kinds = {}
    for character in map(chr, range(sys.maxunicode // 8)):
        kind = unicodedata.category(character), unicodedata.combining(character) > 0
        kinds.setdefault((*kind, unicodedata.is_normalized("NFD", character)), []).append(character)
    generator = random.Random(0)
    return tuple(
        c for kind, found in kinds.items() if kind[0] != "Cs" for c in generator.choices(found, k=12)
    )


def checked(engine, tokenizer, texts):
    batch = engine.encode(texts)
    actual = [row.tolist() for row in rows.split(Encoded(batch.ids, batch.lengths))]
    assert [text[:80] for text, ids in zip(texts, actual, strict=True) if ids != tokenizer.encode(text)] == []
    return batch


@every_structure
def test_prose_needs_no_reference(name):
    texts = ["", *list(topics.values())[:12], "", "Привет, 世界. Ελλάδα, 한국어, हिन्दी, déjà vu"]
    assert checked(started(name), allowed(name), texts).screened == 0


@every_structure
def test_mixtures_of_awkward_characters_and_special_tokens(name):
    specials = allowed(name).special_strings
    texts = mixed_texts(FRAGMENTS + specials[:2] + specials[-1:], 800, seed=11)
    texts += mixed_texts(FRAGMENTS * 8 + characters_of_every_kind(), 800, seed=12)
    batch = checked(started(name), allowed(name), texts)
    assert batch.screened < len(texts) / 2
    assert batch.with_specials == sum(any(special in text for special in specials) for text in texts) > 0


@every_structure
def test_cutting_long_texts_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(started(name).accelerator, "piece_characters", 1)
    monkeypatch.setattr(encoder, "ROUND_CHARACTERS", 500)
    fragments = FRAGMENTS + ("a b", "中。", "\x04") * 8 + allowed(name).special_strings[-1:] * 4
    checked(started(name), allowed(name), ["", *mixed_texts(fragments, 500, seed=13), ""])


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_long_texts_with_nowhere_to_cut(name):
    checked(started(name), allowed(name), ["Ŗ" * 33001, "ab," * 22001, "é\xa0" * 17001])


@pytest.mark.parametrize("name", ["gpt2", "llama3", "qwen2", "bert"])
def test_recent_unicode_beside_contractions_and_marks(name):
    # Garay and Tulu-Tigalari from Unicode 16; Tolong Siki and the end of Arabic Extended-B from 17.
    codes = [
        *range(0x10D40, 0x10D90),
        *range(0x11380, 0x113E3),
        *range(0x11DB0, 0x11DEA),
        *range(0x880, 0x8A0),
    ]
    texts = [f"{chr(code)}'s a{chr(code)}b e{chr(code)}\u0323" for code in codes] + ["\U00011935\U00011930"]
    checked(started(name), allowed(name), texts)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize("texts", [[], [""], ["", ""]])
def test_empty_batches(name, texts):
    checked(started(name), allowed(name), texts)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("kind", "model", "files"),
    [
        ("GPT2BPETokenizer", models.GPT2, {"vocab_file": "vocab.json", "merge_file": "merges.txt"}),
        ("BertWordPieceLowerCase", models.BERT, {"vocab_file": "vocab.txt"}),
        ("BertWordPieceCase", models.BERT_CASED, {"vocab_file": "vocab.txt"}),
    ],
)
def test_vocabulary_files_are_accelerated(kind, model, files, legacy):
    paths = {option: models.folder(model) / name for option, name in files.items()}
    tokenizer = load_tokenizer(type=kind, legacy=legacy, **paths)
    choice = choose_engine(tokenizer)
    assert choice.reason is None
    checked(choice.start(), tokenizer, ["a<|endoftext|>b [SEP] Ünï", "x" * 150, "x" * 201])
