import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets import indexed_dataset as oracle

from indexed.compat.legacy import indexed_dataset as legacy
from indexed.errors import IndexedWarning, OptionError


def files(prefix):
    return [Path(f"{prefix}.{ending}").read_bytes() for ending in ("bin", "idx")]


def write(builder, prefix, items):
    for item in items:
        builder.add_item(torch.tensor(item))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65499, np.uint16), (65500, np.int32), (None, np.int32)])
def test_mmap_bytes_are_megatrons(tmp_path, vocab_size, dtype):
    ours, theirs, items = tmp_path / "ours", tmp_path / "theirs", [[1, 2, 3], [4]]
    write(legacy.make_builder(f"{ours}.bin", "mmap", vocab_size), ours, items)
    write(oracle.IndexedDatasetBuilder(f"{theirs}.bin", dtype), theirs, items)
    assert files(ours) == files(theirs)
    data = legacy.make_dataset(ours, "infer")
    assert isinstance(data, legacy.MMapIndexedDataset)
    assert data._index.dtype is dtype


def test_default_dtype_and_neox_habits(tmp_path):
    builder = legacy.MMapIndexedDatasetBuilder(out_file=tmp_path / "x.bin")
    assert builder.dtype is np.int64
    builder._dtype = np.uint16
    builder.add_item(np_array=np.array([7, 8], builder.dtype))
    builder.end_document()
    builder.finalize(index_file=tmp_path / "x.idx")
    assert files(tmp_path / "x")[0] == bytes([7, 0, 8, 0])


@pytest.mark.parametrize("impl", ["mmap", "lazy"])
def test_an_uncounted_eod_joins_the_last_sequence(tmp_path, impl):
    builder = legacy.make_builder(tmp_path / "x.bin", impl)
    builder.add_doc([1, 2, 3, 0], [2, 1])
    builder.add_doc([], [])
    with pytest.raises(OptionError, match="add up to 1"):
        builder.add_doc([4, 5, 6], [1])
    builder.add_doc([4], [1])
    builder.finalize(tmp_path / "x.idx")
    data = legacy.make_dataset(tmp_path / "x", impl)
    assert [item.tolist() for item in data[:]] == [[1, 2], [3, 0], [4]]
    assert data.doc_idx.tolist() == [0, 2, 2, 3]


@pytest.mark.parametrize("impl", ["lazy", "cached", "infer"])
def test_tntidx(tmp_path, impl):
    items = [[1, 2, 3], [[4, 5], [6, 7]]]
    prefix = write(legacy.make_builder(tmp_path / "x.bin", "lazy"), tmp_path / "x", items)
    numbers = [1, 4, 4, 2, 3, 3, *(0, 1, 3), *(0, 3, 7), *(3, 2, 2), *(0, 1, 3)]
    assert files(prefix) == [struct.pack("<7i", *range(1, 8)), b"TNTIDX\0\0" + struct.pack("<18q", *numbers)]
    data = legacy.make_dataset(prefix, impl)
    assert not isinstance(data, legacy.MMapIndexedDataset)
    assert data.supports_prefetch == (impl != "lazy")
    if data.supports_prefetch:
        data.prefetch([1])
        data[1][:] = 0
    for copy in (data, pickle.loads(pickle.dumps(data))):
        assert [copy[0].tolist(), copy[1].tolist()] == items
        assert copy.sizes.tolist() == [3, 2, 2]


def test_tntidx_merge_equals_one_build(tmp_path):
    items = [[1, 2, 3], [[4], [5]]]
    part = write(legacy.IndexedDatasetBuilder(tmp_path / "part.bin"), tmp_path / "part", items)
    mapped = write(legacy.make_builder(tmp_path / "mapped.bin", "mmap"), tmp_path / "mapped", [[8], [9]])
    whole = write(
        legacy.IndexedDatasetBuilder(tmp_path / "w.bin"), tmp_path / "w", [*items, [8], [9], *items]
    )
    builder = legacy.IndexedDatasetBuilder(tmp_path / "merged.bin")
    for prefix in (part, mapped, part):
        builder.merge_file_(prefix)
    assert not (tmp_path / "merged.bin").exists()
    builder.finalize(tmp_path / "merged.idx")
    assert files(tmp_path / "merged") == files(whole)
    with pytest.raises(OptionError, match="finalized"):
        builder.add_item([1])
    narrow = legacy.IndexedDatasetBuilder(tmp_path / "narrow.bin", np.uint8)
    with pytest.raises(OptionError, match="holds int32"):
        narrow.merge_file_(part)
    with pytest.raises(OptionError, match="300"):
        narrow.add_item([300])


def test_missing_or_unknown_gives_none(prefixes):
    with pytest.warns(IndexedWarning, match="no dataset"):
        assert legacy.make_dataset(prefixes[0] + "x", "mmap") is None
    with pytest.warns(IndexedWarning, match="'other'"):
        assert legacy.make_dataset(prefixes[0], "other") is None


def test_the_lazy_builder_takes_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OptionError, match="local paths"):
        legacy.make_builder("s3://bucket/a.bin", "lazy")
    assert not list(tmp_path.iterdir())
