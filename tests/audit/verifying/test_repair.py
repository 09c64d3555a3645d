import json
import os
from pathlib import Path

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

import indexed
from indexed.audit.verifying.verify import verify
from indexed.format.manifest import read_manifest, read_tables
from indexed.storage.source import LocalFile
from tests.audit import damage
from tests.audit.damage import (  # noqa: F401
    DIALECTS,
    EOD,
    cut,
    documents,
    files_of,
    patch,
    preprocess,
    small_blocks,
    texts,
    write,
)
from tests.format.files import patch_index, write_mmap, write_tnt

in_small_blocks = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def new(tmp_path):
    return str(tmp_path / "out" / "new")


@pytest.fixture
def mend(cli, new, monkeypatch):
    """Repair, see that the original is as it was and the result is sound, and give the report."""
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Most of the time would go there.

    def call(prefix, *flags):
        before = files_of(prefix)
        status, out, err = cli("repair", prefix, "--output-prefix", new, "--json", "--force", *flags)
        assert (status, err, files_of(prefix), verify(new).findings) == (0, "", before, [])
        return json.loads(out)

    return call


@pytest.fixture
def refusal(cli, tmp_path):
    def call(prefix, *flags):
        status, out, err = cli("repair", prefix, "--output-prefix", tmp_path / "refused" / "new", *flags)
        assert (status, out, list(tmp_path.glob("refused/*"))) == (1, "", [])
        return err

    return call


@pytest.mark.parametrize("wrap", ["signed sum", "unsigned sum", "product alone"])
def test_wrapped_pointers(tmp_path, cli, new, wrap, monkeypatch):
    def keep_the_holes(source, output, count, copy=LocalFile.copy_to):
        return output.truncate(count) if count > 2**32 else copy(source, output, count)

    monkeypatch.setattr(LocalFile, "copy_to", keep_the_holes)
    lengths = [2**30, 2**30, 5, 3]
    assert cli("repair", damage.write_sparse(tmp_path / "a", lengths, wrap), "--output-prefix", new)[0] == 0
    sound = damage.write_sparse(tmp_path / "sound", lengths, "none")
    assert Path(f"{new}.idx").read_bytes() == Path(f"{sound}.idx").read_bytes()
    theirs = IndexedDataset(new)
    assert theirs[3].tolist() == [0, 0, 0]


@in_small_blocks
@pytest.mark.parametrize("sentences", [1, 3])
@pytest.mark.parametrize("counted", [(), range(6), range(9, 20), range(0, 20, 2)])
def test_uncounted_eods(tmp_path, mend, new, sentences, counted):
    made = documents(sentences=sentences, empty=[0, 8, 19])
    report = mend(damage.write_uncounted(tmp_path / "a", made, counted=counted))
    assert (files_of(new), report["lost"]) == (files_of(write(tmp_path / "sound", made)), [])


def test_uncounted_eods_among_eods_in_the_text(tmp_path, mend, new):
    made = [[[EOD, *sequence, EOD]] for [sequence] in documents()]
    mend(damage.write_uncounted(tmp_path / "a", made))
    assert files_of(new) == files_of(write(tmp_path / "sound", made))


@in_small_blocks
def test_uncounted_eods_with_other_damage(tmp_path, mend, new):
    made = documents()
    mend(damage.write_uncounted(tmp_path / "a", made, ends=[0]))
    assert files_of(new) == files_of(write(tmp_path / "sound", made))
    for lost in (1, 7):  # The .bin is then longer than its index says, or shorter.
        prefix = damage.write_uncounted(tmp_path / "a", made)
        cut(f"{prefix}.bin", 2 * sum(map(len, damage.sequences_of(made[-lost:]))) - 1)
        mend(prefix)
        assert files_of(new) == files_of(write(tmp_path / "sound", made[:-lost]))


@in_small_blocks
@pytest.mark.parametrize(
    ("made", "flags"),
    [
        (documents(), []),
        (documents(sentences=3), ["--eod", EOD]),
        (documents(eod=False), ["--sequences-are-documents"]),
    ],
)
def test_a_missing_document_index(tmp_path, mend, refusal, new, made, flags):
    prefix = write(tmp_path / "a", made)
    sound = files_of(prefix)
    damage.drop_document_index(prefix)
    mend(prefix, *flags)
    assert files_of(new) == sound
    if flags:
        assert "Give --eod" in refusal(prefix)
        assert "does not end in id 7" in refusal(prefix, "--eod", 7)


@in_small_blocks
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_cut_bin_keeps_its_whole_documents_and_its_dialect(tmp_path, mend, refusal, new, dialect):
    made = documents(sentences=1 if "fairseq" in dialect else 3, empty=[] if "fairseq" in dialect else [2])
    prefix, sound = DIALECTS[dialect](tmp_path / "a", made), DIALECTS[dialect](tmp_path / "b", made[:12])
    tokens = sum(map(len, damage.sequences_of(made[12:])))
    for extra in (3, 0):
        os.truncate(f"{prefix}.bin", os.path.getsize(f"{sound}.bin") + extra)
        assert mend(prefix)["lost"] == [f"8 documents (12:20) at and beyond the cut, with {tokens} tokens"]
        assert files_of(new) == files_of(sound)
    os.truncate(f"{prefix}.bin", 1)
    assert "not one whole document" in refusal(prefix)


@pytest.mark.parametrize("dialect", ["megatron", "deepspeed", "fairseq", "tnt", "fairseq-tnt"])
def test_a_cut_index_comes_back_whole(tmp_path, mend, new, dialect):
    prefix = DIALECTS[dialect](tmp_path / "a", documents(4))
    sound = files_of(prefix)
    flags = ["--dtype", "uint16"] if dialect == "deepspeed" else []
    for size in range(len(sound[".idx"]) - 1, 56 if "tnt" in dialect else 34, -7):
        os.truncate(f"{prefix}.idx", size)
        mend(prefix, "--eod", EOD, *flags)
        assert files_of(new) == sound, size


@in_small_blocks
def test_a_cut_among_the_boundaries(tmp_path, mend, refusal, new):
    for made, lost, flags in [
        (documents(eod=False), 100, []),
        (documents(eod=False, sentences=3), 1, []),
        (documents(sentences=3, empty=[1]), 100, ["--eod", EOD]),
    ]:
        sound = files_of(prefix := write(tmp_path / "a", made))
        cut(f"{prefix}.idx", lost)
        assert (mend(prefix, *flags)["lost"], files_of(new)) == ([], sound)
    assert "Give --eod" in refusal(prefix)
    cut(write(prefix, documents(empty=[15])) + ".idx", 100)
    assert mend(prefix, "--eod", EOD)["lost"] == ["1 document that only the index recorded (empty ones)"]


@in_small_blocks
def test_a_lost_index_without_a_manifest(tmp_path, mend, refusal, new):
    sound = files_of(prefix := DIALECTS["int32"](tmp_path / "a", documents()))
    os.remove(f"{prefix}.idx")
    assert "sentence boundaries, if there were any" in mend(prefix, "--eod", EOD, "--dtype", "int32")["lost"]
    assert files_of(new) == sound
    assert "give --eod and --dtype" in refusal(prefix, "--eod", EOD)
    assert "give it as --eod" in refusal(prefix, "--dtype", "int32")
    for eod, dtype in ((EOD, "uint16"), (7, "int32"), (2**70, "int32")):
        assert "check --eod and --dtype" in refusal(prefix, "--eod", eod, "--dtype", dtype)


@pytest.mark.parametrize(
    "harm",
    [
        lambda prefix: os.remove(f"{prefix}.idx"),
        lambda prefix: os.truncate(f"{prefix}.idx", 0),
        lambda prefix: os.truncate(f"{prefix}.idx", 50),
        lambda prefix: cut(f"{prefix}.idx", 50),
        lambda prefix: patch(f"{prefix}.bin", os.path.getsize(f"{prefix}.bin"), b"junk"),
        damage.drop_document_index,
    ],
)
def test_a_manifest_supplies_the_flags_and_proves_the_result(tmp_path, mend, new, small_units, harm):
    sound = files_of(prefix := preprocess(tmp_path / "a", texts(60)))
    harm(prefix)
    report = mend(prefix)
    assert (files_of(new), report["original"], report["lost"]) == (sound, True, [])


def test_any_changed_byte_of_the_index_is_undone_with_a_manifest(tmp_path, mend, new):
    sound = files_of(prefix := preprocess(tmp_path / "a", ["ab", "c", "def"]))
    for place, byte in enumerate(sound[".idx"]):
        patch(f"{prefix}.idx", place, bytes([byte ^ (1 << place % 3)]))
        mend(prefix)
        assert files_of(new) == sound, place
        patch(f"{prefix}.idx", place, bytes([byte]))


def test_a_pointer_is_replaced_only_if_it_cannot_be_meant(tmp_path, mend, refusal, new):
    sound = files_of(prefix := write(tmp_path / "a", [[[1, 2]], [[3, 4]], [[5, 6]]]))
    patch_index(prefix, 54, 2**40)
    mend(prefix)
    assert files_of(new) == sound
    damage.write_index(prefix, [2, 2, 2], [0, 8, 4], range(4))
    assert "no usable index" in refusal(prefix)


def test_the_manifest_of_a_shorter_dataset(tmp_path, mend, new, small_units):
    prefix, shorter = preprocess(tmp_path / "a", texts(60)), preprocess(tmp_path / "b", texts(60)[:41])
    os.truncate(f"{prefix}.bin", os.path.getsize(f"{shorter}.bin") + 1)
    report, ours, theirs = mend(prefix), read_manifest(new), read_manifest(shorter)
    assert not report["original"]
    assert "block is cut" in report["not_checked"][0]
    assert (ours.tokenizer, ours.totals, ours.inputs[0].documents) == (theirs.tokenizer, theirs.totals, 41)
    assert ours.options == theirs.options | {"repaired": True}
    assert read_tables(new).line_marks == read_tables(shorter).line_marks
    assert verify(indexed.merge([new, shorter], tmp_path / "all")).checked[-1] == "checksums"
    os.remove(f"{prefix}.idx")
    mend(prefix)
    assert files_of(new)[".idx"] == files_of(shorter)[".idx"]


def test_what_only_the_index_knew_is_reported_lost(tmp_path, mend, new):
    prefix = preprocess(tmp_path / "a", [["ab", "c"], "", "de"])
    os.remove(f"{prefix}.idx")
    assert mend(prefix)["lost"] == [
        "1 document that only the index recorded (empty ones)",
        "sentence boundaries",
    ]
    assert [each.tolist() for each in indexed.MMapIndexedDataset(new)] == [[*b"abc", EOD], [*b"de", EOD]]
    assert [each.path for each in read_manifest(new).inputs] == [f"{prefix}.bin"]


def test_eods_inside_documents_need_the_users_word(tmp_path, mend, refusal):
    prefix = preprocess(
        tmp_path / "a", ["1 9 2", "3"], tokenizer=indexed.load_tokenizer(type="NullTokenizer", vocab_size=9)
    )
    os.remove(f"{prefix}.idx")
    assert "give --eod 9" in refusal(prefix)
    assert mend(prefix, "--eod", 9)["lost"] == ["the original division: 2 documents became 3"]


def test_what_cannot_be_mended_is_refused(tmp_path, refusal):
    prefix = preprocess(tmp_path / "a", texts(8))
    assert "nothing to repair" in refusal(prefix)
    os.remove(f"{prefix}.idx")
    assert "leave out --eod" in refusal(prefix, "--eod", 97)
    assert "leave out --dtype" in refusal(prefix, "--dtype", "int32")
    patch(f"{prefix}.bin", 0, b"z")
    assert "Nothing else holds those tokens" in refusal(prefix)
    prefix = preprocess(tmp_path / "b", texts(8), append_eod=False)
    os.remove(f"{prefix}.idx")
    assert "records no appended EOD" in refusal(prefix)
    cut(DIALECTS["multimodal"](tmp_path / "c", documents()) + ".idx", 1)
    assert "lost modes" in refusal(tmp_path / "c")
    cut(write_tnt(tmp_path / "d", [[[1, 2], [3, 4]]], doc_idx=[0, 2]) + ".bin", 1)
    assert "tensors" in refusal(tmp_path / "d")
    assert "neither" in refusal(tmp_path / "e")


def test_a_damaged_manifest_is_left_out_aloud(tmp_path, mend, new):
    prefix = preprocess(tmp_path / "a", texts(8))
    cut(f"{prefix}.manifest", 9)
    assert mend(prefix)["steps"] == ["Left out the manifest, which is damaged"]
    assert list(files_of(new)) == [".bin", ".idx"]


def test_the_original_is_never_the_output(tmp_path, cli, monkeypatch):
    prefix = write(tmp_path / "a", documents())
    os.remove(f"{prefix}.idx")
    before = files_of(prefix)
    monkeypatch.chdir(tmp_path)
    os.symlink(tmp_path, "folder")
    os.symlink("a.bin", "soft.bin")
    os.link("a.bin", "hard.bin")
    pairs = [(prefix, output) for output in ("a", "a.idx", "folder/a", "soft", "hard", "a_loss_mask", "./")]
    for source, output in [*pairs, ("soft", "a")]:
        flags = ["--force", "--eod", EOD, "--dtype", "uint16"]
        status, _, err = cli("repair", source, "--output-prefix", output, *flags)
        assert (status, "output" in err, files_of(prefix)) == (1, True, before)


def test_output_is_replaced_only_by_force_and_only_when_complete(tmp_path, cli, mend, new, monkeypatch):
    cut(write(tmp_path / "a", documents()) + ".bin", 1)
    Path(new).parent.mkdir()
    Path(f"{new}.manifest").write_text("stale")
    before = files_of(damage.write_masked(new, documents(3)))
    assert "--force" in cli("repair", tmp_path / "a", "--output-prefix", new)[2]

    def fail(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("indexed.audit.verifying.repair.write_index", fail)
        assert "No space" in cli("repair", tmp_path / "a", "--output-prefix", new, "--force")[2]
    assert (files_of(new), len(os.listdir(Path(new).parent))) == (before, 5)
    mend(tmp_path / "a")
    assert sorted(os.listdir(Path(new).parent)) == ["new.bin", "new.idx"]


@pytest.mark.parametrize("part", ["", "_loss_mask"])
def test_tokens_and_mask_are_mended_together(tmp_path, mend, new, part):
    made = documents(sentences=2, eod=False, empty=[3])
    sound = files_of(prefix := damage.write_masked(tmp_path / "a", made))
    cut(f"{prefix}{part}.bin", 1)
    mend(prefix)
    assert files_of(new) == files_of(damage.write_masked(tmp_path / "b", made[:-1]))
    os.remove(f"{damage.write_masked(prefix, made)}{part}.idx")
    assert (mend(prefix, "--dtype", "uint16")["lost"], files_of(new)) == ([], sound)


def test_a_mask_with_a_manifest_is_checked_and_never_dropped(tmp_path, mend, refusal, new):
    sound = files_of(prefix := damage.preprocess_chats(tmp_path / "a"))
    patch(f"{prefix}_loss_mask.bin", 0, b"\1")
    assert "_loss_mask.bin differs from the manifest's checksums" in refusal(prefix)
    patch(f"{prefix}_loss_mask.bin", 0, b"\0")
    os.remove(f"{prefix}.idx")
    assert (mend(prefix)["original"], files_of(new)) == (True, sound)
    cut(f"{prefix}.bin", 1)
    mend(prefix)
    assert indexed.PackedDataset(new, seq_length=128).counts.documents == 5
    assert "is a loss mask" in refusal(f"{prefix}_loss_mask")
    for path in tmp_path.glob("*_loss_mask.*"):
        path.unlink()
    assert "_loss_mask.bin does not exist" in refusal(prefix)


def test_the_words(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cut(write("a", [[[1, 2]], [[3]], [[4, 5]]]) + ".bin", 5)
    assert cli("repair", "a", "--output-prefix", "b")[1].splitlines()[:6] == [
        "Found in a:",
        "  cut-copy: a.bin has 5 bytes, but its index calls for 10",
        "    Affects 2 documents (1:3)",
        "Wrote b: 1 document, 1 sequence, 2 tokens",
        "  Kept the 1 whole document before the cut",
        "  Lost: 2 documents (1:3) at and beyond the cut, with 3 tokens",
    ]


@in_small_blocks
@pytest.mark.parametrize(("counted", "doubled"), [(range(15), False), (range(26), False), ((), True)])
def test_uncounted_eods_in_a_cut_file_that_does_not_start_with_the_sign(
    tmp_path, mend, new, counted, doubled
):
    made = [[[*document[0], *[EOD] * doubled]] for document in documents(30)]
    prefix = damage.write_uncounted(tmp_path / "a", made, counted=counted)
    cut(f"{prefix}.bin", 2 * len(made[-1][0]) + 2)
    mend(prefix)
    assert files_of(new) == files_of(write(tmp_path / "sound", made[:-2]))


def test_eods_that_fit_no_sequence_are_not_blamed_on_the_cut(tmp_path, refusal):
    prefix = damage.write_uncounted(tmp_path / "a", documents(40, sentences=3), ends=[0])
    cut(f"{prefix}.bin", 160)
    assert "lengths may be wrong too" in refusal(prefix, "--eod", EOD)


def test_a_cut_index_that_never_had_boundaries(tmp_path, mend, new):
    made = documents()
    cut(write_mmap(tmp_path / "a", damage.sequences_of(made), doc_idx=[0]) + ".idx", 30)
    mend(tmp_path / "a", "--eod", EOD)
    assert files_of(new) == files_of(write(tmp_path / "sound", made))


def test_halves_of_wider_ids_are_not_taken_for_eods(tmp_path, mend, refusal, new):
    made = [[[*document[0], 0]] for document in documents(eod=False)]
    sound = files_of(prefix := DIALECTS["int32"](tmp_path / "a", made))
    os.remove(f"{prefix}.idx")
    assert "give a wider --dtype" in refusal(prefix, "--eod", 0, "--dtype", "uint16")
    mend(prefix, "--eod", 0, "--dtype", "int32")
    assert files_of(new) == sound
