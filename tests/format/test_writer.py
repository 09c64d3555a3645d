"""What a writer may replace, what it carries along, and where it can write."""

import errno
import json
import os
import random
import shutil
import stat
import sys
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest

import indexed
from indexed.errors import (
    FormatError,
    IndexedWarning,
    InputError,
    MissingFileError,
    OptionError,
    OutputExistsError,
)
from indexed.format import manifest as manifests
from indexed.format.discovery import find_datasets, find_remains
from indexed.format.manifest import Input, Skipped, Totals, read_manifest, read_tables
from indexed.format.origins import Origins, origin_rows
from indexed.format.writer import DatasetFiles, DatasetWriter
from tests.commands import pair_bytes, run, write_jsonl
from tests.datasets import write_dataset
from tests.interruptions import before_each_operation, visible_files

TEXTS = ["one", "two and", "three"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def preprocessed(name, **options):
    source = Path(f"{name}.jsonl")
    source.write_text("\n\n".join(json.dumps({"text": text}) for text in TEXTS))
    options = {"tokenizer": "bytes", "append_eod": True, "workers": 1, **options}
    return indexed.preprocess(source, name, **options).datasets[0].prefix


def masked(name):
    write_dataset(f"{name}_loss_mask", [[[0, 1, 1, 0, 1]], [[1, 0]]], np.uint8)
    return write_dataset(name, [[[5, 6, 9, 7, 9]], [[8, 9]]])


def rows(prefix):
    return [row.tolist() for row in indexed.MMapIndexedDataset(prefix)[:]]


def origins(prefix):
    manifest = read_manifest(prefix)
    found = np.concatenate(list(Origins(prefix, manifest).blocks())).tolist()
    return [(Path(manifest.inputs[number].path).name, line) for number, line, _ in found]


def with_origins(prefix, inputs, lines, skipped=()):
    like = read_manifest(preprocessed(f"{prefix}-like"))
    names = [Input(f"{prefix}{number}.jsonl", "jsonl", 1, None) for number in range(3)]
    totals = Totals(documents=len(lines), sequences=len(lines), tokens=len(lines))
    with DatasetWriter([DatasetFiles.indexed(prefix)]) as writer:
        dataset = writer.stage(prefix, np.uint16)
        for number, line in zip(inputs, lines, strict=True):
            dataset.add_documents(np.array([line]), [1])
            dataset.add_origins(origin_rows([number], [line]))
        dataset.write_index()
        dataset.write_manifest(msgspec.structs.replace(like, inputs=names, totals=totals), skipped=skipped)
        writer.commit()
    return [(f"{prefix}{number}.jsonl", line) for number, line in zip(inputs, lines, strict=True)]


def test_origins_in_any_order_survive_a_merge_with_ordered_ones(monkeypatch):
    monkeypatch.setattr("indexed.format.origins.BLOCK_ITEMS", 7)
    rng = random.Random(0)
    expected = with_origins("a", rng.choices(range(3), k=50), rng.sample(range(1, 999), 50))
    assert origins("a") == expected
    plain = preprocessed("b")
    assert origins(plain) == [("b.jsonl", 1), ("b.jsonl", 3), ("b.jsonl", 5)]
    assert origins(indexed.merge([plain, "a", plain], "all")) == origins(plain) + expected + origins(plain)
    indexed.merge([plain], "all", force=True)
    assert not os.path.exists("all.origins")


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-2] + b"\1\1", None])
def test_damaged_origins_are_not_passed_on(damage):
    with_origins("a", [1, 0], [7, 3])
    path = Path("a.origins")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(FormatError, match=r"a\.origins"):
        indexed.merge(["a"], "all")
    assert not list(Path().glob("*all*"))


def test_no_writer_replaces_its_input():
    flat, text = f"{preprocessed('flat', output_format='flat')}.bin", preprocessed("text")
    indexed.convert(flat, "rows", to="npy", seq_length=2, val_fraction=0.5)
    masked("chat")
    os.symlink(f"{text}.bin", "link.bin")
    before = visible_files(Path())
    for write in [
        lambda: indexed.convert(flat, flat, to="flat", force=True),
        lambda: indexed.convert(flat, "flat", to="indexed", force=True),
        lambda: indexed.convert(text, text, to="indexed", eod=256, force=True),
        lambda: indexed.convert(text, "link.bin", to="flat", force=True),
        lambda: indexed.convert("rows", "rows", to="npy", seq_length=3, force=True),
        lambda: indexed.merge(["chat"], "chat_loss_mask", force=True),
        lambda: indexed.merge(["chat_loss_mask"], "chat", force=True),
    ]:
        with pytest.raises(OptionError, match="both an input"):
            write()
    assert visible_files(Path()) == before


@pytest.mark.parametrize("name", ["out.manifest", "out.origins", "out.bin", "out_loss_mask.idx"])
def test_a_file_of_another_tool_is_replaced_only_with_force(name):
    source = preprocessed("a")
    write_jsonl(Path(name), ["precious"])
    for write in (lambda: indexed.merge(source, "out"), lambda: indexed.convert(source, "out", to="indexed")):
        with pytest.raises(OutputExistsError, match=f"{name} exists: give `force=True`"):
            write()
    assert "precious" in Path(name).read_text()
    indexed.merge(source, "out", force=True)
    assert sorted(map(str, Path().glob("out*"))) == ["out.bin", "out.idx", "out.manifest"]


def test_an_output_that_appears_during_the_work_is_not_replaced():
    with DatasetWriter([DatasetFiles.indexed("a")]) as writer:
        writer.stage("a", np.uint16).write_index()
        write_dataset("a", [[[1, 2]]])
        with pytest.raises(OutputExistsError):
            writer.commit()
    assert rows("a") == [[1, 2]] and sorted(os.listdir()) == ["a.bin", "a.idx"]


def test_what_another_program_wrote_after_a_kill_stays():
    write_dataset("a", [[[1]]])
    script = """
import os
from tests.datasets import write_dataset
replace = os.replace
os.replace = lambda old, new: os._exit(9) if str(new).endswith("/a.idx") else replace(old, new)
write_dataset("a", [[[2, 2]]])
"""
    root = str(Path(__file__).parents[2])
    assert run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": root}).returncode == 9
    with pytest.raises(FileNotFoundError, match="was interrupted"):
        indexed.GPTDataset("a", seq_length=1)
    theirs = pair_bytes(write_dataset("b", [[[3, 3, 3]]]))
    for ending, content in zip((".bin", ".idx"), theirs, strict=True):
        Path(f"a{ending}").write_bytes(content)
    with pytest.raises(OutputExistsError):
        indexed.merge("b", "a")
    assert pair_bytes("a") == theirs and len(os.listdir()) == 4


def test_convert_keeps_a_loss_mask_or_says_that_it_cannot():
    masked("a")
    indexed.convert("a", "same", to="indexed")
    assert pair_bytes("same_loss_mask") == pair_bytes("a_loss_mask")
    indexed.convert("a", "cut", to="indexed", eod=9)
    assert rows("cut") == [[5, 6, 9], [7, 9], [8, 9]]
    assert rows("cut_loss_mask") == [[0, 1, 1], [0, 1], [1, 0]]
    for options in ({"to": "flat"}, {"to": "npy", "seq_length": 2, "vocab_size": 10}):
        with pytest.warns(IndexedWarning, match="loss mask of a is left out"):
            indexed.convert("a", options["to"], **options)


def test_convert_keeps_a_flat_files_manifest(cli):
    flat = preprocessed("flat", output_format="flat")
    indexed.convert("flat.bin", "a", to="indexed")
    assert read_manifest("a").tokenizer == read_manifest(flat).tokenizer
    assert origins("a") == [("flat.jsonl", 1), ("flat.jsonl", 3), ("flat.jsonl", 5)]
    # Cut at another id, the documents are no longer the input's lines.
    indexed.convert("flat.bin", "b", to="indexed", eod=ord("e"))
    assert [each.path for each in read_manifest("b").inputs] == [os.path.abspath("flat.bin")]
    assert cli("verify", "a", "b")[0] == 0


@pytest.mark.parametrize("options", [{}, {"eod": 256}, {"to": "flat"}, {"to": "npy", "seq_length": 2}])
def test_convert_checks_the_vocabulary_for_every_format(options):
    with pytest.raises(InputError, match="id 256 lies outside `vocab_size=200`"):
        indexed.convert(preprocessed("a"), "out", **{"to": "indexed", **options}, vocab_size=200)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    write_dataset("~/parts/a", [[[1, 2]]])
    indexed.merge("~/parts", "~/all")
    indexed.convert("~/all", "~/flat.bin", to="flat")
    indexed.convert("~/all", "~/rows", to="npy", seq_length=1, vocab_size=5)
    assert rows("~/all") == [[1, 2]]
    assert os.listdir() == ["home"]
    assert sorted(os.listdir(home)) == ["all.bin", "all.idx", "flat.bin", "flat.manifest", "parts", "rows"]


def test_a_folder_that_cannot_be_synced(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert rows(indexed.merge(preprocessed("a"), "b")) == [[*text.encode(), 256] for text in TEXTS]


def test_a_large_manifest_is_read_in_flat_memory(monkeypatch):
    skipped = [Skipped(0, line, f'cause ],\n "{line}"') for line in range(20_000)]
    with_origins("a", [0], [1], skipped)
    whole, tables = read_manifest("a"), [list(table) for table in read_tables("a")]
    assert tables[0] == skipped
    monkeypatch.setattr(manifests, "READ_BYTES", 2000)
    assert read_manifest("a") == whole and [list(table) for table in read_tables("a")] == tables
    tracemalloc.start()
    count = sum(1 for _ in read_tables("a").skipped) + len(read_manifest("a").inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 20_003 and peak < os.path.getsize("a.manifest") / 2
    for indent in (None, 2):
        Path("a.manifest").write_text(
            json.dumps(json.loads(Path("a.manifest").read_text()), indent=indent) + "\n"
        )
        assert read_manifest("a") == whole and [list(table) for table in read_tables("a")] == tables
    os.truncate("a.manifest", os.path.getsize("a.manifest") // 2)
    with pytest.raises(FormatError, match="is damaged"):
        read_manifest("a")


@pytest.mark.parametrize(
    ("flat", "second", "to"),
    [("out", "out", "indexed"), ("out", "out.bin", "flat"), ("out.bin", "out", "flat")],
)
def test_the_manifest_of_another_flat_file_needs_force(flat, second, to):
    indexed.convert(preprocessed("a"), flat, to="flat")
    before = visible_files(Path())
    with pytest.raises(OutputExistsError, match=r"out\.manifest exists"):
        indexed.convert("a_text_document", second, to=to)
    assert visible_files(Path()) == before


def test_a_folder_or_glob_never_loses_a_dataset_that_is_being_replaced():
    os.makedirs("data/web")
    for name in ("a", "b", "c"):
        masked(f"data/web/{name}")
    masked("with-mask")
    write_dataset("plain", [[[1, 2]]])
    moments = []

    def keep_as_after_a_kill(_):
        moments.append(shutil.copytree("data", f"killed{len(moments)}"))

    for source in ("with-mask", "plain"):
        with before_each_operation(keep_as_after_a_kill):
            indexed.merge(source, "data/web/b", force=True)
    refused = 0
    for top in moments:
        assert find_datasets(f"{top}/web/[ac]") == [f"{top}/web/a", f"{top}/web/c"]
        for name in ("web", "web/*", "*/?.bin", "**"):
            for find in (find_datasets, find_remains):
                if os.path.exists(f"{top}/web/b.idx"):
                    assert f"{top}/web/b" in find(f"{top}/{name}")
                else:
                    refused += 1
                    with pytest.raises(MissingFileError, match="b is being replaced"):
                        find(f"{top}/{name}")
    assert refused


@pytest.mark.parametrize("force", [False, True])
def test_a_mask_that_was_converted_first_outlives_the_conversion_of_its_tokens(force):
    indexed.convert(f"{masked('chat')}_loss_mask", "out_loss_mask.bin", to="flat")
    with pytest.warns(IndexedWarning, match="loss mask"):
        indexed.convert("chat", "out.bin", to="flat", force=force)
    assert np.fromfile("out_loss_mask.bin", np.uint8).tolist() == [0, 1, 1, 0, 1, 1, 0]


def test_a_dataset_that_is_only_named_like_a_mask_is_not_deleted():
    indexed.merge(preprocessed("a"), "b_text_document_loss_mask")
    before = visible_files(Path())
    preprocessed("b")
    assert before.items() <= visible_files(Path()).items()
