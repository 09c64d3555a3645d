import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset
from torch.utils.data import DataLoader

from indexed.errors import FormatError, IndexedWarning, MissingFileError, OptionError
from indexed.format.reader import MMapIndexedDataset as Dataset
from indexed.storage import source
from tests.format.files import (
    SEQUENCES,
    as_lists,
    build,
    build_with_megatron,
    contents,
    patch_index,
    write_mmap,
    write_pair,
    write_tnt,
)

both_modes = pytest.mark.parametrize("mmap", [True, False])
WRITERS = {
    "megatron": write_mmap,
    "fairseq": lambda prefix: write_mmap(prefix, doc_idx=None),
    "no document ends": lambda prefix: write_mmap(prefix, doc_idx=[0]),
    "tnt": lambda prefix: write_tnt(prefix, doc_idx=range(6)),
    "fairseq tnt": lambda prefix: write_tnt(prefix, doc_idx=None),
}


@both_modes
def test_reads_equal_megatrons(tmp_path, mmap):
    prefix = build_with_megatron(tmp_path / "a", [[[1, 2, 3], [4]], [], [[5, 6]]], np.uint16, True)
    for multimodal in (False, True):
        ours, theirs = Dataset(prefix, multimodal, mmap), IndexedDataset(prefix, multimodal)
        for key in (0, -1, np.int32(1), slice(1, None), slice(-3, 2)):
            np.testing.assert_equal(ours[key], theirs[key])
        for arguments in ((0,), (0, 1), (0, 1, 1), (2, 2)):
            np.testing.assert_equal(ours.get(*arguments), theirs.get(*arguments))
    assert ours.sizes.tolist() == theirs.sequence_lengths.tolist() == ours.sequence_modes.tolist()
    assert ours.doc_idx.tolist() == ours.get_doc_idx().tolist() == theirs.document_indices.tolist()
    assert ours._index.dtype is theirs.index.dtype
    assert [ours.document(n).tolist() for n in (0, 1, -1)] == [[1, 2, 3, 4], [], [5, 6]]
    assert ours.read(2, 3).tolist() == [3, 4, 5]


@both_modes
@pytest.mark.parametrize("dialect", WRITERS)
def test_every_layout_reads_alike(tmp_path, dialect, mmap):
    data = Dataset(WRITERS[dialect](tmp_path / "a") + ".idx", mmap=mmap)
    assert as_lists(data) == as_lists(data[:]) == [data.document(n).tolist() for n in range(5)] == SEQUENCES
    assert data.sizes.tolist() == [0, 3, 1, 0, 2]
    assert data.get(1, 1, 2).tolist() == [2, 3]


@pytest.mark.parametrize("sequences", [SEQUENCES, [[7, 8], [9]], [[], [7, 8, 9]], [[7]]])
@pytest.mark.parametrize("meaning", ["6f8", "6f4", "6u2", "7f4", "7f8", "7u4", "8u2", "8u8", "9u4", "10u8"])
def test_each_writers_dtype_codes(tmp_path, meaning, sequences):
    data = Dataset(write_mmap(tmp_path / "a", sequences, code=int(meaning[:-2]), dtype=meaning[-2:]))
    assert (data.dtype, as_lists(data)) == (np.dtype(meaning[-2:]), sequences)


def test_the_user_can_settle_code_7(tmp_path):
    prefix = write_mmap(tmp_path / "a", [[4_000_000_000]], code=7, dtype="u4")
    assert as_lists(pickle.loads(pickle.dumps(Dataset(prefix, dtype="uint32")))) == [[4_000_000_000]]
    with pytest.raises(OptionError, match="not dtype int32"):
        Dataset(prefix, dtype="int32")


def test_tnt_items_keep_their_shapes(tmp_path):
    items = [[[1, 2], [3, 4]], [[5, 6, 7]]]
    data = Dataset(write_tnt(tmp_path / "a", items, doc_idx=[0, 2, 4]))
    assert as_lists(data) == as_lists(data[:]) == items
    assert (data[-1].shape, data.doc_idx.tolist()) == ((1, 3), [0, 1, 2])


def test_the_second_argument_may_be_skip_warmup(tmp_path):
    prefix = write_mmap(tmp_path / "a")
    assert as_lists(Dataset(prefix, True)) == as_lists(Dataset(prefix, skip_warmup=True)) == SEQUENCES
    with pytest.raises(OptionError, match="no modes"):
        Dataset(prefix, multimodal=True)


def test_reads_out_of_range_are_refused(tmp_path):
    data = Dataset(write_mmap(tmp_path / "a"))
    for call in (lambda: data[5], lambda: data[-6], lambda: data.document(5)):
        with pytest.raises(IndexError):
            call()
    for call in (
        lambda: data.get(1, 2, 2),
        lambda: data.get(1, -1),
        lambda: data.get(1, 4),
        lambda: data[::2],
    ):
        with pytest.raises(OptionError):
            call()
    assert data[5:] == data[3:1] == []


@pytest.mark.parametrize("dialect", WRITERS)
def test_every_cut_is_refused_by_name(tmp_path, dialect):
    index, tokens = contents(WRITERS[dialect](tmp_path / "a"))
    for size in range(len(index)):
        with pytest.raises(FormatError, match=r"a\.idx"):
            Dataset(write_pair(tmp_path / "a", index[:size], tokens))
    with pytest.raises(FormatError, match=r"a\.bin is cut short"):
        Dataset(write_pair(tmp_path / "a", index, tokens[:-1]))


@pytest.mark.parametrize(
    ("index", "cause"),
    [(b"", "empty"), (b"version https://git-lfs.example/v1", "Git LFS"), (b'{"text": 1}', "starts with")],
)
def test_other_files_are_described(tmp_path, index, cause):
    with pytest.raises(FormatError, match=cause):
        Dataset(write_pair(tmp_path / "a", index, b""))


def test_a_missing_file_is_named(tmp_path):
    prefix = write_mmap(tmp_path / "a")
    assert Dataset.exists(prefix)
    os.remove(f"{prefix}.bin")
    assert not Dataset.exists(prefix)
    with pytest.raises(MissingFileError, match=r"a\.bin"):
        Dataset(prefix)


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [(9, 2, "version 2"), (18, 2**62, "cut short"), (26, 2**62, "cut short"), (86, -(2**31), "overflow")],
)
def test_impossible_fields_are_refused(tmp_path, offset, value, cause):
    prefix = write_mmap(tmp_path / "a")
    patch_index(prefix, offset, value)
    with pytest.raises(FormatError, match=cause):
        Dataset(prefix)


@pytest.mark.parametrize(("offset", "value"), [(64, 99), (104, -1), (104, 3)])
def test_a_shape_that_does_not_fit_fails_its_read(tmp_path, offset, value):
    prefix = write_tnt(tmp_path / "a", [[[1, 2], [3, 4]], [[5]]], doc_idx=[0, 4])
    patch_index(prefix, offset, value)
    with pytest.raises(FormatError, match="indexed verify"):
        Dataset(prefix)[0]


@both_modes
def test_a_bad_pointer_in_the_middle_fails_its_read(tmp_path, mmap):
    prefix = write_mmap(tmp_path / "a")
    patch_index(prefix, 78, -4)
    with pytest.raises(FormatError, match="damaged"):
        Dataset(prefix, mmap=mmap)[3]


@pytest.mark.filterwarnings("ignore::indexed.errors.IndexedWarning")
@given(dialect=st.sampled_from(list(WRITERS)), place=st.integers(0, 140), byte=st.integers(0, 255))
def test_one_wrong_byte_gives_our_error_or_sequences_of_the_stated_lengths(tmp_path, dialect, place, byte):
    index, tokens = contents(WRITERS[dialect](tmp_path / "a"))
    damaged = bytearray(index)
    damaged[place % len(index)] = byte
    try:
        data = Dataset(write_pair(tmp_path / "a", damaged, tokens), mmap=False)
        assert [len(s) for s in data] == [len(s) for s in data[:]] == data.sizes.tolist()
    except FormatError as error:
        assert str(tmp_path / "a") in str(error)


def test_a_long_bin_opens_with_a_warning(tmp_path):
    with pytest.warns(IndexedWarning, match="6 bytes more"):
        data = Dataset(write_mmap(tmp_path / "a", surplus=bytes(6)))
    assert (as_lists(data), data.tokens.tolist()) == (SEQUENCES, [1, 2, 3, 4, 60000, 6])


@both_modes
def test_arrays_outlive_the_dataset_and_its_files(tmp_path, mmap):
    data = Dataset(write_mmap(tmp_path / "a"), mmap=mmap)
    sequence, sizes = data[1], data.sizes
    del data
    gc.collect()
    build(tmp_path / "a", [[[9] * 9]])
    assert (sequence.tolist(), sizes.tolist()) == ([1, 2, 3], [0, 3, 1, 0, 2])


@both_modes
def test_a_replaced_dataset_never_mixes_with_the_old_index(tmp_path, mmap):
    prefix = write_mmap(tmp_path / "a")
    in_use, index_only = Dataset(prefix, mmap=mmap), Dataset(write_mmap(tmp_path / "b"), mmap=mmap)
    assert (in_use[1].tolist(), index_only.sizes[1], index_only.sequence_pointers[1]) == ([1, 2, 3], 3, 0)
    pickled = pickle.dumps(in_use)
    for name in "ab":
        build(tmp_path / name, [[[9] * 6]])
    assert as_lists(in_use) == SEQUENCES
    for call in (lambda: index_only[1], lambda: pickle.loads(pickled)):
        with pytest.raises(FormatError, match="open it again"):
            call()


def test_a_pickle_is_small_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    write_mmap(tmp_path / "a", [[1] * 5000])
    monkeypatch.chdir(tmp_path)
    data = Dataset("a")
    monkeypatch.chdir("/")
    assert data[0].size == 5000
    data.set_doc_idx([0, 0, 1])
    assert len(pickle.dumps(data)) < 1000
    copy = pickle.loads(pickle.dumps(data))
    assert (copy[0].size, copy.document_indices.tolist()) == (5000, [0, 0, 1])


@pytest.mark.parametrize(("method", "mmap"), [("fork", True), ("fork", False), ("spawn", True)])
def test_loader_workers(tmp_path, method, mmap):
    data = Dataset(write_mmap(tmp_path / "a"), mmap=mmap)
    assert data[1].size == 3
    loader = DataLoader(
        data, batch_size=None, collate_fn=np.array, num_workers=1, multiprocessing_context=method
    )
    assert as_lists(loader) == SEQUENCES


def test_maps_are_lazy_shared_and_optional(tmp_path, monkeypatch):
    allowed = [source.map_bytes] * 2

    def map_twice(*arguments):
        if not allowed:
            raise PermissionError(1, "Operation not permitted")
        return allowed.pop()(*arguments)

    monkeypatch.setattr(source, "map_bytes", map_twice)
    first, second = write_mmap(tmp_path / "a"), write_mmap(tmp_path / "b")
    train, valid, other = Dataset(first), Dataset(first), Dataset(second)
    assert as_lists(train) == as_lists(valid) == as_lists(Dataset(second, mmap=False)) == SEQUENCES
    with pytest.raises(OptionError, match="mmap=False"):
        other[0]


def test_far_more_datasets_than_descriptors(tmp_path):
    for number in range(300):
        write_mmap(tmp_path / str(number), [[number]])
    script = """
import resource
from indexed.format.merge import merge
from indexed.format.reader import MMapIndexedDataset
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
for mmap in (True, False):
    datasets = [MMapIndexedDataset(str(number), mmap=mmap) for number in range(300)]
    print(sum(int(data[0][0]) for data in datasets * 2))
print(MMapIndexedDataset(merge(".", "all")).tokens.sum())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["89700", "89700", "44850"]
