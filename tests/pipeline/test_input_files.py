"""Files as people save them give the clean result. Bad ones name the place and the cause."""

import gzip
import json
import os
import re

import pytest

import indexed
from indexed.errors import InputError, OptionError
from indexed.format.manifest import read_manifest, read_tables
from indexed.text.inputs.compression import zstd
from tests.commands import stored_texts

TEXTS = ["first", "naïve café", "tab\tand\nnewline", "", "last"] * 20
CLEAN = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
GOOD = b'{"text": "good"}\n'


def build(tmp_path, data, name="a.jsonl", **options):
    (tmp_path / name).write_bytes(data)
    indexed.preprocess(tmp_path / name, tmp_path / "o", **{"tokenizer": "bytes", "workers": 1, **options})
    return stored_texts(tmp_path / "o_text_document")


VARIANTS = {
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "joined files with boms": CLEAN.replace(b'{"id"', b'\xef\xbb\xbf{"id"'),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n \t\n\n"),
    "no final newline": CLEAN[:-1],
    "odd unread values": CLEAN.replace(
        b": 1,", b': [NaN, -Infinity, 1e999, "\\ud800", ' + b"9" * 5000 + b"],"
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_harmless_differences(tmp_path, small_units, variant):
    assert build(tmp_path, VARIANTS[variant]) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "UTF-8-SIG"])
def test_other_encodings(tmp_path, small_units, encoding):
    assert build(tmp_path, CLEAN.decode().encode(encoding), encoding=encoding) == TEXTS


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("zst", zstd.compress)])
def test_archives_of_several_members_are_whole_and_cut_ones_are_named(
    tmp_path, small_units, ending, compress
):
    packed, name = compress(CLEAN[:1001]) + compress(CLEAN[1001:]), f"a.jsonl.{ending}"
    with pytest.raises(InputError, match=f"{name} is cut short"):
        build(tmp_path, packed[:-9], name)
    assert not list(tmp_path.glob("o_*"))
    assert build(tmp_path, packed, name) == TEXTS


def test_plain_text_is_a_document_a_line(tmp_path):
    assert build(tmp_path, "\ufeffone \r\n\r\n\ufeff two\u2028halves\n  \nend".encode(), "a.txt") == [
        "one ",
        " two\u2028halves",
        "end",
    ]


BAD_LINES = {
    b'{"text": "cut he': "cut short",
    b'{"text": "a"} {"text": "b"}': "column 15: Extra data",
    b'{"body": "a", "id": 1}': "no key 'text'; the keys are 'body', 'id'",
    b'{"text": null}': "'text' is null",
    b'{"text": 7}': "'text' is a number",
    b'{"text": ["a", null]}': "'text' holds null",
    b'{"text": "caf\xe9"}': "not valid utf-8",
    b'{"text": "\\ud83d"}': "half of a surrogate pair",
    b'"just a string"': "found a string",
    b"plain words": "`input_format='text'`",
    b'{"a": ' + b"[" * 100_000: "nested too deeply",
    b'{"text": "' + b"x" * 300_000 + b'"}': "`max_record_bytes`",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=BAD_LINES.values())
def test_a_bad_line_stops_the_run(tmp_path, small_units, line):
    with pytest.raises(InputError, match=rf"a\.jsonl:102: .*{re.escape(BAD_LINES[line])}"):
        build(tmp_path, GOOD * 100 + b"\n" + line + b"\n" + GOOD, max_record_bytes=200_000)
    assert not list(tmp_path.glob("o_*"))


def test_skipping_records_each_bad_line(tmp_path, small_units):
    data = b"".join(GOOD + line + b"\n" for line in BAD_LINES)

    assert build(tmp_path, data, on_error="skip", max_record_bytes=200_000) == ["good"] * len(BAD_LINES)

    skipped = read_tables(tmp_path / "o_text_document").skipped
    assert [row.line for row in skipped] == list(range(2, 2 * len(BAD_LINES) + 1, 2))
    # A manifest spells an option as its flag, as every release has.
    flags = {"`input_format='text'`": "--input-format text", "`max_record_bytes`": "--max-record-bytes"}
    causes = [flags.get(cause, cause) for cause in BAD_LINES.values()]
    assert all(cause in row.cause for cause, row in zip(causes, skipped, strict=True))
    assert read_manifest(tmp_path / "o_text_document").inputs[0].skipped == len(BAD_LINES)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps({"text": "a"}, indent=2).encode(), "pretty-printed"),
        (CLEAN.decode().encode("utf-16"), "`encoding='utf-16'`"),
        (CLEAN.decode().encode("utf-16-le"), "`encoding='utf-16-le'`"),
        (gzip.compress(CLEAN), "must end in .gz"),
        (b"\n", "no documents"),
        (b'{"body": "a"}\n', "every record was skipped.*no key"),
    ],
    ids=range(6),
)
def test_a_fault_of_the_whole_file_is_not_skipped(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        build(tmp_path, data, on_error="skip")
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_undecodable_bytes_have_a_line_in_any_encoding(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt:2: .*not valid cp1252"):
        build(tmp_path, b"fine\nbad \x81\n", "a.txt", encoding="cp1252")


def test_text_that_the_tokenizer_refuses_has_a_line(tmp_path):
    numbers = indexed.load_tokenizer(type="NullTokenizer", vocab_size=100)
    with pytest.raises(InputError, match=r"a\.txt:2: .*three"):
        build(tmp_path, b"65 66\nthree\n67", "a.txt", tokenizer=numbers)
    assert build(tmp_path, b"65 66\nthree\n67", "a.txt", tokenizer=numbers, on_error="skip") == ["AB", "C"]


def test_an_id_never_wraps(tmp_path):
    with pytest.raises(OptionError, match="195 does not fit dtype int8"):
        build(tmp_path, CLEAN, dtype="int8")


def test_a_doubtful_format_or_encoding_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match="looks like JSONL"):
        build(tmp_path, CLEAN, "a.txt")
    with pytest.raises(InputError, match="leave out `encoding`"):
        build(tmp_path, VARIANTS["bom"], encoding="cp1252")
    assert build(tmp_path, CLEAN, "a.txt", input_format="jsonl") == TEXTS


def test_a_file_named_by_its_descriptor(tmp_path):
    (tmp_path / "a").write_bytes(CLEAN)
    with open(tmp_path / "a") as file:
        indexed.preprocess(f"/dev/fd/{file.fileno()}", tmp_path / "o", tokenizer="bytes")
    assert stored_texts(tmp_path / "o_text_document") == TEXTS


def test_odd_names(tmp_path):
    source = tmp_path / os.fsdecode(b"caf\xe9.jsonl")
    source.write_text(json.dumps({'a"b': "text"}))
    indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", json_keys='a"b')
    assert stored_texts(tmp_path / 'o_a"b_document') == ["text"]
