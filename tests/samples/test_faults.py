"""Sample datasets on data and machines that are not quite as they should be."""

import json
import os
import pwd
import shutil
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

import indexed
from indexed.compat.core import gpt_dataset as core
from indexed.compat.core import indexed_dataset as core_data
from indexed.compat.core.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from indexed.compat.legacy import gpt_dataset as legacy
from indexed.compat.legacy import indexed_dataset as legacy_data
from indexed.compat.legacy.blendable_dataset import BlendableDataset
from indexed.errors import IndexedWarning, OptionError
from indexed.storage import cache, mapping
from tests.commands import write_jsonl
from tests.datasets import write_dataset

TEXTS = ["a b a b b a " * count for count in range(1, 12)]
TOKENIZER = indexed.load_tokenizer("bytes", extra_ids=20)
BERT_IDS, T5_IDS = {"cls": 1, "sep": 2, "mask": 3}, {"bos": 1, "eos": 2}


def preprocess(prefix, **options):
    source = write_jsonl(
        prefix.parent.with_name(f"{prefix.parent.name}-text") / f"{prefix.name}.jsonl", TEXTS
    )
    options = {"tokenizer": "bytes", "append_eod": True, "workers": 1, **options}
    return str(indexed.preprocess(source, prefix, **options).datasets[0].prefix)


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", IndexedWarning)
        yield


def core_split(prefixes, num_samples=4, **options):
    config = core.GPTDatasetConfig(
        random_seed=1,
        sequence_length=8,
        blend=(prefixes, [1] * len(prefixes) if len(prefixes) > 1 else None),
        split="1",
        tokenizer=SimpleNamespace(vocab_size=257, eod=256, unique_identifiers={}),
        **{"reset_position_ids": False, "reset_attention_mask": False, "eod_mask_loss": False, **options},
    )
    return BlendedMegatronDatasetBuilder(core.GPTDataset, [num_samples, 0, 0], lambda: True, config).build()[
        0
    ]


def legacy_split(prefixes, num_samples=4):
    words = prefixes if len(prefixes) == 1 else [word for prefix in prefixes for word in (1, prefix)]
    return legacy.build_dataset("train", words, "mmap", None, num_samples, 8, 1, True)


def our_split(prefixes, num_samples=4):
    blend, sizes = dict.fromkeys(prefixes, 1), (num_samples, 0, 0)
    return indexed.build_splits(indexed.GPTDataset, blend, split="1", num_samples=sizes, seq_length=8)[0]


def our_blend(prefixes, num_samples=4):
    kinds = (indexed.GPTDataset, partial(indexed.SpanCorruptionDataset, sentinels=[7, 8, 9], eos=1))
    datasets = [kinds[number % 2](prefix, seq_length=8) for number, prefix in enumerate(prefixes)]
    return indexed.BlendedDataset(datasets, [1] * len(prefixes), num_samples=num_samples)


blends = pytest.mark.parametrize("blend", [our_blend, our_split, core_split, legacy_split])


@blends
def test_a_tokenizer_that_was_trained_again_in_place_is_noticed(tmp_path, blend):
    path, prefixes = tmp_path / "tokenizer.json", []
    for name, words in (("a", "?ab"), ("same", "?ab"), ("b", "?ba")):
        model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="?")
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save(str(path))
        prefixes.append(preprocess(tmp_path / "data" / name, tokenizer=str(path), append_eod=False))
    with no_warning():
        blend(prefixes[:2])
    with pytest.warns(IndexedWarning, match="different tokenizers"):
        blend(prefixes[1:])


@pytest.fixture
def chats(tmp_path):
    """Two shards with a loss mask, whose manifests say so."""
    prefixes = [preprocess(tmp_path / "data" / name) for name in "ab"]
    for prefix in prefixes:
        masks = [[np.arange(len(ids)) % 2] for ids in indexed.MMapIndexedDataset(prefix)[:]]
        write_dataset(f"{prefix}_loss_mask", masks, np.uint8)
        path = Path(f"{prefix}.manifest")
        manifest = json.loads(path.read_text())
        manifest["options"]["loss_mask"] = True
        path.write_text(json.dumps(manifest))
    return prefixes


WITH_MASKS = (indexed.PackedDataset, partial(indexed.GPTDataset, eod_mask_loss=True))


@pytest.mark.parametrize("kind", WITH_MASKS)
@pytest.mark.parametrize("reader", [core_data.IndexedDataset, legacy_data.MMapIndexedDataset])
def test_the_drop_ins_readers_keep_their_mask_and_manifest(chats, kind, reader):
    with no_warning():
        found = list(kind(reader(chats[0]), seq_length=16))
    np.testing.assert_equal(found, list(kind(chats[0], seq_length=16)))
    assert not all(item["loss_mask"].all() for item in found)


@pytest.mark.parametrize("kind", WITH_MASKS)
def test_a_damaged_manifest_in_a_folder_or_beside_a_mask_is_a_warning(chats, tmp_path, kind):
    expected = list(kind(tmp_path / "data", seq_length=16))
    for prefix in (chats[0], f"{chats[1]}_loss_mask"):
        Path(f"{prefix}.manifest").write_text('{"version": 1, "dty')
    with pytest.warns(IndexedWarning, match="damaged"):
        np.testing.assert_equal(list(kind(tmp_path / "data", seq_length=16)), expected)


@pytest.mark.parametrize("option", ["eod_mask_loss", "reset_position_ids"])
@pytest.mark.parametrize("is_drop_in", [False, True])
def test_options_that_need_an_eod_warn_where_there_is_none(tmp_path, option, is_drop_in):
    def build(prefix):
        if is_drop_in:
            return core_split([prefix], **{option: True})
        return indexed.GPTDataset(prefix, seq_length=8, **{option: True})

    with no_warning():
        build(preprocess(tmp_path / "data/with"))
    bare = preprocess(tmp_path / "data/without", append_eod=False)
    with pytest.warns(IndexedWarning, match=f"without an EOD.*`{option}`"):
        build(bare)
    with no_warning():  # The text itself has this id.
        indexed.GPTDataset(bare, seq_length=8, eod=ord("a"), **{option: True})


@pytest.fixture
def prefixes(tmp_path):
    return [write_dataset(tmp_path / name, [[[5] * 9, [6] * 9]] * 9) for name in "ab"]


@pytest.mark.parametrize(
    "kind",
    [
        indexed.GPTDataset,
        partial(indexed.GPTDataset, shuffle_each_epoch=True),
        indexed.PackedDataset,
        partial(indexed.SpanCorruptionDataset, tokenizer=TOKENIZER),
        partial(indexed.BERTDataset, tokenizer=TOKENIZER, special_ids=BERT_IDS),
        partial(indexed.T5Dataset, tokenizer=TOKENIZER, special_ids=T5_IDS),
    ],
)
def test_a_trillion_samples_are_refused(prefixes, kind):
    with pytest.raises(OptionError, match=r"does not fit in memory.*the limit here is"):
        kind(prefixes[0], seq_length=16, num_samples=10**12)


@blends
def test_a_blend_of_a_trillion_samples_is_refused(prefixes, blend):
    with pytest.raises(OptionError, match=r"does not fit in memory.*the limit here is"):
        blend(prefixes, 10**12)


@pytest.mark.filterwarnings("ignore:dataset 0 is too short")
def test_the_older_blend_of_a_trillion_samples_is_refused():
    with pytest.raises(OptionError, match="does not fit in memory"):
        BlendableDataset([[{}]], [1], 10**12)


@blends
def test_a_blend_that_cannot_be_mapped_is_refused_before_its_first_item(tmp_path, monkeypatch, blend):
    prefixes = [write_dataset(tmp_path / str(number), [[[5] * 99]]) for number in range(4)]
    (tmp_path / "maps").write_text("a map\n" * 100)
    monkeypatch.setattr(mapping, "_MAPS_FILE", tmp_path / "maps")
    monkeypatch.setattr(mapping, "_LIMIT_FILE", limit := tmp_path / "limit")
    limit.write_text(str(100 + mapping._SPARE_MAPS + 3))
    with pytest.raises(OptionError, match=r"1,103 that vm\.max_map_count allows"):
        blend(prefixes)
    with pytest.raises(OptionError, match=r"vm\.max_map_count"):
        indexed.GPTDataset(tmp_path, seq_length=8)
    unmapped = [indexed.MMapIndexedDataset(prefix, mmap=False) for prefix in prefixes]
    assert len(list(our_blend(unmapped))) == 4
    limit.write_text(str(100 + mapping._SPARE_MAPS + 12))
    assert blend(prefixes)[3]


@pytest.mark.parametrize("has_cache_dir", [True, False])
def test_a_user_with_no_home_and_no_account_can_train(prefixes, tmp_path, monkeypatch, has_cache_dir):
    for name in ("HOME", "XDG_CACHE_HOME", "INDEXED_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(cache, "_homeless_cache_dir", cache._homeless_cache_dir.__wrapped__)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "indexed-cache").touch()  # So nothing can be kept beside the data.
    cache_dir = "chosen" if has_cache_dir else None
    assert indexed.GPTDataset(prefixes[0], seq_length=8, cache_dir=cache_dir)[0]["tokens"].size == 8
    (entry,) = tmp_path.rglob("*.arrays")
    assert entry.relative_to(tmp_path).parts[0] == (cache_dir or f"indexed-cache-{os.getuid()}")


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    for name in "ab":
        write_dataset(home / "data" / name, [[[5] * 99]])
    shutil.copy(home / "data/a.bin", home / "flat.bin")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for reader in (indexed.MMapIndexedDataset, core_data.IndexedDataset, legacy_data.IndexedDataset):
        assert reader.exists("~/data/a")
        assert reader("~/data/a")[0].size == 99
    assert core_data.IndexedDataset("~/data/a").bin_reader.read(np.uint16, 1, 0) == 5
    assert legacy_data.make_dataset("~/data/a", "infer")[0].size == 99
    assert len(indexed.FlatDataset("~/flat.bin", seq_length=9, dtype="uint16")) == 11
    for data in ("~/data/a", Path("~/data/a.idx"), "~/data", "~/data/*.idx", ["~/data/b", "~/data/a"]):
        assert indexed.GPTDataset(data, seq_length=8)[0]["tokens"][0] == 5
    for blend in (our_blend, our_split, core_split, legacy_split):
        assert blend(["~/data/a", "~/data/b"])[0]
    indexed.PackedDataset("~/data/a", seq_length=8, cache_dir="~/ours")
    core_split(["~/data/a"], path_to_cache="~/theirs")
    folders = {entry.parent.relative_to(home).as_posix() for entry in home.rglob("*.arrays")}
    assert folders == {"data/indexed-cache", "ours", "theirs"}
    assert not os.listdir()
