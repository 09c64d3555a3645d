import gzip
import json
import os

import pytest

import indexed
from indexed.errors import IndexedWarning, InputError, MissingFileError, OptionError, OutputExistsError
from indexed.format.manifest import read_manifest, read_tables
from tests.commands import pair_bytes, write_jsonl


@pytest.fixture
def inputs(tmp_path):
    lines = [
        json.dumps({"text": f"{n} " * (n % 9), "title": "t"}) if n % 50 else "{ bad" for n in range(1, 400)
    ]
    data = "\r\n".join(lines).encode()
    (tmp_path / "in").mkdir()
    for name, content in {"a.jsonl.gz": gzip.compress(data), "b.jsonl": b"", "c.jsonl": data[:3000]}.items():
        (tmp_path / "in" / name).write_bytes(content)
    return tmp_path / "in"


def build(inputs, prefix, **options):
    return indexed.preprocess(
        inputs, prefix, **{"tokenizer": "bytes", "on_error": "skip", "workers": 1, **options}
    )


@pytest.mark.parametrize("count", [1, 2, 7])
def test_merged_shards_are_the_single_machine_dataset(tmp_path, inputs, small_units, count):
    whole = build(inputs, tmp_path / "whole").datasets[0].prefix
    sizes = [
        build(inputs, tmp_path / "parts/o", shard=f"{n}/{count}").datasets[0].documents for n in range(count)
    ]

    merged = indexed.merge(tmp_path / "parts", tmp_path / "merged")

    assert min(sizes) > 0
    assert pair_bytes(merged) == pair_bytes(whole)
    assert read_manifest(merged) == read_manifest(whole)
    assert read_tables(merged).skipped == read_tables(whole).skipped
    assert set(read_tables(merged).line_marks) >= set(read_tables(whole).line_marks)


def test_more_shards_than_documents(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["only"])
    for number in range(3):
        build(source, tmp_path / "parts/o", shard=f"{number}/3")
    whole = build(source, tmp_path / "whole").datasets[0].prefix
    assert pair_bytes(indexed.merge(tmp_path / "parts", tmp_path / "merged")) == pair_bytes(whole)


def test_an_error_has_the_line_in_the_whole_file(tmp_path):
    (source := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 90 + "{\n")
    with pytest.raises(InputError, match=r"a\.jsonl:91:"):
        build(source, tmp_path / "o", shard="1/2", on_error="stop")


def test_a_merge_refuses_missing_or_foreign_shards(tmp_path, inputs):
    def merge():
        indexed.merge(tmp_path / "parts", tmp_path / "merged")

    build(inputs, tmp_path / "parts/o", shard="0/2")
    with pytest.raises(MissingFileError, match="`shard='1/2'`"):
        merge()
    build(inputs / "c.jsonl", tmp_path / "parts/o", shard="1/2")
    with pytest.raises(OptionError, match="shard_inputs differs"):
        merge()
    build(
        inputs,
        tmp_path / "parts/o",
        shard="1/2",
        force=True,
        tokenizer=indexed.load_tokenizer("bytes", add_bos=True),
    )
    with pytest.raises(OptionError, match="different tokenizers"):
        merge()
    for number in range(2):
        build(inputs, tmp_path / "parts/o", shard=f"{number}/2", force=True, json_keys=["text", "title"])
    with pytest.raises(OptionError, match="hold the same documents"):
        merge()
    assert not list(tmp_path.glob("merged*"))


@pytest.mark.parametrize("options", [{"shard": "2/2"}, {"shard": "1"}, {"shard": "0/2", "max_tokens": 5}])
def test_mistakes(tmp_path, inputs, options):
    with pytest.raises(OptionError, match="`shard"):
        build(inputs, tmp_path / "o", **options)


def test_shards_of_two_versions_of_a_file_are_refused(tmp_path):
    texts = [f"text {number}" for number in range(10, 50)]
    for number, order in enumerate((texts, texts[::-1])):
        os.utime(source := write_jsonl(tmp_path / "a.jsonl", order), (number, number))
        build(source, tmp_path / "parts/o", shard=f"{number}/2")
    with pytest.raises(OptionError, match="different modification times"):
        indexed.merge(tmp_path / "parts", tmp_path / "merged")


def test_a_folder_must_hold_each_shard_and_no_merge_of_them(tmp_path, inputs):
    first = build(inputs, tmp_path / "parts/o", shard="0/2").datasets[0].prefix
    assert len(indexed.GPTDataset(first, seq_length=8))
    with pytest.raises(MissingFileError, match="`shard='1/2'`"):
        indexed.GPTDataset(tmp_path / "parts", seq_length=8)
    build(inputs, tmp_path / "parts/o", shard="1/2")
    indexed.merge(tmp_path / "parts", tmp_path / "parts/all")
    with pytest.warns(IndexedWarning, match="documents appear twice"):
        indexed.GPTDataset(tmp_path / "parts", seq_length=8)


def test_skipping_in_one_shard_keeps_the_others(tmp_path):
    (source := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 90 + "{\n")
    build(source, tmp_path / "parts/o", shard="0/2", on_error="stop")
    assert [build(source, tmp_path / "parts/o", shard=f"{n}/2").already_finished for n in (0, 1)] == [
        True,
        False,
    ]
    assert read_manifest(indexed.merge(tmp_path / "parts", tmp_path / "merged")).totals.documents == 90
    with pytest.raises(OutputExistsError, match="on_error was 'skip'"):
        build(source, tmp_path / "parts/o", shard="1/2", on_error="stop")
