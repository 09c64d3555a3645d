"""A tokenizer's large content is read only on use, and is never lost."""

import pickle
import shutil
import subprocess
import sys

import pytest
import tokenizers

from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.base import Backend
from indexed.text.tokenizer.facts import installed
from indexed.text.tokenizer.files import content_digest, digest
from tests.models import BERT, folder
from tests.text.tokenizer.samples import train_sentencepiece, write_ranks

TEXT = "the quick fox"


@pytest.fixture(params=["json", "sentencepiece", "tiktoken"])
def arguments(request, tmp_path, monkeypatch):
    monkeypatch.setenv("INDEXED_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / ("a.model" if request.param == "sentencepiece" else "a.json")
    if request.param == "json":
        return {"name": str(shutil.copy(folder(BERT) / "tokenizer.json", path)), "add_bos": False}
    if request.param == "sentencepiece":
        return {"name": str(train_sentencepiece(path)), "type": "Yuan"}
    return {"name": str(write_ranks(path)), "type": "TikTokenizer", "vocab_size": 1261}


def test_a_second_load_imports_no_library_and_reads_no_payload(arguments):
    installed.cache_clear()
    load_tokenizer(**arguments)
    script = f"""
import pickle, sys, indexed
sys.addaudithook(lambda event, values: event == "open" and ".payload" in str(values[0]) and print(values))
pickle.loads(pickle.dumps(indexed.load_tokenizer(**{arguments!r}).for_this_machine())).describe()
print({{"tokenizers", "sentencepiece", "tiktoken", "importlib.metadata"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_plain_pickle_needs_neither_the_cache_nor_the_file(arguments, tmp_path):
    expected = load_tokenizer(**arguments).encode(TEXT)
    pickled = pickle.dumps(load_tokenizer(**arguments))
    shutil.rmtree(tmp_path)
    assert pickle.loads(pickled).encode(TEXT) == expected


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_a_lost_payload_is_made_again(arguments, tmp_path, damage):
    tokenizer = load_tokenizer(**arguments)
    pickled = pickle.dumps(tokenizer.for_this_machine())
    (payload,) = tmp_path.glob("cache/tokenizers/*.payload")
    damage(payload)
    assert pickle.loads(pickled).encode(TEXT) == tokenizer.encode(TEXT)


def test_a_pickle_of_the_first_release_holds_the_content_itself(arguments):
    tokenizer = load_tokenizer(**arguments | {"add_bos": None})
    state = tokenizer.__getstate__()
    content = state.pop("_payload").content
    if arguments.get("type") == "Yuan":
        state["_model"] = content
    elif arguments.get("type"):
        state["_tokens"] = list(tokenizer.backend().ranks)
    else:
        state["_backend"] = Backend()
        plain = state.pop("_splits_special_tokens")
        vars(state["_backend"]).update(json=content.decode(), specials_are_plain_text=plain)
    old = object.__new__(type(tokenizer))
    old.__setstate__(state)
    assert old.encode(TEXT) == tokenizer.encode(TEXT)


def test_a_large_file_is_read_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("indexed.text.tokenizer.files._SETTLED_SECONDS", -1)
    for content in (bytes(2 << 20), bytes(3 << 20)):
        (tmp_path / "a").write_bytes(content)
        assert content_digest(tmp_path / "a") == digest(content)
    monkeypatch.setattr("indexed.text.tokenizer.files.digest", None)
    assert content_digest(tmp_path / "a") == digest(content)


@pytest.mark.parametrize("first", ["a", " ", "#version"])
def test_merges_keep_their_meaning_in_the_compact_form(tmp_path, first):
    spelled = [first[:end] for end in range(2, len(first) + 1)]
    merges = [*((each[:-1], each[-1]) for each in spelled), (first, "b")]
    vocabulary = {token: n for n, token in enumerate([*sorted({*first, "b"}), *spelled, f"{first}b"])}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges)).save(str(tmp_path / "a.json"))
    assert load_tokenizer(tmp_path / "a.json").encode(f"{first}b") == [len(vocabulary) - 1]
