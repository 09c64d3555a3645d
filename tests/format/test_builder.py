import os
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import DType, IndexedDataset

from indexed.errors import FormatError, IndexedWarning, OptionError
from indexed.format.builder import MMapIndexedDatasetBuilder as Builder
from indexed.format.dtypes import MEGATRON_CODES, checked_cast, token_dtype, writable_dtype
from indexed.format.index_writer import BLOCK_ITEMS, IndexSpool
from indexed.format.paths import dataset_prefix
from indexed.format.reader import MMapIndexedDataset
from tests.format.files import as_lists, build, build_with_megatron, contents, write_mmap

DOCUMENTS = st.lists(st.lists(st.lists(st.integers(0, 127), max_size=6), max_size=3), max_size=6)
DTYPES = st.sampled_from([dtype.type for dtype in MEGATRON_CODES])


@settings(max_examples=40)
@given(documents=DOCUMENTS, dtype=DTYPES, multimodal=st.booleans())
def test_every_way_of_adding_gives_megatrons_bytes(tmp_path, documents, dtype, multimodal):
    theirs = build_with_megatron(tmp_path / "theirs", documents, dtype, multimodal)
    sequences = [sequence for document in documents for sequence in document]
    lengths, flat = [len(s) for s in sequences], [token for s in sequences for token in s]
    build(tmp_path / "items", documents, dtype, multimodal)
    with Builder(tmp_path / "documents.bin", dtype, multimodal) as builder:
        for document in documents:
            sizes = [len(sequence) for sequence in document]
            builder.add_document([token for sequence in document for token in sequence], sizes, sizes)
    with Builder(tmp_path / "bulk", dtype, multimodal) as builder:
        builder.add_documents(flat, lengths, sequences_per_document=list(map(len, documents)), modes=lengths)
    with Builder(tmp_path / "copy", dtype, multimodal) as builder:
        builder.merge_file_(theirs)
    for name in ("items", "documents", "bulk", "copy"):
        assert contents(tmp_path / name) == contents(theirs)

    for mmap in (True, False):
        data = MMapIndexedDataset(theirs, mmap=mmap)
        assert (data.dtype, as_lists(data), as_lists(data[:])) == (dtype, sequences, sequences)
        assert [len(data.document(n)) for n in range(len(documents))] == [sum(map(len, d)) for d in documents]
    if flat:
        # Megatron's arrays die with their dataset, so it needs a name.
        read_by_megatron = IndexedDataset(str(tmp_path / "bulk"))
        assert as_lists(read_by_megatron[:]) == sequences


def test_mixed_calls_across_block_boundaries(tmp_path):
    count = BLOCK_ITEMS + 5
    with Builder(tmp_path / "a.bin", np.int32) as builder:
        for token in range(count):
            builder.add_item([token])
            builder.end_document()
        builder.add_documents(np.arange(count, 2 * count), np.ones(count, int))
        builder.add_doc(torch.tensor([2 * count]), [1])
    data = IndexedDataset(str(tmp_path / "a"))
    assert np.array_equal(data.document_indices, np.arange(2 * count + 2))
    assert np.array_equal(data.index.sequence_pointers, 4 * np.arange(2 * count + 1))
    assert np.array_equal(np.fromfile(tmp_path / "a.bin", np.int32), np.arange(2 * count + 1))


@pytest.mark.parametrize("vocabulary", [None, 2, 65499, 65500, 65525])
def test_dtype_choice_is_megatrons(vocabulary):
    assert token_dtype(vocabulary) == DType.optimal_dtype(vocabulary)


@pytest.mark.parametrize("dtype", [np.uint32, "uint64", "float16", ">i4", "nonsense", None])
def test_dtypes_without_a_code_are_refused(dtype):
    with pytest.raises(OptionError, match="use one of uint8"):
        writable_dtype(dtype)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (65536, "u2"),
        (-1, "u2"),
        (2**31, "i4"),
        (2**63, "i8"),
        (2**70, "i8"),
        (1.5, "i4"),
        (float("nan"), "i4"),
        (2**24 + 1, "f4"),
        (2**53 + 1, "f8"),
        (None, "i4"),
        ("7", "i4"),
    ],
)
def test_a_cast_never_changes_a_value(value, dtype):
    with pytest.raises(OptionError, match=f"{value}.* {np.dtype(dtype)}"):
        checked_cast([value], dtype)


def test_a_cast_keeps_the_limits_and_copies_only_if_it_must():
    ids = checked_cast([0, 65535], "u2")
    assert ids.tolist() == [0, 65535]
    assert checked_cast(ids, "u2") is ids


def test_a_refused_call_adds_nothing(tmp_path):
    with Builder(tmp_path / "a.bin", np.uint16, True) as builder:
        for call in (
            lambda: builder.add_item([1, 65536]),
            lambda: builder.add_item([1], 128),
            lambda: builder.add_document([1, 2], [3]),
            lambda: builder.add_document([1, 2], [3, -1]),
            lambda: builder.add_document([1, 2], [2], [0, 0]),
            lambda: builder.add_documents([1, 2], [1, 1], sequences_per_document=[1]),
            lambda: builder.add_index(write_mmap(tmp_path / "wide", dtype="i4", code=4)),
        ):
            with pytest.raises(OptionError):
                call()
        builder.add_document(np.arange(6)[::2], [3], [3])
    assert contents(tmp_path / "a") == contents(build(tmp_path / "b", [[[0, 2, 4]]], multimodal=True))
    with pytest.raises(OptionError, match="finalized"):
        builder.add_item([1])


def test_a_failed_build_leaves_what_was_there(tmp_path):
    before = contents(write_mmap(tmp_path / "a"))
    with pytest.raises(KeyboardInterrupt), Builder(tmp_path / "a.bin") as builder:
        builder.add_document([1], [1])
        raise KeyboardInterrupt
    assert contents(tmp_path / "a") == before
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx"]


def test_without_end_document_the_bytes_are_megatrons_with_a_warning(tmp_path):
    builder = Builder(tmp_path / "a.bin", np.uint16)
    builder.add_item([1, 2])
    with pytest.warns(IndexedWarning, match="end_document"):
        builder.finalize(tmp_path / "a.idx")
    assert contents(tmp_path / "a") == contents(write_mmap(tmp_path / "b", [[1, 2]], doc_idx=[0]))


def test_neox_may_assign_the_dtype_before_writing(tmp_path):
    builder = Builder(tmp_path / "a.bin", np.uint16)
    builder._dtype = np.int32
    builder.add_document([70000], [1])
    builder._dtype = np.uint16
    with pytest.raises(OptionError, match="cannot switch"):
        builder.add_item([1])
    builder._dtype = np.int32
    builder.finalize()
    assert as_lists(MMapIndexedDataset(tmp_path / "a")) == [[70000]]


def test_the_two_files_may_have_unrelated_names(tmp_path):
    builder = Builder(tmp_path / "tokens", np.uint16)
    builder.add_document([1, 2], [2])
    builder.finalize(tmp_path / "other" / "index")
    written = (tmp_path / "other" / "index").read_bytes(), (tmp_path / "tokens").read_bytes()
    assert written == contents(write_mmap(tmp_path / "b", [[1, 2]]))


def test_pointers_pass_32_bits(tmp_path):
    spool = IndexSpool(tmp_path / "spool")
    spool.add([2**30, 2**30, 3], [1, 0, 2])
    spool.write_index(tmp_path / "a.idx", np.uint16)
    spool.close()
    with open(tmp_path / "a.bin", "wb") as sparse:
        sparse.seek(2**32)
        sparse.write(np.array([7, 8, 9], np.uint16).tobytes())
    for mmap in (True, False):
        data = MMapIndexedDataset(tmp_path / "a", mmap=mmap)
        assert data.sequence_pointers.tolist() == [0, 2**31, 2**32]
        assert (data[2].tolist(), data.get(1, np.int32(2**30 - 1)).tolist()) == ([7, 8, 9], [0])


def test_a_spool_resumes_from_its_counts(tmp_path):
    spool = IndexSpool(tmp_path)
    spool.add([1, 2, 9], [2, 1])
    spool.flush()
    spool.close()
    with pytest.raises(FormatError, match="16 were recorded"):
        IndexSpool(tmp_path, keep=(4, 2))
    spool = IndexSpool(tmp_path, keep=(2, 1))
    spool.add([3], [0, 1])
    spool.write_index(tmp_path / "index", np.uint16)
    spool.close()
    assert (spool.sequences, spool.documents, spool.tokens) == (3, 3, 6)
    expected = write_mmap(tmp_path / "b", [[0], [0] * 2, [0] * 3], doc_idx=[0, 2, 2, 3])
    assert (tmp_path / "index").read_bytes() == contents(expected)[0]


def test_finalizing_needs_little_memory(tmp_path):
    builder = Builder(tmp_path / "a.bin", np.uint8)
    builder.add_documents(np.zeros(2_000_000, np.uint8), np.ones(2_000_000, np.int32))
    tracemalloc.start()
    builder.finalize()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 < os.path.getsize(tmp_path / "a.idx") / 5


def test_a_prefix_is_found_from_either_file(tmp_path):
    assert [dataset_prefix(name) for name in ("a.v1", "a.v1.bin", "a.v1.idx")] == ["a.v1"] * 3
    odd = write_mmap(tmp_path / "a.bin")
    assert dataset_prefix(odd) == dataset_prefix(f"{odd}.bin") == odd


@pytest.mark.parametrize(
    ("content", "stays"), [('{"version": 1, "written_by": "indexed 0.1.0"}', False), ('{"text": "a"}', True)]
)
def test_rebuilding_removes_a_stale_manifest_but_no_file_of_another_tool(tmp_path, content, stays):
    (tmp_path / "a.manifest").write_text(content)
    build(tmp_path / "a", [[[1]]])
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx", *(["a.manifest"] if stays else [])]
