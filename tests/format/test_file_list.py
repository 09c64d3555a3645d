import os
import random

import pytest

from indexed.errors import FormatError
from indexed.format import file_list
from indexed.format.file_list import LIST_FOLDER, Entry, FileList, joined


def entries(names):
    return [Entry(f"/in/{name}.jsonl", name, "_text_document.idx") for name in names]


@pytest.mark.parametrize(
    ("old", "new", "both"),
    [
        ("ac", "bd", "abcd"),
        ("zam", "a", "zam"),
        ("zam", "amz", "amz"),
        ("abc", "bcd", "abcd"),
        ("", "ba", "ba"),
    ],
)
def test_the_order_of_joined_lists(old, new, both):
    assert joined(entries(old), entries(new)) == entries(both)


@pytest.mark.parametrize("seed", range(5))
def test_writers_that_overlap_lose_nothing(tmp_path, seed):
    rng, opened, written = random.Random(seed), {}, set()
    for name in rng.sample("abcdefgh" * 2, 16):
        if name not in opened:
            opened[name] = FileList(str(tmp_path))
            continue
        opened[name].replace(joined(opened[name].entries, entries(name)))
        written.add(name)
        assert FileList(str(tmp_path)).entries == entries(sorted(written))
    last = FileList(str(tmp_path))
    last.replace(last.entries)
    assert len(os.listdir(tmp_path / LIST_FOLDER)) == 1


def test_a_reader_follows_a_list_that_is_replaced_under_it(tmp_path, monkeypatch):
    (writer := FileList(str(tmp_path))).replace(entries("a"))
    read = file_list._read

    def late(path):
        writer.replace(entries("ab"))
        return read(path)

    monkeypatch.setattr(file_list, "_read", late)
    assert FileList(str(tmp_path)).entries == entries("ab")


def test_a_name_need_not_be_utf8(tmp_path):
    FileList(str(tmp_path)).replace(entries([os.fsdecode(b"\xff")]))
    assert os.fsencode(FileList(str(tmp_path)).entries[0].stem) == b"\xff"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2}', "newer release"),
        ('{"version": 1, "datasets": [', "damaged"),
        ("[]", "damaged"),
        ('{"version": 1, "datasets": [["a"]]}', "damaged"),
        ('{"version": 1, "datasets": [["a", "../a", ".idx"]]}', "no path below"),
    ],
)
def test_a_list_that_cannot_be_trusted_is_refused(tmp_path, content, message):
    (tmp_path / LIST_FOLDER).mkdir()
    (tmp_path / LIST_FOLDER / f"1-{'0' * 32}.manifest").write_text(content)
    with pytest.raises(FormatError, match=message):
        FileList(str(tmp_path))
