import dataclasses
import importlib

import numpy as np
import pytest
import torch

from indexed.errors import OptionError

# What Megatron-LM's programs, tools and tests import from the modules that we replace.
IMPORTED = {
    "blended_dataset": "BlendedDataset",
    "blended_megatron_dataset_builder": "BlendedMegatronDatasetBuilder",
    "blended_megatron_dataset_config": "BlendedMegatronDatasetConfig convert_split_vector_to_split_matrix "
    "parse_and_normalize_split",
    "gpt_dataset": "GPTDataset GPTDatasetConfig MockGPTDataset _get_ltor_masks_and_position_ids",
    "helpers": "build_sample_idx build_mapping build_blocks_mapping build_blending_indices",
    "helpers_cpp": "build_sample_idx_int32 build_sample_idx_int64",
    "indexed_dataset": "DType IndexedDataset IndexedDatasetBuilder ObjectStorageConfig _FileBinReader "
    "_IndexReader _MMapBinReader _MultiStorageClientBinReader _S3BinReader get_bin_path get_idx_path",
    "megatron_dataset": "LowLevelDataset MegatronDataset",
    "utils": "Split compile_helpers get_blend_from_list log_single_rank normalize",
}


def both(name):
    return [
        importlib.import_module(f"{home}.{name}")
        for home in ("indexed.compat.core", "megatron.core.datasets")
    ]


@pytest.mark.parametrize("name", IMPORTED)
def test_imported_names_exist(name):
    assert set(IMPORTED[name].split()) <= set(dir(both(name)[0]))


def test_config_fields_keep_their_order_and_defaults():
    ours, theirs = (
        [(field.name, field.default, field.init) for field in dataclasses.fields(module.GPTDatasetConfig)]
        for module in both("gpt_dataset")
    )
    assert ours[: len(theirs)] == theirs


def test_blend_lists_and_split_matrices():
    ours, theirs = both("utils")
    for words in (None, ["a"], ["a ", "b"], ["1", "a", "2.5", " b"], ["1", "a", "b"], ["1", "a", "b", "c"]):
        assert ours.get_blend_from_list(words) == theirs.get_blend_from_list(words)
    ours, theirs = (
        each.convert_split_vector_to_split_matrix for each in both("blended_megatron_dataset_config")
    )
    for vectors in ([[0.9, 0.1, 0.0]], [[0.0, 0.5, 0.5]], [[0.99, 0.01, 0.0], [0.98, 0.02, 0.0]]):
        assert ours(*vectors) == theirs(*vectors)


def test_every_helper():
    sizes = np.random.default_rng(0).integers(1, 30, 60, dtype=np.int32)
    edges, order, total = np.arange(0, 61, 5), np.tile(np.arange(60, dtype=np.int32), 2), int(sizes.sum())

    def results(module):
        for name in ("build_sample_idx", "build_sample_idx_int32", "build_sample_idx_int64"):
            yield getattr(module, name)(sizes, order, 16, 2, total, False, 1)
        yield module.build_mapping(edges, sizes, 3, 1000, 40, 0.1, 7, False, 2)
        yield module.build_blocks_mapping(edges, sizes, sizes[:12] // 9, 3, 1000, 40, 7, False, False)
        for name, arguments in (
            ("build_blending_indices", (np.array([0.2, 0.8]), 2, 25, False)),
            ("build_exhaustive_blending_indices", (np.array([9, 16]), 2)),
        ):
            out = np.zeros(25, np.int16), np.zeros(25, np.int64)
            getattr(module, name)(*out, *arguments)
            yield from out

    for found, expected in zip(*map(results, both("helpers")), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    with pytest.raises(OptionError, match="cannot take 25"):
        both("helpers")[0].build_blending_indices(
            np.zeros(3, np.int16), np.zeros(3, int), [1.0], 1, 25, False
        )


def test_builder_and_readers(tmp_path):
    ours, theirs = both("indexed_dataset")
    builder = ours.IndexedDatasetBuilder(f"{tmp_path}/ours.bin", np.uint16, True)
    builder.add_documents([[1, 2], [], [3]], [4, 5, 6], eod_token=9, chunk_size=2)
    builder.finalize(f"{tmp_path}/ours.idx")
    builder = theirs.IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", np.uint16, True)
    for tokens, mode in (([1, 2, 9], 4), ([9], 5), ([3, 9], 6)):
        builder.add_item(torch.tensor(tokens), mode)
        builder.end_document()
    builder.finalize(f"{tmp_path}/theirs.idx")
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()
    for mmap in (True, False):
        found, expected = (module.IndexedDataset(f"{tmp_path}/ours", True, mmap) for module in (ours, theirs))
        assert found.index[2] == expected.index[2]
        for name in ("sequence_count", "document_count", "dtype", "dtype_size"):
            assert getattr(found.index, name) == getattr(expected.index, name)
        assert found.bin_reader.read(np.uint16, 3, 4).tolist() == [9, 9, 3]


def test_ids_may_be_numerals(tmp_path):
    ours = both("indexed_dataset")[0]
    with ours.IndexedDatasetBuilder(f"{tmp_path}/data.bin", np.uint16) as builder:
        builder.add_document(["12", "7"], [2])
    assert ours.IndexedDataset(f"{tmp_path}/data")[0].tolist() == [12, 7]
