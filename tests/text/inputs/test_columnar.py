import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from indexed.errors import InputError
from indexed.text.inputs.opening import open_inputs
from indexed.text.inputs.reader import UnitReader
from indexed.text.inputs.units import plan_units
from indexed.text.utf8 import Utf8Texts
from tests.text.inputs.samples import TEXTS, read, write

DICTIONARY = pa.dictionary(pa.int32(), pa.string())
TYPES = [pa.string(), DICTIONARY, pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]


def write_column(path, column, group=None, **options):
    table = pa.table({"text": column})
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=group, **options)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, group)
    return path


def units_of(path, size):
    [source], reading = open_inputs(path)
    return list(plan_units(source, reading, size=size)), reading


@pytest.mark.parametrize("group", [5, None])
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_any_type_of_text_is_read_as_plain_strings(tmp_path, kind, name, group):
    path = write_column(tmp_path / name, pa.array(TEXTS, kind), group)
    assert read(path) == TEXTS
    units, reading = units_of(path, 2000)
    assert sum(len(unit.packed or b"") for unit in units) < 3 * len("".join(TEXTS))
    assert {type(UnitReader(reading, as_bytes=True)(unit).columns[0]) for unit in units} == {Utf8Texts}
    write_column(path, pa.array(["a", None, "b"], kind), group)
    assert read(path) == ["a", "b", "'text' is null, not text"]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_bytes_in_lists_and_bytes_that_are_no_text(tmp_path, name):
    assert read(write_column(tmp_path / name, [[b"a", b"b"], []])) == [["a", "b"], []]
    path = write_column(tmp_path / name, [b"a", b"\xff", b"c"])
    assert read(path) == ["a", "c", "a string that is not valid utf-8"]


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("a.parquet", pa.string(), {}),
        ("a.parquet", DICTIONARY, {}),
        ("a.parquet", pa.string(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        ("a.arrow", DICTIONARY, {}),
    ],
)
def test_repeated_texts_fill_units_by_their_full_size(tmp_path, name, kind, options):
    texts = [f"{n} {text}" for n, text in enumerate(TEXTS * 10)] + ["again " * 400] * 400
    units, reading = units_of(write_column(tmp_path / name, pa.array(texts, kind), 200, **options), 40_000)
    found = [UnitReader(reading)(unit).columns[0] for unit in units]
    assert [text for each in found for text in each] == texts
    assert max(len("".join(each)) for each in found) < 45_000


def test_workers_read_the_row_groups_after_one_without_repeats(tmp_path):
    units, _ = units_of(write(tmp_path / "a.parquet", TEXTS * 5, group=60), 10_000)
    assert [list(unit.groups) for unit in units] == [[], [1], [2], [3], [4]]


def test_an_arrow_stream_ends_only_between_batches(tmp_path, caplog):
    path = write_column(tmp_path / "a.arrow", ["a", "b", "c"], 2)
    data, results = path.read_bytes(), []
    for end in range(len(data)):
        path.write_bytes(data[:end])
        try:
            results.append(read(path))
        except InputError as error:
            assert "cut short" in str(error)
    assert results == [[], ["a", "b"], ["a", "b", "c"]]
    assert caplog.text.count("has no end mark") == 3


def test_joined_arrow_streams_are_all_read(tmp_path):
    path = tmp_path / "a.arrow"
    path.write_bytes(b"".join(write_column(path, pa.array(TEXTS, kind)).read_bytes() for kind in TYPES))
    assert read(path) == TEXTS * len(TYPES)


@pytest.mark.parametrize("group", [7, None])
def test_a_page_checksum_is_checked(tmp_path, group):
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    path = write_column(tmp_path / "a.parquet", TEXTS, group, **options)
    path.write_bytes(path.read_bytes().replace(b'50 "na', b'50 "no'))
    with pytest.raises(InputError, match=r"a\.parquet .*damaged.*checksum"):
        read(path)
