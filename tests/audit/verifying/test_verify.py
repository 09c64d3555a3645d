import json
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import indexed
from indexed.audit.verifying.damaged_files import BlockSearch
from indexed.audit.verifying.findings import MAX_RANGES, AffectedDocuments
from indexed.audit.verifying.verify import verify
from indexed.errors import FormatError
from indexed.format.manifest import read_tables
from tests.audit import damage
from tests.audit.damage import DIALECTS, EOD, cut, documents, patch, preprocess, small_blocks, texts, write  # noqa: F401
from tests.format.files import build_with_megatron, patch_index, write_mmap, write_tnt
from tests.s3 import bucket, s3_server  # noqa: F401

in_small_blocks = pytest.mark.usefixtures("small_blocks")


def found(prefix, **options):
    """Each finding's kind, and the ranges of documents that it names."""
    findings = verify(str(prefix), **options).findings
    return {each.kind.value: each.documents and each.documents.ranges for each in findings}


@in_small_blocks
@pytest.mark.parametrize("dialect", DIALECTS)
def test_sound_files_raise_no_alarm(tmp_path, dialect):
    for made in (documents(sentences=3, empty=[0, 7, 19]), documents(1), [[[], [5]], [[]]], [[]], []):
        prefix = DIALECTS[dialect](tmp_path / "a", made)
        report, data = verify(prefix, vocab_size=EOD + 1), indexed.MMapIndexedDataset(prefix)
        assert (report.findings, report.dtype) == ([], data.dtype.name)
        assert (report.documents, report.tokens) == (data.index.document_count, data.token_count)


@in_small_blocks
def test_unusual_but_sound_files(tmp_path):
    assert found(build_with_megatron(tmp_path / "a", documents(sentences=2), np.int64, True)) == {}
    assert found(write_tnt(tmp_path / "a", [[[1, 2], [3, 4]], [5], [[], []], [6]], doc_idx=[0, 2, 6])) == {}
    assert found(write_mmap(tmp_path / "a", doc_idx=[0, 5, 5])) == {}  # DeepSpeed's analyzer, merged.
    assert found(damage.write_sparse(tmp_path / "a", [2**30, 2**30, 5], "none")) == {}
    report = verify(write_mmap(tmp_path / "a", dtype="f8", code=6), vocab_size=2)
    assert report.sound
    assert "float64" in report.not_checked[0]


def test_every_changed_byte_is_caught_with_a_manifest(tmp_path):
    prefix, rng = preprocess(tmp_path / "a", [["ab", "c"], "", "defg"]), random.Random(0)
    assert found(prefix) == {}
    for path in (f"{prefix}.bin", f"{prefix}.idx"):
        for place, byte in enumerate(Path(path).read_bytes()):
            for other in (byte ^ 1, (byte + rng.randrange(1, 256)) % 256):
                patch(path, place, bytes([other]))
                findings = verify(prefix).findings
                assert {each.file for each in findings if each.kind == "checksum"} == {path}, (place, other)
            patch(path, place, bytes([byte]))


def test_a_byte_that_changes_the_dialect_is_caught(tmp_path):
    prefix = preprocess(tmp_path / "a", texts(8))
    patch_index(prefix, 26, 8)  # One boundary fewer leaves room for eight modes.
    assert indexed.MMapIndexedDataset(prefix).index.has_modes
    assert "checksum" in found(prefix)


@in_small_blocks
def test_a_changed_token_names_the_documents_of_its_block(tmp_path, small_units):
    parts = [preprocess(tmp_path / name, texts(60, seed)) for seed, name in enumerate("ab")]
    merged = indexed.merge(parts, tmp_path / "all")
    assert found(merged) == {}
    edges = np.cumsum([0, *(block.size for block in read_tables(merged).bin_blocks)])
    starts = indexed.MMapIndexedDataset(merged).sequence_pointers.tolist()
    patch(f"{merged}.bin", edges[5] + 2, b"z")
    assert found(merged) == {"checksum": [[starts.index(edges[5]), starts.index(edges[6])]]}


@in_small_blocks
@pytest.mark.parametrize("dialect", DIALECTS)
def test_ids_outside_the_vocabulary(tmp_path, dialect):
    made = documents(sentences=1 if "fairseq" in dialect else 3)
    made[0][0][0], made[6][-1][-1], made[7][0][0], made[19][-1][-1] = 257, 300, 300, 60000
    prefix = DIALECTS[dialect](tmp_path / "a", made)
    assert found(prefix, vocab_size=257) == {"ids": [[0, 1], [6, 8], [19, 20]]}
    assert (
        "4 values outside 0 to 256, first 257, at token 0"
        in verify(prefix, vocab_size=257).findings[0].message
    )
    assert found(prefix, vocab_size=60001) == found(prefix) == {}


def test_negative_ids(tmp_path):
    assert found(DIALECTS["int32"](tmp_path / "a", [[[1]], [[-1]]]), vocab_size=9) == {"ids": [[1, 2]]}
    assert found(DIALECTS["fairseq-tnt"](tmp_path / "a", [[[0]], [[-1]]]), vocab_size=9) == {"ids": [[1, 2]]}


def test_the_vocabulary_comes_from_the_flags_or_the_manifest(tmp_path, cli):
    prefix = write(tmp_path / "a", [[[261]], [[262]]])
    status, out, _ = cli("verify", prefix)
    assert (status, "Not checked: ids" in out, "Not checked: checksums" in out) == (0, True, True)
    assert "Affects 1 document (1)" in cli("verify", prefix, "--tokenizer", "bytes")[1]
    assert "Affects 2 documents (0:2)" in cli("verify", prefix, "--vocab-size", 261)[1]
    assert cli("verify", prefix, "--tokenizer-type", "NullTokenizer", "--vocab-size", 262)[0] == 0
    assert "at least 1" in cli("verify", prefix, "--vocab-size", 0)[2]
    prefix = preprocess(tmp_path / "b", ["a", "b"])
    patch(f"{prefix}.bin", 5, b"\2")
    assert found(prefix) == {"checksum": [[0, 2]], "ids": [[1, 2]]}


@in_small_blocks
@pytest.mark.parametrize(
    ("wrap", "lengths", "first"),
    [
        ("signed sum", [2**30, 2**30, 5], 1),
        ("signed sum", [7, *[2**29] * 5, 3], 3),
        ("unsigned sum", [7, *[2**29] * 5, 3], 5),
        ("product alone", [7, 2**30, 9, 2**30, 3], 2),
        ("sum of tokens", [7, *[2**29] * 5, 3], 5),
    ],
)
def test_wrapped_pointers(tmp_path, wrap, lengths, first):
    prefix = damage.write_sparse(tmp_path / "a", lengths, wrap)
    assert found(prefix) == {"wrapped-pointers": [[first, len(lengths)]]}
    with pytest.raises(FormatError, match=r"overflow 32 bits.*indexed repair"):
        indexed.MMapIndexedDataset(prefix)


@in_small_blocks
def test_other_damage_to_the_index_is_placed_and_not_misnamed(tmp_path):
    def after(offset, value, form="<q"):
        patch_index(prefix := write(tmp_path / "a", documents()), offset, value, form)
        return found(prefix)

    lengths, pointers, ends = 34, 34 + 4 * 20, 34 + 12 * 20
    assert after(pointers + 8 * 9 + 4, -1, "<i") == {"pointers": [[8, 11]]}
    assert after(pointers, 2) == {"pointers": [[0, 2]]}
    assert after(lengths + 4 * 5, 99, "<i") == {"pointers": [[5, 7]]}
    assert after(lengths + 4 * 19, -1, "<i") == {"lengths": [[19, 20]]}
    assert after(ends + 8 * 9, 2) == {"document-index": [[7, 10]]}
    assert after(ends + 8 * 20, 21) == {"document-index": [[19, 20]]}
    for offset, value in ((0, 0), (9, 2), (17, 99), (18, 19), (18, 21), (25, 1), (26, 20)):
        assert after(offset, value, "B") == {"header": None}, offset


@in_small_blocks
@pytest.mark.parametrize("sentences", [1, 3])
def test_uncounted_eods(tmp_path, sentences):
    made = documents(sentences=sentences, empty=[0, 8])
    assert found(damage.write_uncounted(tmp_path / "a", made)) == {"uncounted-eod": [[1, 20]]}
    merged = damage.write_uncounted(tmp_path / "a", made, counted=[*range(5), *range(12, 16)])
    assert found(merged) == {"uncounted-eod": [[5, 20]]}
    assert "(id 256) of 10 documents" in verify(merged).findings[0].message


def test_a_long_bin_alone_is_no_uncounted_eod(tmp_path):
    for eod in (True, False):
        prefix = write(tmp_path / "a", documents(eod=eod))
        with open(f"{prefix}.bin", "ab") as file:
            file.write(np.full(20, EOD, "u2").tobytes())
        assert found(prefix) == {"surplus": None}


@in_small_blocks
def test_a_missing_document_index(tmp_path):
    for ends, first in (([0], 0), ([], 0), ([0, 2], 1)):
        prefix = write_mmap(tmp_path / "a", doc_idx=ends)
        count = indexed.MMapIndexedDataset(prefix).index.document_count
        assert found(prefix) == {"missing-document-index": [[first, count]]}
    assert found(write_tnt(tmp_path / "a", doc_idx=[0])) == {"missing-document-index": [[0, 5]]}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_cut_is_named(tmp_path, dialect):
    made = documents(5, sentences=1 if "fairseq" in dialect else 2)
    prefix = DIALECTS[dialect](tmp_path / "a", made)
    data = indexed.MMapIndexedDataset(prefix, mmap=False)
    ends = np.cumsum([sum(map(len, document)) for document in made]) * data.dtype.itemsize
    for size in reversed(range(ends[-1])):
        os.truncate(f"{prefix}.bin", size)
        assert found(prefix) == {"cut-copy": [[sum(ends <= size), 5]]}
    DIALECTS[dialect](prefix, made)
    for size in reversed(range(data.index.idx.size)):
        os.truncate(f"{prefix}.idx", size)
        is_plain_megatron = dialect == "multimodal" and size == data.index.idx.size - len(data)
        assert list(found(prefix)) == ["cut-copy"] * (not is_plain_megatron), size


def test_a_cut_inside_a_checksum_block_is_owned_up_to(tmp_path):
    prefix = preprocess(tmp_path / "a", ["abc", "de"])
    cut(f"{prefix}.bin", 2)
    assert found(prefix) == {"cut-copy": [[1, 2]]}
    assert "last 12 bytes" in verify(prefix).not_checked[0]
    os.remove(f"{prefix}.idx")
    assert found(prefix) == {"missing-file": None, "cut-copy": None}


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.pop("idx_blocks"),
        lambda manifest: manifest.update(dtype="O"),
        lambda manifest: manifest.update(version=2),
        lambda manifest: manifest["totals"].update(tokens=1),
        lambda manifest: manifest["totals"].update(documents=1),
        lambda manifest: manifest["tokenizer"].update(vocab_size="many"),
        lambda manifest: manifest["tokenizer"].update(special_ids=[]),
        lambda manifest: manifest["bin_blocks"].insert(0, [-2, "0" * 16]),
        lambda manifest: manifest["idx_blocks"][0].__setitem__(1, "xyz"),
    ],
)
def test_a_damaged_manifest(tmp_path, change):
    prefix = preprocess(tmp_path / "a", texts(8))
    damage.edit_manifest(prefix, change)
    assert found(prefix) == {"manifest": None}


def test_a_manifest_that_is_cut_or_left_behind(tmp_path):
    prefix = preprocess(tmp_path / "a", texts(8))
    for count in (2, 30):
        write(prefix, documents(count))
        assert ["remove the manifest" in each.message for each in verify(prefix).findings] == [True]
    cut(f"{prefix}.manifest", 9)
    assert found(prefix) == {"manifest": None}


def test_a_flat_file_has_no_index_to_miss(tmp_path):
    prefix = preprocess(tmp_path / "a", texts(8), output_format="flat")
    assert (found(prefix), verify(prefix).dialect) == ({}, "flat")
    patch(f"{prefix}.bin", 0, b"z")
    assert found(prefix) == {"checksum": None}


@in_small_blocks
def test_a_loss_mask_is_checked_with_its_tokens(tmp_path):
    made = documents(sentences=2)
    prefix, mask = damage.write_masked(tmp_path / "a", made), tmp_path / "a_loss_mask"
    assert (found(prefix), verify(prefix).checked) == ({}, ["index", "loss mask"])
    patch(f"{mask}.bin", 0, b"\2")
    assert found(prefix) == found(mask) == {"ids": [[0, 1]]}
    others = {
        "lengths differ": [[[1, 1]], [[1]], [[1], [1]]],
        "boundaries differ": [[[1]], [[1, 1], [1]], [[1]]],
        "other numbers": [[[1]]],
    }
    for cause, other in others.items():
        damage.write_masked(prefix, other)
        write(prefix, [[[1]], [[1, 1]], [[1], [1]]])
        assert [cause in each.message for each in verify(prefix).findings] == [True]
    write(mask, [[[1]], [[1, 1]], [[1], [1]]])
    assert found(prefix) == {"loss-mask": None}


def test_folders_and_globs_go_on_after_damage(tmp_path, cli):
    os.remove(write(tmp_path / "a", documents()) + ".idx")
    damage.write_masked(tmp_path / "b", documents())
    cut(write(tmp_path / "c", documents()) + ".bin", 1)
    for name in (tmp_path, tmp_path / "*"):
        status, out, _ = cli("verify", name, "--json")
        reports = json.loads(out)["datasets"]
        assert (status, [each["sound"] for each in reports]) == (1, [False, True, False])
    assert reports[2]["findings"][0]["documents"] == {"count": 1, "ranges": [[19, 20]]}
    assert cli("verify", tmp_path)[1].endswith("--output-prefix NEW\n1 sound, 2 damaged\n")
    assert cli("verify", tmp_path / "b.bin")[0] == 0
    assert "names no dataset" in cli("verify", tmp_path / "d")[2]


def test_object_storage(tmp_path, bucket, cli):  # noqa: F811
    prefix = preprocess(tmp_path / "a", texts(8))
    sound = damage.files_of(prefix)
    indexed.merge([prefix], f"{bucket}/a")
    assert cli("verify", bucket)[0] == 0
    import s3fs

    store = s3fs.S3FileSystem()
    store.rm(f"{bucket}/a.idx")
    assert found(f"{bucket}/a") == {"missing-file": None}
    assert cli("repair", f"{bucket}/a", "--output-prefix", f"{bucket}/b")[0] == 0
    assert (found(f"{bucket}/b"), store.cat(f"{bucket}/b.idx")) == ({}, sound[".idx"])
    store.pipe(f"{bucket}/b.bin", b"z" + sound[".bin"][1:])
    assert found(f"{bucket}/b") == {"checksum": [[0, 8]]}


def test_memory_does_not_grow_with_the_dataset(tmp_path, cli):
    def peak(count):
        prefix = tmp_path / "a"
        damage.write_index(prefix, np.full(count, 3), np.arange(count) * 6, np.arange(count + 1))
        Path(f"{prefix}.bin").write_bytes(np.tile(np.array([1, 2, 3, EOD], "u2"), count).tobytes())
        tracemalloc.start()
        assert cli("repair", prefix, "--output-prefix", tmp_path / "b", "--force")[0] == 0
        assert verify(str(tmp_path / "b"), vocab_size=3).findings[0].documents.count == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1_200_000) < peak(500_000) + 4e6


def test_ranges_and_cursors_equal_their_naive_versions():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = np.sort(rng.integers(0, 60, rng.integers(1, 50)))
        pieces = np.array_split(values, rng.integers(1, 6))
        affected, members = AffectedDocuments(), set(values.tolist())
        for piece in pieces:
            affected.add(piece)
        starts = sorted(each for each in members if each - 1 not in members)
        stops = sorted(each + 1 for each in members if each + 1 not in members)
        assert affected == AffectedDocuments(
            len(members), [list(run) for run in zip(starts, stops, strict=True)][:MAX_RANGES]
        )
        edges = np.sort(rng.integers(0, 50, 12))
        cursor = BlockSearch(iter(np.array_split(edges, 4)))
        assert (
            np.concatenate(list(map(cursor, pieces))).tolist()
            == np.searchsorted(edges, values, "right").tolist()
        )


def test_a_manifest_that_has_lost_both_files(tmp_path, cli):
    write(tmp_path / "a", documents())
    prefix = preprocess(tmp_path / "b", texts(8))
    for ending in (".bin", ".idx"):
        Path(prefix + ending).unlink()
    status, out, _ = cli("verify", tmp_path)
    assert status == 1 and f"{prefix}.bin" in out
