import json
import random
import re
import subprocess
import sys
from itertools import pairwise

import pytest

import indexed
from indexed.errors import InputError, OptionError
from indexed.text.inputs import json_array, separated
from indexed.text.inputs.opening import open_inputs
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.units import extent, plan_units
from tests.commands import stored_texts
from tests.text.inputs.samples import NAMES, TEXTS, read, write


def check_any_cuts(path, expected, rng, **options):
    [source], reading = open_inputs(path, **options)
    end, reader, numberings = extent(source, reading), UnitReader(reading), set()
    for _ in range(6):
        texts, lines, line = [], [], 0
        for start, stop in pairwise(sorted([0, end, *(rng.randint(0, end) for _ in range(3))])):
            position = start
            while position < stop:  # Resumes after every second unit, with another size.
                units = plan_units(
                    source, reading, size=rng.choice([1, 300, 900, 10**5]), start=position, stop=stop
                )
                taken = list(units)[:2]
                for records in map(reader, taken):
                    texts += records.columns[0]
                    lines += [line + number for number in records.lines]
                    line += records.line_count
                position = taken[-1].stop if taken else stop
        assert texts == expected
        numberings.add(tuple(lines))
    assert len(numberings) == 1


@pytest.mark.parametrize("name", NAMES)
def test_any_cuts_give_the_same_records_and_lines(tmp_path, monkeypatch, name):
    rng = random.Random(name)
    for group in (1, 7, 100):
        monkeypatch.setattr(json_array, "_CHUNK", group)
        check_any_cuts(write(tmp_path / name, group=group), TEXTS, rng)


@pytest.mark.parametrize("name", NAMES)
def test_shards_cover_the_file(tmp_path, name):
    path = write(tmp_path / name)
    for number in range(3):
        indexed.preprocess(path, tmp_path / "o", tokenizer="bytes", workers=1, shard=f"{number}/3")
    parts = [stored_texts(index.with_suffix("")) for index in sorted(tmp_path.glob("o*.idx"))]
    assert all(parts)
    assert [text for part in parts for text in part] == TEXTS


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_cut_file_is_named_and_nothing_is_published(tmp_path, name):
    path = write(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=rf"{name}.*cut short"):
        indexed.preprocess(path, tmp_path / "o", tokenizer="bytes", workers=1, on_error="skip")
    assert not list(tmp_path.glob("o_*"))


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.arrow"])
def test_a_missing_column(tmp_path, name):
    with pytest.raises(InputError, match="no column 'body'; the columns are 'id', 'text'"):
        read(write(tmp_path / name), json_keys="body")


@pytest.mark.parametrize(("name", "line"), [("a.json", 8), ("a.parquet", 3), ("a.arrow", 3)])
def test_a_bad_record_has_its_place(tmp_path, name, line):
    path = write(tmp_path / name, rows=[{"text": "a"}, {"text": "b"}, {"text": None}])
    with pytest.raises(InputError, match=f"{name}:{line}: 'text' is null"):
        indexed.preprocess(path, tmp_path / "o", tokenizer="bytes", workers=1)


def test_a_large_row_group_is_dealt_out_in_small_units(tmp_path):
    [source], reading = open_inputs(write(tmp_path / "a.parquet", TEXTS * 100, group=10**6))
    sizes = [len(unit.packed) for unit in plan_units(source, reading, size=20_000)]
    assert len(sizes) > 20
    assert max(sizes) < 40_000


@pytest.mark.parametrize("group", [1, 1000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow"])
def test_nested_keys_and_raw_values(tmp_path, name, group):
    chat = [{"role": "user", "turn": 1}]
    rows = [{"meta": {"n": 1, "text": text}, "chat": chat} for text in TEXTS]
    path = write(tmp_path / name, rows=[*rows, {"meta": None, "chat": chat}], group=group)
    *texts, problem = read(path, json_keys="meta.text")
    assert texts == TEXTS
    assert "is null" in problem
    assert read(path, json_keys="chat", raw_values=True) == [chat] * 61
    write(path, rows=[row | {"meta.text": "literal"} for row in rows], group=group)
    assert read(path, json_keys="meta.text") == ["literal"] * 60


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ('\ufeffid,text\r\n1,"a,b"\r\n,\r\n\r\n2,c', {}, None),
        ('id, text\n1, "a,b"\n2, c\n', {}, None),
        ('id, text\n1,"a,b"\n2, c\n', {}, None),
        ("sep=;\nid;text\n1;a,b\n2;c\n", {}, None),
        ('id,text\n1,"a,b"\n\ufeffid,text\n2,c\n', {}, None),
        ("id;text\n1;a,b\n2;c\n", {}, None),
        ('"id";"text"\n1;a,b\n2;c\n', {}, None),
        ("id\ttext\n1\ta,b\n2\tc\n", {}, None),
        ('ID,Text\n1,"a,b"\n2,c\n', {}, None),
        ('TEXT\n"a,b"\nc\n', {}, None),
        ('Text,text\n1,"a,b"\n2,c\n', {}, None),
        ('Export,\n\nid,text\n1,"a,b"\n2,c\n', {}, None),
        ("Export, May\nID;Text\n1;a,b\nID;Text\n2;c\n", {}, None),
        ('Export\ntext\n"a,b"\nc\n', {"csv_skip_rows": 1}, "line 2: give `csv_skip_rows=1`"),
        ('by,me\nid,text\n1,"a,b"\n2,c\n', {"csv_skip_rows": 1}, "line 2: give `csv_skip_rows=1`"),
        ("text;x|text\n1|a,b\n2|c\n", {"csv_delimiter": "|"}, "give `csv_delimiter="),
        ('id|text\n"1|a,b\n2|c\n', {"csv_quoting": "none"}, "`csv_quoting='none'`"),
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, data, options, cause):
    (path := tmp_path / "a.csv").write_bytes(data.encode())
    assert read(path, **options) == ["a,b", "c"]
    if cause:
        with pytest.raises(InputError, match=re.escape(cause)):
            read(path)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("kind,body\ntext,a\nimage,b\n", {}),
        (",kind\nx,text\ny,image\n", {}),
        ("kind\n1,text\n2,image\n", {}),
        ("id,body\n1,a;text;b\n2,c\n", {}),
        ("Text,TEXT\na,b\n", {}),
        ("id;text\n1;a\n", {"csv_delimiter": ","}),
        ("Export\nMay\nid,text\n1,a\n", {"csv_skip_rows": 1}),
    ],
)
def test_a_header_is_not_guessed_from_data_or_against_the_options(tmp_path, data, options):
    (path := tmp_path / "a.csv").write_text(data)
    with pytest.raises(InputError, match=r"a\.csv:\d: .*column.* 'text'"):
        read(path, **options)


def test_an_unquoted_delimiter_does_not_shorten_a_text(tmp_path):
    (path := tmp_path / "a.csv").write_text('text\n"a\nb"\nc,d\n')
    with pytest.raises(InputError, match=r"a\.csv:4: 2 field"):
        indexed.preprocess(path, tmp_path / "o", tokenizer="bytes", workers=1)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("separator", "keep", "expected"),
    [
        ("line", "", [" a", "b", "c<s>", "d"]),
        ("line", "ends", [" a\n", "b\n", "c<s>\n", "d"]),
        ("line", "blank", ["", " a", "b", " ", "", "c<s>", "d"]),
        ("line", "ends blank", ["\n", " a\n", "b\n", " \n", "\n", "c<s>\n", "d"]),
        ("blank-line", "", [" a\nb", "c<s>\nd"]),
        ("blank-line", "ends", [" a\nb\n", "c<s>\nd"]),
        ("blank-line", "ends blank", ["\n a\nb\n \n\n", "c<s>\nd"]),
        ("file", "", [" a\nb\n \n\nc<s>\nd"]),
        ("<s>", "", [" a\nb\n \n\nc", "d"]),
        ("<s>", "ends blank", ["\n a\nb\n \n\nc", "\nd"]),
    ],
)
def test_document_separators(tmp_path, monkeypatch, end, separator, keep, expected):
    monkeypatch.setattr(separated, "_CHUNK", 2)
    (path := tmp_path / "a.txt").write_bytes("\ufeff\n a\nb\n \n\nc<s>\nd".replace("\n", end).encode())
    options = {"keep_line_ends": "ends" in keep, "keep_blank_lines": "blank" in keep}
    check_any_cuts(path, expected, random.Random(0), document_separator=separator, **options)


@pytest.mark.parametrize("separator", ["file", "blank-line", "<s>"])
def test_a_document_past_the_limit_is_refused(tmp_path, separator):
    (path := tmp_path / "a.txt").write_text("word\n" * 100)
    with pytest.raises(InputError, match="`max_record_bytes`"):
        read(path, document_separator=separator, max_record_bytes=50)


@pytest.mark.parametrize("option", [{"split": "train"}, {"document_separator": "file"}])
def test_an_option_that_would_do_nothing_is_refused(tmp_path, option):
    with pytest.raises(OptionError, match=f"`{next(iter(option))}`"):
        read(write(tmp_path / "a.jsonl"), **option)


def test_standard_input(tmp_path):
    command = [sys.executable, "-m", "indexed", "preprocess", "--input", "-", "--tokenizer", "bytes"]
    data = json.dumps([{"text": text} for text in TEXTS]).encode()
    subprocess.run([*command, "--input-format", "json"], input=data, cwd=tmp_path, check=True)
    assert stored_texts(tmp_path / "stdin_text_document") == TEXTS
