import base64
import json
import unicodedata

import pytest
import tiktoken

from indexed.errors import OptionError, TokenizerError
from indexed.text.tokenizer import load_tokenizer
from indexed.text.tokenizer.presets import PATTERNS, PRESETS
from indexed.text.tokenizer.recorded import reload_tokenizer
from tests.text.tokenizer.samples import check_encodes_like, write_ranks

TOKENS = [*(bytes([value]) for value in reversed(range(256))), b"th", b"the", b"20", b"24", b"'T", b"\n/"]


def write_lines(path, tokens=TOKENS):
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(each), n) for n, each in enumerate(tokens)))
    return path


def write_tekken(path, version="v3", **more):
    config = {"pattern": PATTERNS["v2"], "default_vocab_size": 290, "default_num_special_tokens": 30}
    vocab = json.loads(write_ranks(path).read_text())
    path.write_text(json.dumps({"vocab": vocab, "config": config | {"version": version}, **more}))
    return path


# The numbers are those of the makers' classes, counted from the end of the ranks.
@pytest.mark.parametrize(
    ("preset", "count", "roles", "others"),
    [
        ("llama3", 256, (0, 1, 4), {"<|eot_id|>": 9, "<|reserved_special_token_245|>": 255}),
        ("llama4", 2048, (0, 1, 18), {"<|patch|>": 92, "<|reasoning_thinking_end|>": 1143}),
        ("qwen", 208, (None, 0, None), {"<|im_end|>": 2, "<|extra_204|>": 207}),
    ],
)
def test_a_rank_file_with_its_preset(tmp_path, preset, count, roles, others):
    tokenizer, size = load_tokenizer(write_lines(tmp_path / "tokenizer.model"), preset=preset), len(TOKENS)
    assert tokenizer.vocab_size == size + count == len(tokenizer.vocabulary())
    assert [each and each - size for each in (tokenizer.bos, tokenizer.eod, tokenizer.pad)] == list(roles)
    assert {token: tokenizer.vocabulary()[token] - size for token in others} == others
    oracle = tiktoken.Encoding(
        preset,
        pat_str=PRESETS[preset].pattern,
        mergeable_ranks={token: rank for rank, token in enumerate(TOKENS)},
        special_tokens={"<|endoftext|>": size, "<|im_end|>": size + 2} if preset == "qwen" else {},
    )

    def encode(text):
        composed = unicodedata.normalize("NFC", text) if preset == "qwen" else text
        return oracle.encode(composed, allowed_special="all")

    check_encodes_like(tokenizer, encode)
    assert len(tokenizer.encode("20")) == (2 if preset == "qwen" else 1)
    assert reload_tokenizer(tokenizer.describe()).describe() == tokenizer.describe()


def test_a_preset_is_never_guessed(tmp_path, cli, monkeypatch):
    path = write_lines(tmp_path / "qwen.tiktoken")
    status, _, error = cli("preprocess", "--input", path, "--tokenizer", path)
    assert status == 1
    assert "--tokenizer-preset as one of llama3, llama4, qwen" in error
    with pytest.raises(OptionError, match="not 'llama'"):
        load_tokenizer(path, preset="llama")
    with pytest.raises(OptionError, match="is for a tiktoken rank file"):
        load_tokenizer(path, preset="qwen", type="Llama2Tokenizer")
    monkeypatch.setitem(PRESETS, "qwen", PRESETS["qwen"]._replace(ranks=len(TOKENS)))
    with pytest.raises(OptionError, match="ranks of `preset='qwen'`"):
        load_tokenizer(path, preset="llama3")


@pytest.mark.parametrize(
    ("tokens", "tail", "message"),
    [(TOKENS, b"?? 3\n", ":263 is not"), ([*TOKENS, b"th"], b"", "distinct"), (TOKENS[1:], b"", "256 bytes")],
)
def test_a_damaged_rank_file(tmp_path, tokens, tail, message):
    path = write_lines(tmp_path / "ranks", tokens)
    path.write_bytes(path.read_bytes() + tail)
    with pytest.raises(TokenizerError, match=message):
        load_tokenizer(path, preset="llama3")


def test_tekken(tmp_path):
    tokenizer = load_tokenizer(write_tekken(tmp_path / "any name.json"), add_bos=True)
    assert (tokenizer.vocab_size, tokenizer.bos, tokenizer.eod, tokenizer.pad) == (290, 1, 2, 11)
    expected = [1, 287, *(30 + byte for byte in b"</s>\n/")]  # The last rank is past the vocabulary's size.
    check_encodes_like(tokenizer, lambda text: expected, ["the</s>\n/"])
    assert tokenizer.decode([3, 287, 29]) == "[INST]the<SPECIAL_29>"
    assert reload_tokenizer(tokenizer.describe()).describe() == tokenizer.describe()


def test_a_newer_tekken_lists_its_special_tokens(tmp_path):
    listed = [{"rank": rank, "token_str": token} for rank, token in enumerate(["</s>", "<s>"])]
    tokenizer = load_tokenizer(write_tekken(tmp_path / "a.json", "v11", special_tokens=listed))
    assert (tokenizer.eod, tokenizer.bos, tokenizer.pad) == (0, 1, None)
    with pytest.raises(TokenizerError, match="lists no special tokens"):
        load_tokenizer(write_tekken(tmp_path / "b.json", "v11"))


def test_a_folder_that_autotokenizer_gives_to_mistral_common(tmp_path, monkeypatch):
    class MistralCommonBackend:
        _tokenizer_path = write_tekken(tmp_path / "tekken.json")

        def __call__(self, text):
            return type("Encoding", (), {"input_ids": [1, 127]})

        def tokenize(self, text):
            return ["a"]

        def convert_tokens_to_ids(self, tokens):
            return [127]

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: MistralCommonBackend())
    assert load_tokenizer(tmp_path).encode("the") == [1, 287]
    assert load_tokenizer(tmp_path, add_special_tokens=False).encode("the") == [287]
    with pytest.raises(TokenizerError, match="cannot add <x>"):
        load_tokenizer(tmp_path, special_tokens=["<x>"])
