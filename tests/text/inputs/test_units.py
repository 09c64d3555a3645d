import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexed.text.inputs import units
from indexed.text.inputs.options import ReadOptions
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.sources import Source

contents = st.lists(st.sampled_from(["a", "é", "bcdefgh", " ", "\n", "\n", "\r", "\r\n"]), max_size=40).map(
    "".join
)


def read(path, options, size, start=0):
    """Each document or bad record with its line, and where each unit stopped."""
    found, stops, line = [], [], 0
    for unit in units.plan_units(Source.of(str(path)), options, size=size, start=start):
        records = UnitReader(options)(unit)
        rows = [
            *zip(records.lines, records.columns[0], strict=True),
            *((n, None) for n, _ in records.problems),
        ]
        found += sorted((line + number, text) for number, text in rows)
        line += records.line_count
        stops.append((unit.stop, len(found)))
    return found, stops


@pytest.mark.parametrize("form", ["plain", "gzip", "utf-16"])
@settings(max_examples=300)
@given(text=contents, size=st.integers(1, 30), limit=st.sampled_from([1, 3, 9, 1000]), scan=st.integers(1, 9))
def test_any_cut_gives_the_same_lines_and_is_a_place_to_resume(
    tmp_path, monkeypatch, form, text, size, limit, scan
):
    monkeypatch.setattr(units, "_SCAN_BYTES", scan)
    options = ReadOptions(encoding="utf-16" if form == "utf-16" else "utf-8", max_record_bytes=limit)
    path = tmp_path / ("a.txt.gz" if form == "gzip" else "a.txt")
    data = text.encode(options.encoding)
    path.write_bytes(gzip.compress(data) if form == "gzip" else data)
    expected = [
        (number, None if len(line) > limit else line.decode())
        for number, line in enumerate(text.encode().splitlines())
        if line.strip() or len(line) > limit
    ]

    found, stops = read(path, options, size)

    assert found == expected
    for stop, count in stops[::3]:
        rest, _ = read(path, options, size + 1, start=stop)
        assert [text for _, text in rest] == [text for _, text in expected[count:]]


def test_a_huge_record_is_refused_without_being_read(tmp_path):
    path = tmp_path / "a.txt"
    with open(path, "wb") as file:
        file.write(b"a short line\n" * 9 + b"x" * 100)
        file.truncate(10**11)
    options = ReadOptions(max_record_bytes=1000)

    records = UnitReader(options)(next(units.plan_units(Source.of(str(path)), options, size=500)))

    assert [line for line, _ in records.problems] == [9]
    assert "`max_record_bytes`" in records.problems[0].cause
