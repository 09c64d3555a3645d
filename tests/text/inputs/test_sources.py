from pathlib import Path

import pytest

from indexed.errors import MissingFileError
from indexed.text.inputs.sources import find_sources

NAMES = [
    "b.jsonl",
    "a.txt",
    "sub/c.JSON.gz",
    "README.md",
    ".DS_Store",
    "._b.jsonl",
    "o.bin",
    "o.origins",
    "o.partial/lock",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def names(*arguments):
    return [Path(source.path).name for source in find_sources(*arguments)]


def test_a_folder_is_sorted_and_says_what_it_passed_over(folder, caplog):
    found = [(Path(each.path).name, each.format, each.compression) for each in find_sources(folder)]
    assert found == [("a.txt", "text", None), ("b.jsonl", "jsonl", None), ("c.JSON.gz", "jsonl", "gzip")]
    assert "README.md" in caplog.text


def test_a_given_format_takes_files_of_any_name_but_never_our_output(folder):
    assert names(".", "text") == ["README.md", "a.txt", "b.jsonl", "c.JSON.gz"]


def test_names_keep_their_order_and_globs_list_a_file_once(folder):
    assert names(["b.jsonl", "*.txt"]) == names("b.jsonl,a.txt") == ["b.jsonl", "a.txt"]
    assert names("sub/**") == names("su*") == ["c.JSON.gz"]
    assert names("**") == ["README.md", "a.txt", "b.jsonl", "c.JSON.gz"]


def test_a_name_with_brackets_is_first_a_file(folder):
    (folder / "[ab].txt").touch()
    assert names("[ab].txt") == ["[ab].txt"]


def test_a_missing_input_is_named(folder):
    with pytest.raises(MissingFileError, match=r"\*\.nothing"):
        find_sources(["a.txt", "*.nothing"])


def test_a_link_back_to_a_folder_repeats_nothing(folder):
    (folder / "sub/up").symlink_to(folder)
    assert names(".") == ["a.txt", "b.jsonl", "c.JSON.gz"]


def test_a_file_named_twice_is_pointed_out(folder, caplog):
    assert names(["a.txt", "*.txt"]) == ["a.txt", "a.txt"]
    assert "named 2 times" in caplog.text


@pytest.mark.parametrize("input_format", [None, "parquet"])
def test_a_description_of_the_dataset_is_passed_over(tmp_path, caplog, input_format):
    for name in ("a/0.parquet", "a/dataset_info.json", "a/state.json", "b/state.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = [source.path for source in find_sources(tmp_path, input_format)]
    assert found == [str(tmp_path / "a/0.parquet"), str(tmp_path / "b/state.json")]
    assert "dataset_info.json" in caplog.text


def test_a_build_of_rows_is_no_input(tmp_path):
    for name in ("meta.json", "build/meta.json", "build/train.npy", "build/val.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [source.path for source in find_sources(tmp_path)] == [str(tmp_path / "meta.json")]
