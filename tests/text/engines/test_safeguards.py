"""The allow-list, the probe, the screen and the audit, each shown a fault that it must catch."""

import pickle
import subprocess
import sys

import pytest
from indexed.text.engines.accelerators import Gigatoken, Tokie
from indexed.text.engines.screen import StringFinder

from indexed.errors import OptionError
from indexed.text.engines import EngineMismatchError, accelerators, choice, choose_engine
from indexed.text.tokenizer import load_tokenizer
from tests import models
from tests.text.engines.structures import Plain, allowed, byte_level, config, split_by


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INDEXED_CACHE_DIR", str(tmp_path))


def lie(monkeypatch, accelerator, seen, taken_for):
    honest = accelerator.encode
    monkeypatch.setattr(
        accelerator, "encode", lambda self, texts: honest(self, [t.replace(seen, taken_for) for t in texts])
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: Plain(config(models.T5)),
        lambda: Plain(config(models.SMOL)),
        lambda: Plain(config(models.GPT2, pre_tokenizer=byte_level(add_prefix_space=True))),
        lambda: Plain(config(models.GPT2, pre_tokenizer=split_by(r"\w+|\W"))),
        lambda: Plain(config(models.GPT2, normalizer={"type": "NFKC"})),
        lambda: load_tokenizer("bytes"),
    ],
)
def test_other_structures_run_on_the_reference(build):
    tokenizer = build()
    chosen = choose_engine(tokenizer)
    assert chosen.name == "reference"
    assert "no accelerator" in chosen.reason
    assert chosen.start().encode(["a 12"]).ids.tolist() == tokenizer.encode("a 12")


def test_modes():
    assert choose_engine(allowed("gpt2"), "reference").name == "reference"
    with pytest.raises(OptionError, match="'fast'"):
        choose_engine(allowed("gpt2"), "fast")


@pytest.mark.parametrize(("version", "words"), [(None, "not installed"), ("0.11.0", "version 0.11.0")])
def test_only_the_tested_version_is_used(monkeypatch, version, words):
    monkeypatch.setattr(choice, "_installed_version", lambda library: version)
    chosen = choose_engine(allowed("gpt2"))
    assert chosen.name == "reference"
    assert words in chosen.reason


@pytest.mark.parametrize(
    ("name", "accelerator", "seen", "taken_for"),
    [
        ("gpt2", Gigatoken, " \n\n", "\n\n"),
        ("gpt2", Gigatoken, "'Ll", "'ll"),
        ("bert", Tokie, "a" * 101, "a"),
    ],
)
def test_the_probe_catches_a_liar(empty_cache, monkeypatch, name, accelerator, seen, taken_for):
    lie(monkeypatch, accelerator, seen, taken_for)
    chosen = choose_engine(allowed(name))
    assert chosen.name == "reference"
    assert "differs from the reference" in chosen.reason


@pytest.mark.parametrize("seen", ["ж", "\U0001d11e", "\ufeff", "\x01", "[MASK]"])
def test_the_screen_routes_around_a_liar(empty_cache, monkeypatch, seen):
    lie(monkeypatch, Tokie, seen, "zz")
    tokenizer, texts = allowed("bert"), ["plain", f"a {seen} b", "déjà 😀", seen]
    batch = choose_engine(tokenizer).start().encode(texts)
    assert batch.screened == 2
    assert batch.ids.tolist() == tokenizer.encode_batch(texts).ids.tolist()


@pytest.mark.parametrize(("name", "accelerator"), [("gpt2", Gigatoken), ("bert", Tokie)])
def test_the_audit_catches_a_liar(monkeypatch, name, accelerator):
    encoder = choose_engine(allowed(name)).start()
    assert encoder.encode(["honest"]).audited == 1
    lie(monkeypatch, accelerator, "right", "wrong")
    with pytest.raises(EngineMismatchError, match="`engine='reference'`") as caught:
        encoder.encode(["one", "two", "all right", "four"])
    assert pickle.loads(pickle.dumps(caught.value)).index == 2


def test_a_cached_choice_pickles_and_loads_no_accelerator():
    vocab = str(models.folder(models.BERT) / "vocab.txt")
    chosen = choose_engine(load_tokenizer(type="BertWordPieceLowerCase", vocab_file=vocab))
    assert pickle.loads(pickle.dumps(chosen)).start().encode(["hello"]).ids.tolist() == [7592]
    script = (
        "import sys; from indexed.text import engines, tokenizer;"
        "loaded = tokenizer.load_tokenizer(type='BertWordPieceLowerCase', vocab_file=sys.argv[1]);"
        "print(engines.choose_engine(loaded).name, 'tokie' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, vocab], text=True) == "tokie 0.1.4 False\n"


def test_the_word_cache_is_cleared_when_memory_grows_and_only_then(monkeypatch):
    resident, loads, load = [0], [], accelerators._load_gigatoken
    monkeypatch.setattr(Gigatoken, "_memory", lambda self: resident[0])
    encoder = choose_engine(allowed("gpt2")).start()
    monkeypatch.setattr(accelerators, "_load_gigatoken", lambda json: loads.append(1) or load(json))
    # A huge text holds 900 MB for a while. Once it has gone, the usual limit applies again.
    for megabytes, expected_loads in [(50, 0), (900, 1), (900, 1), (10, 1), (90, 1), (200, 2)]:
        resident[0] = megabytes << 20
        assert encoder.encode(["Hello world"]).ids.tolist() == [15496, 995]
        assert len(loads) == expected_loads


def test_strings_are_found_literally():
    finder = StringFinder(["<|a|>", "[X]", "eos", ""])
    assert finder.find(["a", "x<|a|>", "X", "[X]eos", "<|a|", "videos"]) == {1, 3, 5}
