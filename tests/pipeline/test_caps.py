import pytest

import indexed
from indexed.errors import InputError
from indexed.format.manifest import Block, read_manifest, read_tables
from tests.commands import pair_bytes, stored_texts, write_jsonl

TEXTS = [f"{number:03}" + "x" * 7 for number in range(200)]  # Ten tokens each.


@pytest.mark.parametrize(
    ("caps", "kept"),
    [
        ({"max_documents": 1}, 1),
        ({"max_documents": 150}, 150),
        ({"max_tokens": 1230}, 123),
        ({"max_tokens": 1239}, 123),
        ({"max_tokens": 999, "max_documents": 100}, 99),
        ({"max_tokens": 10**9}, 200),
    ],
)
def test_a_cap_gives_the_bytes_of_the_shorter_input(tmp_path, small_units, caps, kept):
    indexed.preprocess(write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "a", tokenizer="bytes", **caps)
    indexed.preprocess(write_jsonl(tmp_path / "b.jsonl", TEXTS[:kept]), tmp_path / "b", tokenizer="bytes")

    prefix = tmp_path / "a_text_document"
    assert pair_bytes(prefix) == pair_bytes(tmp_path / "b_text_document")
    assert read_manifest(prefix).totals == read_manifest(tmp_path / "b_text_document").totals
    with open(f"{prefix}.bin", "rb") as file:
        assert all(Block.of(file.read(block.size)) == block for block in read_tables(prefix).bin_blocks)


def test_only_bad_records_before_the_cap_count(tmp_path):
    (source := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{\n{"text": "c"}\n')
    with pytest.raises(InputError, match=r"a\.jsonl:3"):
        indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", max_documents=3)
    indexed.preprocess(source, tmp_path / "o", tokenizer="bytes", max_documents=2)
    assert stored_texts(tmp_path / "o_text_document") == ["a", "b"]


def test_a_cap_below_the_first_document(tmp_path):
    with pytest.raises(InputError, match="first document alone"):
        indexed.preprocess(
            write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "o", tokenizer="bytes", max_tokens=9
        )
