import numpy as np
import pytest
import sentencepiece

import indexed
from tests import models

LINES = "<n> First<n>line ▃[SEP]end \r\n\n<n><n>\nbad ".encode() + b"\xff\xfebytes | second | \n"


@pytest.fixture
def yuan(tmp_path, cli):
    model = models.folder(models.T5) / "spiece.model"
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/tokenizer.model").write_bytes(model.read_bytes())
    (tmp_path / "in").mkdir()
    for name, content in {"b.txt": LINES, "a.txt": b"other", "c": b"", "skip.py.txt": b"code"}.items():
        (tmp_path / "in" / name).write_bytes(content)
    flags = [
        "--input",
        tmp_path / "in",
        "--tokenizer_path",
        tmp_path / "tokenizer",
        "--output_path",
        tmp_path / "out",
    ]
    return lambda *more: cli("preprocess", *flags, *more)


@pytest.fixture
def encode():
    return sentencepiece.SentencePieceProcessor(
        model_file=str(models.folder(models.T5) / "spiece.model")
    ).encode


EOD, SEP = 32001, 32002  # The model has 32,000 pieces, and lacks <s>.


def test_lines_are_cleaned_and_end_in_eod(yuan, encode, tmp_path):
    status, out, _ = yuan("--data-idx", "1", "--output_prefix", "unused", "--dataset_impl", "mmap")

    data = indexed.MMapIndexedDataset(tmp_path / "out/b.txt_document_context")
    assert (status, data.dtype) == (0, np.int32)
    assert [row.tolist() for row in data[:]] == [
        [*encode("First\nline "), SEP, *encode("end"), EOD],
        [*encode("bad bytes | second |"), EOD],
    ]
    assert data.doc_idx.tolist() == [0, 1, 2]
    assert "Dropped 2 undecodable bytes" in out


def test_a_separator_cuts_sentences(yuan, encode, tmp_path):
    yuan("--data-idx", "1-2", "--sentence_splitter", "|")
    data = indexed.MMapIndexedDataset(tmp_path / "out/b.txt_sentence_context")
    assert [row.tolist() for row in data[1:]] == [encode("bad bytes"), [*encode("second"), EOD]]
    assert data.doc_idx.tolist() == [0, 1, 3]


def test_all_files_by_default_and_finished_ones_are_skipped(yuan, tmp_path):
    yuan("--data-idx", "0")
    assert yuan()[1].count("already finished") == 1
    names = sorted(path.name for path in (tmp_path / "out").glob("*.idx"))
    assert names == [f"{name}_document_context.idx" for name in ("a.txt", "b.txt", "c")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--data-idx", "3"], "none of the 3 files"), (["--split-sentences"], "does not apply")],
)
def test_mistakes_are_named(yuan, flags, cause):
    status, _, errors = yuan(*flags)
    assert status == 1
    assert cause in errors


def test_a_tilde_is_the_home_folder(yuan, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    paths = ["--input", "~/in", "--tokenizer_path", "~/tokenizer", "--output_path", "~/out"]
    assert cli("preprocess", *paths, "--data-idx", "0")[0] == 0
    assert len(indexed.MMapIndexedDataset(tmp_path / "out/a.txt_document_context")) == 1


def test_shards_and_a_bad_file(yuan, cli, encode, tmp_path):
    runs = [yuan("--shard", f"{number}/2", "--max-record-bytes", 20) for number in range(2)]
    assert sorted(status for status, _, _ in runs) == [0, 1]
    assert f"Failed: {tmp_path}/in/b.txt" in runs[0][1] + runs[1][1]
    assert f"MISSING: the dataset of {tmp_path}/in/b.txt" in cli("verify", tmp_path / "out")[1]
    assert yuan()[1].count("already finished") == 2
    data = indexed.MMapIndexedDataset(indexed.merge(tmp_path / "out", tmp_path / "all"))
    assert (len(data), data[0].tolist()) == (3, [*encode("other"), EOD])
