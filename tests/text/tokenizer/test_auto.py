import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import transformers

import indexed
from indexed.errors import InputError, MissingFileError, TokenizerError
from indexed.text.tokenizer import load_tokenizer
from tests.commands import write_jsonl
from tests.models import BERT, GPT2, SMOL, T5, folder
from tests.text.tokenizer.samples import TEXTS, check_encodes_like, megatron


@pytest.fixture
def tiny(tmp_path):
    """A folder whose tokenizer adds a BOS and an EOS, and was saved with truncation and padding on."""
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}
    built = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    built.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    built.add_special_tokens(["<unk>", "<s>", "</s>"])
    built.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    built.enable_truncation(4)
    built.enable_padding(length=9)
    built.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path)
    return tmp_path


def configure(path, **settings):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (path / "tokenizer_config.json").write_text(json.dumps(config | settings))


@pytest.mark.parametrize(
    ("model", "add"), [(GPT2, True), (SMOL, True), (T5, True), (BERT, True), (BERT, False)]
)
def test_a_folder_gives_megatrons_ids(model, add):
    oracle = megatron("huggingface", folder(model), include_special_tokens=add)
    tokenizer = load_tokenizer(folder(model), add_special_tokens=add)
    check_encodes_like(tokenizer, oracle.tokenize)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.pad) == (oracle.vocab_size, oracle.eod, oracle.pad)
    assert [*tokenizer.leading_ids, *tokenizer.trailing_ids] == oracle.tokenize("")
    assert tokenizer.backend() is not None


def test_unigram_ties_break_as_in_autotokenizer():
    auto = transformers.AutoTokenizer.from_pretrained(folder(T5))
    texts = [f"{word} {mark * n}" for word in ("a", "Table") for mark in "-.=*" for n in range(1, 90)]
    round_trip = tokenizers.Tokenizer.from_str(auto.backend_tokenizer.to_str())
    assert [round_trip.encode(text).ids for text in texts] != auto(texts).input_ids
    tokenizer = load_tokenizer(folder(T5))
    check_encodes_like(tokenizer, auto.encode, texts)
    assert tokenizer.sentinels == tuple(range(32099, 31999, -1))


def test_the_user_hears_when_the_folders_file_gives_other_ids():
    file = folder(SMOL) / "tokenizer.json"
    saved = tokenizers.Tokenizer.from_file(str(file))
    check_encodes_like(load_tokenizer(file), lambda text: saved.encode(text).ids)
    auto = load_tokenizer(folder(SMOL))
    differs = any(auto.encode(text) != saved.encode(text).ids for text in TEXTS)
    assert any(str(file) in note for note in auto.notes) == differs
    assert load_tokenizer(file).eod == auto.eod == 2
    assert load_tokenizer(folder(GPT2)).notes == ()


def test_a_warm_start_is_offline_and_imports_nothing_heavy(tmp_path):
    script = (
        "import pickle, sys; from indexed.text.tokenizer import load_tokenizer\n"
        "tokenizer = load_tokenizer(); tokenizer.identity()\n"
        "print([name for name in ('tokenizers', 'transformers', 'torch') if name in sys.modules])\n"
        "print(pickle.loads(pickle.dumps(tokenizer)).encode('Hello world'), 'transformers' in sys.modules)\n"
    )
    environment = {**os.environ, "INDEXED_CACHE_DIR": str(tmp_path)}
    warm = ("import subprocess; subprocess.run = None\n", {"HF_HUB_OFFLINE": "1"})
    for prelude, settings in (("", {}), warm):
        output = subprocess.check_output([sys.executable, "-c", prelude + script], env=environment | settings)
        assert output.decode().splitlines() == ["[]", "[15496, 995] False"]


def test_a_file_of_a_commit_that_is_downloaded_later_counts(tiny, tmp_path_factory, monkeypatch):
    hub, commit = tmp_path_factory.mktemp("hub"), "a" * 40
    snapshot = shutil.copytree(tiny, hub / "models--org--tiny" / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub))
    offline = transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: offline(snapshot))
    assert load_tokenizer("org/tiny", revision=commit).chat_template is None
    (snapshot / "chat_template.jinja").write_text("{{ messages }}")
    assert load_tokenizer("org/tiny", revision=commit).chat_template == "{{ messages }}"


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_saved_truncation_and_padding_are_off(tiny, name):
    check_encodes_like(load_tokenizer(tiny / name), lambda text: [1, 3, 4, 3, 4, 2], ["a b a b"])


@pytest.mark.parametrize("add_special_tokens", [None, False])
@pytest.mark.parametrize("add_bos", [None, True, False])
def test_bos_is_independent_of_the_end(tiny, add_special_tokens, add_bos):
    tokenizer = load_tokenizer(tiny, add_special_tokens=add_special_tokens, add_bos=add_bos)
    framed = add_special_tokens is None
    before, after = [1] * (framed if add_bos is None else add_bos), [2] * framed
    bodies = {"": [], " ": [], "a b": [3, 4], "<s> a": [1, 3]}
    check_encodes_like(tokenizer, lambda text: before + bodies[text] + after, list(bodies))
    assert (list(tokenizer.leading_ids), list(tokenizer.trailing_ids)) == (before, after)
    assert tokenizer.decode([1, 3]) == "<s> a"


def test_the_hash_follows_content_and_options_but_not_the_path(tiny, tmp_path_factory):
    def hash_of(path, **options):
        return load_tokenizer(path, **options).identity()["hash"]

    original = hash_of(tiny)
    assert hash_of(shutil.copytree(tiny, tmp_path_factory.mktemp("moved") / "copy")) == original
    others = [hash_of(tiny, add_bos=False), hash_of(tiny, eod="a"), hash_of(tiny, extra_ids=1)]
    configure(tiny, split_special_tokens=True)
    assert len({original, *others, hash_of(tiny)}) == 5
    assert load_tokenizer(tiny).specials_are_plain_text
    check_encodes_like(load_tokenizer(tiny), lambda text: [1, 0, 2], ["a</s>"])


def test_a_class_that_changes_text_in_python_runs_itself(tiny, monkeypatch):
    class Swapping(transformers.PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.replace("rare", "b"), **options)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", Swapping.from_pretrained)
    tokenizer = load_tokenizer(tiny)
    check_encodes_like(tokenizer, lambda text: [1, 3, 4, 2], ["a rare"])
    assert (tokenizer.backend(), tokenizer.leading_ids, tokenizer.trailing_ids) == (None, (1,), (2,))


@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_a_tokenizer_written_in_python(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    oracle = megatron("huggingface", tmp_path, include_special_tokens=True)
    check_encodes_like(load_tokenizer(tmp_path), oracle.tokenize, TEXTS[:20])


def test_only_the_new_generation_resets_the_eos_tokens_hold_on_spaces(tmp_path):
    auto = transformers.AutoTokenizer.from_pretrained(folder(GPT2))
    auto.add_special_tokens({"eos_token": tokenizers.AddedToken("</s>", rstrip=True, special=True)})
    auto.save_pretrained(tmp_path)
    oracle, texts = megatron("huggingface", tmp_path, include_special_tokens=True), ["a</s>  b"]
    assert oracle.tokenize(texts[0]) != auto.encode(texts[0])
    check_encodes_like(load_tokenizer(tmp_path), oracle.tokenize, texts)
    check_encodes_like(load_tokenizer(tmp_path, legacy=True), auto.encode, texts)


def test_added_tokens_match_megatron():
    added = ["<EOD>", "<mask>"]
    oracle = megatron("huggingface", folder(GPT2), additional_special_tokens=added)
    for name in (folder(GPT2), folder(GPT2) / "tokenizer.json"):
        tokenizer = load_tokenizer(name, special_tokens=added)
        check_encodes_like(tokenizer, oracle.tokenize)
        assert tokenizer.vocab_size == oracle.vocab_size == 50259


def test_deepspeeds_and_neoxs_types(tiny):
    deepspeed = load_tokenizer(tiny, type="HFTokenizer")
    assert (deepspeed.vocab_size, deepspeed.eod, deepspeed.encode("a [PAD]")) == (5, 2, [1, 3, 5, 2])
    neox = load_tokenizer(type="HFTokenizer", vocab_file=folder(SMOL) / "tokenizer.json")
    assert neox.decode([neox.eod]) == "<|endoftext|>"
    padded = load_tokenizer(type="HFGPT2Tokenizer", vocab_file=folder(GPT2))
    assert (padded.vocab_size, padded.encode("<|padding|><|endoftext|>")) == (50258, [50257, 50256])


def test_half_a_surrogate_pair_is_an_input_error(tiny):
    for tokenizer in (load_tokenizer(tiny), load_tokenizer("bytes")):
        with pytest.raises(InputError, match="character 2 is half of a surrogate pair"):
            tokenizer.encode_batch(["a", "a \ud83d"])


def test_files_that_hold_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(TokenizerError, match="has no vocabulary"):
        load_tokenizer(tmp_path)
    with pytest.raises(TokenizerError, match=r"cannot load a tokenizer from .*config\.json"):
        load_tokenizer(tmp_path / "config.json")
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(TokenizerError, match="git lfs pull"):
        load_tokenizer(tmp_path / "tokenizer.json")
    for name in ("absent", "absent.json", "absent.model"):
        with pytest.raises(MissingFileError, match="absent"):
            load_tokenizer(tmp_path / name)


def test_a_difference_from_the_models_own_file_is_told_before_the_work(tmp_path, caplog):
    told = []
    with caplog.at_level("WARNING", "indexed"):
        indexed.preprocess(
            write_jsonl(tmp_path / "a.jsonl", ["a"]),
            tmp_path / "o",
            tokenizer=folder(SMOL),
            engine="reference",
            progress=lambda _: told.append(caplog.text),
        )
    assert "differ on some texts from those of the model's own tokenizer.json" in told[0]
