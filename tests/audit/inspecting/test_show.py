import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import indexed
from indexed.audit.inspecting.show import character_offsets, visible_text
from tests import models
from tests.commands import pair_bytes, write_jsonl
from tests.datasets import write_dataset
from tests.format import files

TEXTS = ["Hello, world.", ["One thing.", "And another."], "", "naïve 日本語 🫨\r\n\x1b[2J", "a<|endoftext|>"]


@pytest.fixture
def build(tmp_path, cli):
    def call(texts, *flags, name="a", key="text"):
        source = write_jsonl(tmp_path / f"{name}.jsonl", texts, key)
        status, _, err = cli(
            "preprocess",
            "--input",
            source,
            "--output-prefix",
            tmp_path / name,
            "--workers",
            1,
            "--engine",
            "reference",
            *flags,
        )
        assert status == 0, err
        return f"{tmp_path}/{name}_{key}_document"

    return call


@pytest.fixture
def numbered(tmp_path):
    return write_dataset(tmp_path / "n", [[[number]] for number in range(10)])


def exported(out):
    return [json.loads(line)["text"] for line in out.splitlines()]


def test_numbers_and_ranges_are_pythons(numbered, cli):
    def shown(*words):
        return [
            each["sequences"][0]["ids"][0] for each in json.loads(cli("show", numbered, "--json", *words)[1])
        ]

    assert shown() == [0, 1, 2]
    assert shown(5, -1, -10, "2:4", "-2:", ":1", "8:99", "-4:-3") == [5, 9, 0, 2, 3, 8, 9, 0, 8, 9, 6]
    for word in (10, -11, "3:3", "10:", "x", "1:2:3", "1.5"):
        status, out, err = cli("show", numbered, 0, word)
        assert (status, out) == (1, "") and str(word) in err


def test_text_is_escaped_and_cannot_pass_for_a_heading(build, cli):
    prefix = build(
        ["a\x1b[2J\u202e\ndocument 1: 9 tokens", ["b\nc", "d"], ""], "--tokenizer", "bytes", "--append-eod"
    )
    assert cli("show", prefix, ":")[1].splitlines() == [
        "document 0: 30 tokens",
        "  a\\x1b[2J\\u202e",
        "  document 1: 9 tokens<eod>",
        "document 1: 5 tokens in 2 sequences",
        "  1 | b",
        "    | c",
        "  2 | d<eod>",
        "document 2: 0 tokens",
    ]


def test_ids_stand_in_for_a_missing_tokenizer_unless_one_was_named(build, cli):
    prefix = build(["hi"], "--tokenizer", "bytes")
    as_ids = "document 0: 2 tokens\n  104 105\n"
    assert cli("show", prefix, "--ids", 0) == (0, as_ids, "")
    manifest = Path(f"{prefix}.manifest")
    changed = manifest.read_text().replace('"hash": "', '"hash": "0')
    for content in (changed, "{"):
        manifest.write_text(content)
        status, out, err = cli("show", prefix, 0)
        assert (status, out) == (0, as_ids) and "Showing ids" in err
    assert cli("show", prefix, 0, "--tokenizer", "bytes")[1].endswith("  hi\n")
    assert cli("show", prefix, 0, "--tokenizer", "/no/such/file")[:2] == (1, "")


def test_unknown_ids_do_not_vanish(tmp_path):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    Tokenizer(WordLevel({"a": 0, "c": 2}, "a")).save(str(tmp_path / "gap.json"))
    tokenizer = indexed.load_tokenizer(tmp_path / "gap.json")
    assert visible_text(tokenizer, np.array([0, 1, 2, 3, -1])) == "a<id 1>c<id 3><id -1>"


def test_cuts_keep_spaces_and_characters_whole():
    pieces = indexed.load_tokenizer(models.folder(models.T5) / "spiece.model")
    assert character_offsets(pieces, pieces.encode("the big house"), range(4)) == [0, 3, 7, 13]
    assert character_offsets(indexed.load_tokenizer("bytes"), list("a日b".encode()), range(6)) == [
        0,
        1,
        1,
        1,
        2,
        3,
    ]


def test_dialects_modes_floats_and_nothing(tmp_path, cli):
    for prefix in (
        files.write_mmap(tmp_path / "a", doc_idx=None),
        files.write_tnt(tmp_path / "b", doc_idx=None),
    ):
        assert cli("show", prefix, -1)[1] == "document 4: 2 tokens\n  60000 6\n"
    assert "1 2 3 4" in cli("show", files.write_tnt(tmp_path / "c", [[[1, 2], [3, 4]]], doc_idx=[0, 2]))[1]
    with indexed.MMapIndexedDatasetBuilder(tmp_path / "m.bin", np.int32, True) as builder:
        builder.add_document([104, 105, 104], [2, 1], [0, 1])
    assert cli("show", tmp_path / "m", "--tokenizer", "bytes")[1].endswith(
        "0, mode 0 | hi\n  1, mode 1 | 104\n"
    )
    floats = write_dataset(tmp_path / "f", [[[0.5, np.inf]]], np.float32)
    assert cli("show", floats, "--tokenizer", "bytes")[1].endswith("  0.5 inf\n")
    assert json.loads(cli("show", floats, "--json")[1])[0]["sequences"][0]["ids"] == [0.5, "inf"]
    assert cli("show", floats, "--jsonl")[:2] == (1, "")
    empty = write_dataset(tmp_path / "e", [])
    assert cli("show", empty, "--json")[:2] == (0, "[]\n")
    assert "it has none" in cli("show", empty, 0)[2]


def test_a_folder_is_numbered_as_if_merged(tmp_path, cli):
    for name, documents in {"a": [[[1], [2]]], "b": [], "c": [[[3]], [[4], [5]]]}.items():
        write_dataset(tmp_path / "parts" / name, documents)
    indexed.merge(tmp_path / "parts", tmp_path / "whole")
    found = cli("show", tmp_path / "parts", ":", "--json")
    assert found == cli("show", tmp_path / "whole", ":", "--json") and len(json.loads(found[1])) == 3


def test_trained_spans_are_marked_and_cannot_be_forged(build, cli):
    turns = [("user", "Say ⟦this⟧"), ("assistant", "日本⟧語"), ("user", "More"), ("assistant", "No.")]
    chat = [{"role": role, "content": content} for role, content in turns]
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    flags = ["--tokenizer", models.folder(models.SMOL) / "tokenizer.json", "--chat-template", template]
    prefix = build([chat], *flags, "--chat-key", "m", key="m")
    assert re.findall("⟦(.*?)⟧", cli("show", prefix)[1]) == [
        "trained",
        "日本\\u27e7語<|im_end|>",
        "No.<|im_end|>",
    ]
    (sequence,) = json.loads(cli("show", prefix, "--json")[1])[0]["sequences"]
    spans, mask = sequence["trained"], indexed.MMapIndexedDataset(f"{prefix}_loss_mask")[0]
    assert [sequence["text"][slice(*span["characters"])] for span in spans] == [
        "日本⟧語<|im_end|>",
        "No.<|im_end|>",
    ]
    assert [at for span in spans for at in range(*span["tokens"])] == np.flatnonzero(mask).tolist()
    marked = " ".join(re.findall(r"⟦([\d ]+)⟧", cli("show", prefix, "--ids")[1]))
    assert list(map(int, marked.split())) == np.array(sequence["ids"])[mask == 1].tolist()
    assert cli("show", f"{prefix}_loss_mask")[1].endswith(" ".join(map(str, mask)) + "\n")
    assert f"{mask.mean():.1%} of all tokens are trained on" in cli("info", prefix)[1]
    assert "loss mask is not in this export" in cli("show", prefix, "--jsonl")[2]
    Path(f"{prefix}_loss_mask.idx").unlink()
    status, out, err = cli("show", prefix)
    assert status == 0 and "No." in out and "is missing" in err


@pytest.mark.parametrize(
    ("model", "flags", "ending", "has_manifest"),
    [
        *product([None], [["--add-bos"]], [["--append-eod"], []], [True, False]),
        (models.GPT2, [], ["--append-eod"], True),
        # Its [SEP] is both the end of each sequence and the EOD.
        *product(
            [models.BERT_CASED], [["--tokenizer-hf-include-special-tokens"]], [["--append-eod"], []], [False]
        ),
    ],
)
def test_an_export_gives_the_same_files_again(build, cli, model, flags, ending, has_manifest):
    flags = ["--tokenizer", models.folder(model) / "tokenizer.json" if model else "bytes", *flags]
    texts = TEXTS[:3] if model == models.BERT_CASED else TEXTS
    prefix = build(texts, *flags, *ending)
    if not has_manifest:
        Path(f"{prefix}.manifest").unlink()
    status, out, err = cli("show", prefix, "--jsonl", *([] if has_manifest else flags))
    assert status == 0 and "warning" not in err and out.isascii()
    assert ("without --append-eod" in err) == (not ending)
    assert [text or "" for text in exported(out)] == texts
    assert pair_bytes(build(exported(out), *flags, *ending, name="b")) == pair_bytes(prefix)


def test_an_export_that_would_change_says_so_and_ids_keep_everything(tmp_path, build, cli):
    documents = [[[97, 256]], [[0xFF, 256]], [], [[98]], [[97], [999, 256]]]
    prefix = write_dataset(tmp_path / "odd", documents, np.int32)
    assert (
        "3 would get other ids, the first being document 1"
        in cli("show", prefix, "--jsonl", "--tokenizer", "bytes")[2]
    )
    _, out, err = cli("show", prefix, "--jsonl", "--ids")
    flags = re.search(r"preprocess with (.*)\.", err)[1].split()
    assert "warning" not in err and pair_bytes(build(exported(out), *flags)) == pair_bytes(prefix)
