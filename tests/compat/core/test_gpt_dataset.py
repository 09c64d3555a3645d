import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from megatron.core.datasets import blended_megatron_dataset_builder as their_builder
from megatron.core.datasets import gpt_dataset as theirs

from indexed.compat.core import blended_megatron_dataset_builder as our_builder
from indexed.compat.core import gpt_dataset as ours
from indexed.compat.core import host
from indexed.compat.core.indexed_dataset import IndexedDataset
from indexed.errors import IndexedWarning, OptionError
from tests.datasets import write_dataset

EOD, PAD = 9, 7
OPTIONS = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")


@pytest.fixture(scope="module")
def prefixes(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("data")
    return [
        write_dataset(folder / name, [[[*rng.integers(0, EOD, rng.integers(12)), EOD]] for _ in range(count)])
        for name, count in (("a", 40), ("b", 23), ("c", 31))
    ]


def build(module, sizes=(30, 6, 4), *, cls=None, pad=None, **options):
    tokenizer = SimpleNamespace(
        vocab_size=10, eod=EOD, unique_identifiers={}, **({"pad": pad} if pad else {})
    )
    defaults = {"random_seed": 5, "sequence_length": 8, **dict.fromkeys(OPTIONS, False)}
    config = module.GPTDatasetConfig(tokenizer=tokenizer, **{**defaults, **options})
    builder = (our_builder if module is ours else their_builder).BlendedMegatronDatasetBuilder
    return builder(cls or module.GPTDataset, sizes, lambda: True, config).build()


def same_item(found, expected):
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert (type(found[key]), found[key].dtype) == (type(value), value.dtype), key
        assert np.array_equal(found[key], value), key


def same_splits(found, expected, *, first=200):
    for mine, real in zip(found, expected, strict=True):
        if real is None:
            assert mine is None
        elif isinstance(real, list):
            same_splits(mine, real)
        else:
            assert (len(mine), mine.unique_description) == (len(real), real.unique_description)
            for part in getattr(real, "datasets", [real]):
                # Megatron would keep the first item's padding in the loss mask of all later ones.
                part.masks_and_position_ids_are_cacheable = False
            numbers = range(min(len(real), first))
            for number, batched in zip(numbers, mine.__getitems__(numbers), strict=True):
                same_item(mine[number], real[number])
                same_item(batched, real[number])


@pytest.mark.parametrize(("extra", "pad"), list(itertools.product([True, False], [None, PAD])))
def test_every_mask_option_gives_megatrons_tensors(prefixes, extra, pad, tmp_path):
    for flags in itertools.product([False, True], repeat=4):
        options = dict(zip(OPTIONS, flags, strict=True), blend=(prefixes[:1], None), split="6,3,1", pad=pad)
        options.update(add_extra_token_to_sequence=extra, drop_last_partial_validation_sequence=False)
        options["path_to_cache"] = str(tmp_path)  # Megatron leaves those two options out of its cache key.
        found, expected = build(ours, **options), build(theirs, **options)
        same_splits(found, expected)
        same_item(found[1].__getitems__([1, None])[1], expected[1][None])


@pytest.mark.filterwarnings("ignore:The pad token")
@pytest.mark.parametrize("allowed", [True, False])
def test_a_pad_that_is_also_the_eod(prefixes, allowed, tmp_path):
    options = dict(dict.fromkeys(OPTIONS, True), blend=(prefixes[:1], None), split="1,1", pad=EOD)
    options.update(allow_ambiguous_pad_tokens=allowed, drop_last_partial_validation_sequence=False)
    options["path_to_cache"] = str(tmp_path)
    with pytest.warns(IndexedWarning, match="pad id 9"):
        found = build(ours, **options)
    same_splits(found, build(theirs, **options))


def test_every_kind_of_blend(prefixes):
    a, b, c = prefixes
    for sizes, options in [
        (
            (50, 9, 0),
            {"blend": (prefixes, [3.0, 1.0, 2.5]), "split": "7,3,0", "num_dataset_builder_threads": 3},
        ),
        ((50, 9, 5), {"blend": ([a], [2.0]), "split": "6,2,2", "mmap_bin_files": False}),
        ((20, None, 10**6), {"blend": (prefixes, None), "split": "6,2,2"}),
        ((None, None, None), {"blend": ([b], None), "split": "90,5,5", "sequence_length": 30}),
        ((40, None, 3), {"blend_per_split": [([a, b], [1.0, 2.0]), ([b, c], None), ([c], [4.0])]}),
        (
            (9, None, 0),
            {"blend_per_split": [([a], None), ([b, c], None), None], "multiple_validation_sets": True},
        ),
    ]:
        same_splits(build(ours, sizes, **options), build(theirs, sizes, **options))


def test_mock():
    found, expected = (build(each, cls=each.MockGPTDataset, sequence_length=3000) for each in (ours, theirs))
    same_splits(found, expected, first=5)


def test_deferred_indices_are_built_at_the_first_read(prefixes, tmp_path):
    options = {"blend_per_split": [(prefixes, [1.0, 2.0, 3.0]), (prefixes, None), None]}
    lazy = {"defer_npy_index_mmap": True, "fast_cache_load": True, "path_to_cache": str(tmp_path)}
    found, expected = build(ours, **options, **lazy), build(theirs, **options)
    assert len(found[0]) == len(expected[0])
    assert not list(tmp_path.iterdir())
    same_splits(found, expected)


def test_pickles_hold_no_index(prefixes):
    train = build(ours, (50_000, 0, 0), blend=(prefixes, [1.0, 2.0, 3.0]), split="1")[0]
    item, pickled = train[49_000], pickle.dumps(train)
    assert len(pickled) < 10_000
    copy = pickle.loads(pickled)
    same_item(copy[49_000], item)
    assert np.array_equal(copy.datasets[1].indices, np.arange(23))


def subclasses(module):
    draws = itertools.count()  # Shared by a blend's datasets, so that the order of calls shows.

    class Hooked(module.GPTDataset):
        def _query_document_sample_shuffle_indices(self, idx):
            text, numbers = super()._query_document_sample_shuffle_indices(idx)
            return text + numbers.sum() + next(draws), numbers

    class Extended(module.GPTDataset):
        def __getitem__(self, idx):
            return {**super().__getitem__(idx), "draw": next(draws)}

    class Doubling(module.IndexedDataset):
        def get(self, idx, offset=0, length=None):
            return 2 * super().get(idx, offset, length)

    class OwnData(module.GPTDataset):
        @staticmethod
        def build_low_level_dataset(dataset_path, config):
            return Doubling(dataset_path)

    class Reordered(module.GPTDataset):
        def _build_document_sample_shuffle_indices(self):
            documents, samples, shuffled = super()._build_document_sample_shuffle_indices()
            return documents, samples, shuffled[::-1]

    return Hooked, Extended, OwnData, Reordered


@pytest.mark.parametrize("which", range(4))
def test_overrides_hold_through_a_loader_over_a_blend(prefixes, which):
    trains = [
        build(module, cls=subclasses(module)[which], blend=(prefixes, [1.0, 2.0, 3.0]), split="1")[0]
        for module in (ours, theirs)
    ]
    for found, expected in zip(*(torch.utils.data.DataLoader(each, 8) for each in trains), strict=True):
        same_item(found, expected)


@pytest.mark.parametrize("hooked", [False, True])
def test_boundaries_and_the_hooks_third_value(tmp_path, monkeypatch, hooked):
    class Passing(ours.GPTDataset):
        def _query_document_sample_shuffle_indices(self, idx):
            text, numbers, lengths = super()._query_document_sample_shuffle_indices(idx)
            return text, numbers, lengths

    monkeypatch.setattr(host, "hook_returns_lengths", lambda: True)
    options = {"blend": ([write_dataset(tmp_path / "d", [[[1, 2, EOD]]] * 3)], None), "split": "1"}
    train = build(ours, (1, 0, 0), cls=Passing if hooked else None, inter_document_masking=True, **options)[0]
    for item in train.__getitems__([0, 0]):
        assert item["cu_seqlens"].tolist() == [0, 3, 6, 8, 8, 8, 8, 8, 8]
        assert item["position_ids"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
        assert (item["max_seqlen"].item(), item["max_seqlen"].dtype) == (3, torch.int32)


def test_what_cannot_be_honoured_is_refused(prefixes):
    one = {"blend": (prefixes[:1], None), "split": "1"}
    with pytest.raises(OptionError, match="third value"):
        build(ours, cls=subclasses(ours)[0], inter_document_masking=True, **one)[0][0]
    with pytest.raises(OptionError, match=r"has \(40, 41\)"):
        build(ours, sequences_per_dataset={prefixes[0]: [39, 40]}, **one)
    with pytest.raises(OptionError, match="no documents"):
        build(ours, blend=(prefixes[:1], None), split="9999,1")
    with pytest.raises(OptionError, match="object storage"):
        IndexedDataset("msc://profile/data")
    with pytest.raises(AssertionError, match="give it a size"):
        build(ours, (None, 0, 0), blend=(prefixes, [1.0, 2.0, 3.0]), split="1")
    with pytest.raises(IndexError, match="mid_level_dataset_surplus"):
        build(ours, (900, 0, 0), blend=(prefixes, [1.0, 2.0, 3.0]), split="1", mid_level_dataset_surplus=-0.5)


def test_masks_of_a_tensor():
    tokens = torch.tensor([1, EOD, EOD, 2, 3, EOD])
    found, expected = (
        each._get_ltor_masks_and_position_ids(tokens, EOD, *[True] * 4) for each in (ours, theirs)
    )
    same_item(dict(enumerate(found)), dict(enumerate(expected)))
