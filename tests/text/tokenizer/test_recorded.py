import json

import msgspec
import pytest

import indexed
from indexed.errors import TokenizerError
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.recorded import reload_tokenizer
from indexed.tokenizer_identity import TokenizerIdentity


@pytest.fixture
def identity(tmp_path, monkeypatch):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        options = {"type": "BertWordPieceLowerCase", "legacy": True, "eod": "[PAD]", "extra_ids": 2}
        stored = json.dumps(indexed.load_tokenizer(vocab_file="vocab.txt", **options).identity())
        return msgspec.json.decode(stored, type=TokenizerIdentity)


def test_a_tokenizer_loads_again_from_another_folder(identity):
    tokenizer = reload_tokenizer(identity)
    assert (tokenizer.encode("A"), tokenizer.eod, len(tokenizer.sentinels)) == ([5], 0, 2)


def test_a_changed_or_missing_one_is_not_used(identity, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nb\n")
    with pytest.raises(TokenizerError, match="has changed"):
        reload_tokenizer(identity)
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(TokenizerError, match="does not load here"):
        reload_tokenizer(identity)
    with pytest.raises(TokenizerError, match="no manifest"):
        reload_tokenizer(TokenizerIdentity())


def test_a_subclass_that_gives_only_its_identity_as_json():
    class Own(Tokenizer):
        encode = decode = vocabulary = None

        def identity(self):
            return {"name": "own", "hash": "1", "special_ids": {"eod": 3}}

    assert Own().describe() == TokenizerIdentity(name="own", hash="1", special_ids={"eod": 3})
