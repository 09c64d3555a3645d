"""The commands on a dataset's long records: an origins file, and a manifest with very many skipped rows."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from indexed.audit.runs.source_lines import SourceLines
from indexed.audit.verifying.verify import verify
from indexed.errors import IndexedWarning
from indexed.format.manifest import Input, LineMark, Manifest, Skipped, Totals, read_manifest, read_tables
from indexed.format.origins import origin_rows
from indexed.format.writer import DatasetFiles, DatasetWriter
from indexed.samples.data import open_data
from indexed.tokenizer_identity import TokenizerIdentity
from tests.audit.damage import cut, files_of

EOD = 9
INPUTS, LINES = [1, 0, 1, 0, 0, 1], [7, 3, 2, 9, 1, 4]
SOURCES = ["b:7", "a:3", "b:2", "a:9", "a:1", "b:4"]
RUN = ["--seq-length", 2, "--global-batch-size", 1, "--split", "1"]


def write(prefix, *, shuffled=False, skipped=0):
    """Six documents of two ids and an EOD, from the inputs `a` and `b`."""
    prefix = str(prefix)
    manifest = Manifest(
        dtype="uint16",
        tokenizer=TokenizerIdentity(vocab_size=10, special_ids={"eod": EOD}),
        engine={},
        options={"append_eod": True},
        totals=Totals(documents=6, sequences=6, tokens=18, skipped=skipped),
        inputs=[Input(name, "jsonl", 1, None, documents=3) for name in "ab"],
    )
    with DatasetWriter([DatasetFiles.indexed(prefix)], force=True) as writer:
        dataset = writer.stage(prefix, np.uint16)
        dataset.add_documents(np.array([[n, n, EOD] for n in range(6)], np.uint16).ravel(), [3] * 6)
        if shuffled:
            dataset.add_origins(origin_rows(INPUTS, LINES))
        dataset.write_index()
        rows = (Skipped(0, 4 + line, "the line is no JSON object") for line in range(skipped))
        dataset.write_manifest(
            manifest, skipped=rows, line_marks=[LineMark(0, 1, True), LineMark(3, 1, True)]
        )
        writer.commit()
    return prefix


def sources(prefix):
    data = open_data(prefix)
    return [str(line) for line in map(SourceLines(data).of, range(len(data)))]


def repaired(cli, prefix):
    status, out, err = cli("repair", prefix, "--output-prefix", f"{prefix}2", "--json", "--force")
    assert (status, err, verify(f"{prefix}2").findings) == (0, "", [])
    return json.loads(out)


def test_trace_gives_each_documents_own_origin(cli, tmp_path):
    prefix = write(tmp_path / "a", shuffled=True)
    assert (sources(prefix), verify(prefix).sound, verify(prefix).checked[-1]) == (SOURCES, True, "origins")
    assert ", a:9" in cli("trace", "--data-path", prefix, *RUN, "--document", 3)[1]


def test_repair_carries_the_origins(cli, tmp_path):
    sound = files_of(prefix := write(tmp_path / "a", shuffled=True))
    os.remove(f"{prefix}.idx")
    assert (repaired(cli, prefix)["original"], files_of(f"{prefix}2")) == (True, sound)
    cut(f"{write(prefix, shuffled=True)}.bin", 1)
    assert repaired(cli, prefix)["documents"] == 5
    assert sources(f"{prefix}2") == SOURCES[:5]
    assert [each.documents for each in read_manifest(f"{prefix}2").inputs] == [3, 2]


def change_a_line(path):
    data = bytearray(Path(path).read_bytes())
    data[-9] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("harm", [os.remove, lambda path: cut(path, 1), change_a_line])
def test_damaged_origins_are_found_and_left_out(cli, tmp_path, harm):
    sound = files_of(prefix := write(tmp_path / "a", shuffled=True))
    harm(f"{prefix}.origins")
    status, out, _ = cli("verify", prefix)
    assert (status, f"origins: {prefix}.origins" in out, "Try: indexed repair" in out) == (1, True, True)
    if harm is not change_a_line:  # Only the checksum of the whole file shows that.
        with pytest.warns(IndexedWarning, match="no source lines") as caught:
            assert sources(prefix) == ["None"] * 6
        assert len(caught) == 1
    report, new = repaired(cli, prefix), files_of(f"{prefix}2")
    assert (report["original"], len(report["lost"]), "source" in report["lost"][0]) == (False, 1, True)
    assert (new[".bin"], new[".idx"], ".origins" in new) == (sound[".bin"], sound[".idx"], False)


def test_memory_does_not_grow_with_the_skipped_records(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("indexed.format.manifest.READ_BYTES", 1 << 13)

    def peaks(skipped):
        sound, no_index, short = (write(tmp_path / name, skipped=skipped) for name in "abc")
        os.remove(f"{no_index}.idx")
        cut(f"{short}.bin", 1)
        for words in (
            ["verify", sound],
            ["info", sound],
            ["trace", "--data-path", sound, *RUN, "--step", 1],
            ["repair", no_index, "--output-prefix", tmp_path / "new", "--force"],
            ["repair", short, "--output-prefix", tmp_path / "new", "--force"],
        ):
            tracemalloc.start()
            status = cli(*words)[0]
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert status == 0
            yield peak
        assert sum(1 for _ in read_tables(tmp_path / "new").skipped) == skipped

    list(peaks(1))  # The first run imports modules.
    # The rows take 1.3 MB in the file, and several times that as objects.
    for few, many in zip(list(peaks(1000)), list(peaks(30_000)), strict=True):
        assert many < few + 600_000


def test_damage_deep_in_a_large_manifest_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("indexed.format.manifest.READ_BYTES", 1 << 10)
    path = Path(f"{write(tmp_path / 'a', skipped=500)}.manifest")
    path.write_bytes(path.read_bytes().replace(b"[0,300,", b"[0,3x0,"))
    assert [finding.kind for finding in verify(str(tmp_path / "a")).findings] == ["manifest"]
