"""Whatever is read as bytes must be what the parsers in Python give."""

import json
import random
import sys

import pyarrow as pa
import pytest

import indexed
from indexed.text.inputs import as_bytes, reader
from indexed.text.inputs.jsonl import JsonLinesParser
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.plain import PlainTextParser
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.sources import Source
from indexed.text.inputs.units import plan_units
from indexed.text.kernels import PADDING
from indexed.text.utf8 import Utf8Texts
from tests import models
from tests.commands import pair_bytes, write_jsonl

WORDS = ["a", "word ", "x" * 31, "y" * 70, *'"\\/\b\f\n\r\t\0\x1f\x7f\x80é\u07ff\u0800語\ud7ff\ue000\uffff']
WORDS += ["\U00010000", "😀", "\U0010ffff", "\u2028", "\ufeff", "\u3000", " ", ""]
NOT_UTF8 = [b"\x80", b"\xc1\xbf", b"\xc2", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xe8\xaa", b"\xf0\x8f\xbf\xbf"]
NOT_UTF8 += [b"\xf4\x90\x80\x80", b"\xf5\x80\x80\x80", b"\xf0\x9f\x98", b"\xff"]
DAMAGE = [bytes([byte]) for byte in b'{}[]:,"\\ \t\r\n\f\0\x1f019-+.eEutfn'] + NOT_UTF8
DAMAGE += [
    rb"\ud800",
    rb"\udbff",
    rb"\udc00",
    rb"\udfff",
    rb"\u00E9",
    rb"\u12",
    rb"\x",
    b"NaN",
    b"\xef\xbb\xbf",
]
DAMAGE += [b'"text":"again",', rb'"t\u0065xt":"again",', b'"text":1,', b"", b""]


def some_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(6)))


def some_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind == 0:
        return some_text(rng)
    if kind < 3:
        return rng.choice([0, -0.0, 10, -7, 1.5, 1e300, 2e-9, 10**30, True, False, None])
    values = [some_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if kind == 3 else {rng.choice(["text", "a", "é", ""]): value for value in values}


def some_line(rng, keys):
    fields = [(key, some_text(rng)) for key in keys]
    fields += [(name, some_value(rng)) for name in rng.sample(["id", "tex", "texts", "next", "a"], 2)]
    rng.shuffle(fields)
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\t", "\t: ")])
    line = json.dumps(dict(fields), ensure_ascii=rng.random() < 0.5, separators=separators)
    return (rng.choice(["", " "]) + line + rng.choice(["\n", "\r\n", " \n"])).encode()


def damaged(rng, data):
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.choice(DAMAGE) + data[at + rng.choice([0, 0, 1, 1, 2, 9, 999]) :]


def contents(records):
    return list(map(list, records.columns)), list(records.lines), records.line_count, records.problems


def is_taken(find, parser, data, options):
    """Fails if `find` takes the data and differs from the parser."""
    if found := find(data, options):
        assert contents(found) == contents(parser(data.splitlines(keepends=True))), data
        assert all(len(texts.data) >= texts.offsets[-1] + PADDING for texts in found.columns)
    return found is not None


@pytest.mark.parametrize("keys", [("text",), ("text", "é"), ("a.b",)])
def test_json_lines_are_read_as_the_parser_reads_them(keys):
    rng, options = random.Random(0), ReadOptions(keys=keys)
    parser, taken = JsonLinesParser(options), 0
    for _ in range(600):
        data = b"".join(some_line(rng, keys) for _ in range(rng.choice([1, 1, 3])))
        assert is_taken(as_bytes.json_records, parser, data, options), data
        for _ in range(20):
            taken += is_taken(as_bytes.json_records, parser, damaged(rng, data) or b" ", options)
    assert 1000 < taken < 6000


@pytest.mark.parametrize(
    "line",
    [
        rb'{"text": "a", "text": "b"}',
        rb'{"text": "a", "t\u0065xt": "b"}',
        rb'{"text": "\ud800"}',
        rb'{"text": ["a"]}',
        rb'{"text": "a", "b": NaN}',
        rb'{"text": "a", "b": [1}}',
        rb'{"text": "a",}',
        rb'{"text": "a"}{"text": "b"}',
        rb'{"b": {"text": "a"}}',
        b'{"text": "a", "b": ' + b"[" * 5000 + b"]" * 5000 + b"}",
        b"{}",
        b"",
    ],
    ids=lambda line: line[:32],
)
def test_an_unusual_line_is_left_to_the_parser(line):
    assert as_bytes.json_records(b'{"text": "a"}\n' + line + b"\n", ReadOptions()) is None


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_every_character_survives(ensure_ascii):
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))
    data = json.dumps({"text": text}, ensure_ascii=ensure_ascii).encode()
    assert list(as_bytes.json_records(data, ReadOptions()).columns[0]) == [text]


@pytest.mark.parametrize("keep_line_ends", [False, True])
@pytest.mark.parametrize("keep_blank_lines", [False, True])
def test_plain_lines_are_read_as_the_parser_reads_them(keep_line_ends, keep_blank_lines):
    rng = random.Random(0)
    options = ReadOptions(keep_line_ends=keep_line_ends, keep_blank_lines=keep_blank_lines)
    parser, taken = PlainTextParser(options), 0
    for _ in range(2000):
        data = "".join(some_text(rng) + rng.choice(["\n", "\r\n"]) for _ in range(3)).encode()
        for each in (data, damaged(rng, data) or b" "):
            taken += is_taken(as_bytes.plain_records, parser, each, options)
    assert 2000 < taken < 3500


def test_a_line_is_blank_if_python_calls_its_characters_spaces():
    codes = [code for code in range(0x11000) if not 0xD800 <= code < 0xE000 and chr(code) not in "\r\ufeff"]
    data, options = "".join(f"{chr(code)}\n" for code in codes).encode(), ReadOptions()
    assert is_taken(as_bytes.plain_records, PlainTextParser(options), data, options)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_arrow_strings_are_read_from_slices_and_chunks(kind):
    rng = random.Random(0)
    array = pa.array([some_text(rng) for _ in range(50)], kind)
    column = pa.chunked_array([array[7:20], array[:0], pa.array(["", ""], kind), array[30:], array])
    assert list(as_bytes.table_records(pa.table([column], ["text"])).columns[0]) == column.to_pylist()


def test_other_arrow_columns_are_left_to_python():
    columns = [pa.array([b"a", each]).view(pa.string()) for each in NOT_UTF8]
    columns += [pa.array([b"\xc3", b"\xa9"]).view(pa.string()), pa.array(["a", None]), pa.array([["a"]])]
    assert not any(as_bytes.table_records(pa.table([column], ["text"])) for column in columns)


@pytest.mark.parametrize(("name", "form"), [("in.jsonl", b'{"text": "%s"}\n'), ("in.txt", b"%s\n")])
def test_only_large_and_usual_units_are_read_as_bytes(tmp_path, name, form):
    line = form % (b"word " * 200)
    (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + line * 400 + b"\xff\n" + line * 200)
    options = ReadOptions()
    units = list(plan_units(Source.of(str(tmp_path / name)), options, size=300_000))
    found = list(map(UnitReader(options, as_bytes=True), units))
    assert [isinstance(records.columns[0], Utf8Texts) for records in found] == [True, False, False]
    assert list(map(contents, found)) == list(map(contents, map(UnitReader(options), units)))


def test_a_job_that_reads_bytes_writes_what_the_reference_writes(tmp_path):
    rng = random.Random(0)
    source = write_jsonl(tmp_path / "a.jsonl", [some_text(rng) for _ in range(12_000)])
    assert source.stat().st_size > reader._LEAST_FOR_KERNELS
    options = {"tokenizer": models.folder(models.GPT2), "append_eod": True, "workers": 1}
    for engine in ("auto", "reference"):
        indexed.preprocess(source, tmp_path / engine, engine=engine, **options)
    assert pair_bytes(tmp_path / "auto_text_document") == pair_bytes(tmp_path / "reference_text_document")


def test_more_lines_than_usual():
    assert list(as_bytes.json_records(b'{"text":"a"}\n' * 70_000, ReadOptions()).columns[0]) == ["a"] * 70_000
