import bisect
import doctest
import inspect
import json
import random
from pathlib import Path

import pytest

import indexed
from indexed.errors import FormatError, IndexedWarning, OptionError
from indexed.format.manifest import Block, read_manifest, read_tables
from tests.commands import stored_texts, write_jsonl


def numbered_lines(path, seed):
    """Lines that hold their own number, among blank and bad ones."""
    rng = random.Random(seed)
    lines = [rng.choices([json.dumps({"text": str(n)}), "", "{"], [20, 2, 1])[0] for n in range(1, 200)]
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def parts(tmp_path, small_units):
    for part in (0, 1):
        inputs = [numbered_lines(tmp_path / f"{part}{name}.jsonl", seed=f"{part}{name}") for name in "ab"]
        indexed.preprocess(inputs, tmp_path / f"parts/{part}", tokenizer="bytes", on_error="skip")
    return tmp_path / "parts"


@pytest.mark.parametrize("merged", [False, True])
def test_the_tables_describe_the_files(parts, merged):
    prefix = indexed.merge(parts, parts.parent / "all") if merged else parts / "0_text_document"
    manifest, tables, texts = read_manifest(prefix), read_tables(prefix), stored_texts(prefix)

    assert json.loads(Path(f"{prefix}.manifest").read_text())["version"] == 1
    assert manifest.totals.documents == sum(each.documents for each in manifest.inputs) == len(texts)
    for document, text in enumerate(texts):
        mark = tables.line_marks[
            bisect.bisect(tables.line_marks, document, key=lambda mark: mark.document) - 1
        ]
        assert mark.line + document - mark.document == int(text)
    assert tables.skipped
    for row in tables.skipped:
        assert Path(manifest.inputs[row.input].path).read_text().split("\n")[row.line - 1] == "{"
    for ending, blocks in ((".bin", tables.bin_blocks), (".idx", tables.idx_blocks)):
        with open(f"{prefix}{ending}", "rb") as file:
            assert [Block.of(file.read(block.size)) for block in blocks] == blocks
            assert file.read() == b""


def test_a_merge_refuses_another_tokenizer(parts):
    numbers = indexed.load_tokenizer(type="NullTokenizer", vocab_size=100)
    indexed.preprocess(write_jsonl(parts.parent / "n.jsonl", ["1 2"]), parts / "2", tokenizer=numbers)
    with pytest.raises(OptionError, match="different tokenizers"):
        indexed.merge(parts, parts.parent / "all")


def test_a_stale_manifest_is_not_carried_into_a_merge(parts):
    (parts / "0_text_document.manifest").write_bytes((parts / "1_text_document.manifest").read_bytes())
    with pytest.warns(IndexedWarning, match="describes another dataset"):
        assert read_manifest(indexed.merge(parts, parts.parent / "all")) is None


@pytest.mark.parametrize(("content", "cause"), [("{", "damaged"), ('{"version": 99}', "newer release")])
def test_an_unreadable_manifest_is_named(tmp_path, content, cause):
    (tmp_path / "a.manifest").write_text(content)
    with pytest.raises(FormatError, match=cause):
        read_manifest(tmp_path / "a")


def test_the_example_in_the_docstring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = doctest.DocTestFinder().find(indexed.preprocess)
    assert doctest.DocTestRunner().run(example) == (0, 5)
    for name in inspect.signature(indexed.preprocess).parameters:
        assert f" {name}: " in indexed.preprocess.__doc__
