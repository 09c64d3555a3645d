import os
import pickle
import warnings

import numpy as np
import pytest

import indexed
from indexed.curriculum import analyze
from indexed.errors import IndexedWarning, OptionError
from indexed.retro import Project
from indexed.samples.data import cached_indices, open_data
from indexed.storage import digests
from tests import models
from tests.commands import write_jsonl
from tests.datasets import write_dataset


def key(prefix, cache_dir=None):
    return cached_indices("test", open_data(prefix), [], lambda: {"a": np.zeros(1)}, cache_dir).key


def test_shards_read_like_their_merge(tmp_path):
    for name, documents in {"a": [[[1, 2], [3]], []], "b": [], "c": [[[4]], [[5, 6, 7], [8]]]}.items():
        write_dataset(tmp_path / "parts" / name, documents)
    merged = open_data(indexed.merge(tmp_path / "parts", tmp_path / "all"))

    for name in (tmp_path / "parts", tmp_path / "parts/*.idx"):
        sharded = pickle.loads(pickle.dumps(open_data(name)))
        np.testing.assert_equal(list(sharded), list(merged))
        np.testing.assert_equal(sharded.sequence_lengths, merged.sequence_lengths)
        np.testing.assert_equal(sharded.document_indices, merged.document_indices)
        np.testing.assert_equal(
            [sharded.document(n) for n in range(4)], [merged.document(n) for n in range(4)]
        )
        assert sharded.get(-2, 1, 1).tolist() == [6]


def test_shards_of_two_types_are_refused(tmp_path):
    write_dataset(tmp_path / "a", [[[1]]])
    write_dataset(tmp_path / "b", [[[1]]], dtype=np.int32)
    with pytest.raises(OptionError, match="not shards of one dataset"):
        open_data(tmp_path)


def test_the_key_follows_the_content_and_not_the_path(tmp_path):
    first = key(write_dataset(tmp_path / "a", [[[1, 2]], [[3]]]))
    assert key(write_dataset(tmp_path / "b", [[[1, 2]], [[3]]])) == first
    assert key(write_dataset(tmp_path / "a", [[[1]], [[2, 3]]])) != first
    assert len(list((tmp_path / "indexed-cache").iterdir())) == 2


def test_a_large_index_is_hashed_once_unless_it_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr("indexed.storage.file_identity.HASHED_WHOLE_BYTES", 0)
    monkeypatch.setattr("indexed.storage.file_identity._SAMPLE_BYTES", 2)
    hashed, plain_hash = [], digests._hash
    monkeypatch.setattr(digests, "_hash", lambda source: hashed.append(1) or plain_hash(source))
    prefix = write_dataset(tmp_path / "a", [[[1, 2]], [[3]]])
    first, before = key(prefix), os.stat(f"{prefix}.idx")
    assert (key(prefix), len(hashed)) == (first, 1)

    while os.stat(f"{prefix}.idx").st_ctime_ns == before.st_ctime_ns:
        write_dataset(prefix, [[[1]], [[2, 3]]])
        os.utime(f"{prefix}.idx", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert key(prefix) != first


def test_a_tokenizer_that_contradicts_the_manifest_gets_a_warning(tmp_path):
    source, t5 = (
        write_jsonl(tmp_path / "a.jsonl", ["Some words in a row. " * 9] * 9),
        models.folder(models.T5),
    )
    plain, fitting = (
        indexed.preprocess(source, tmp_path / name, tokenizer=tokenizer, workers=1).datasets[0].prefix
        for name, tokenizer in (("plain", "bytes"), ("t5", t5))
    )
    with pytest.warns(IndexedWarning, match=r"was made with bytes \(hash \w+\), but"):
        indexed.SpanCorruptionDataset(plain, seq_length=16, tokenizer=t5)
    with pytest.warns(IndexedWarning, match=r"was made with bytes \(hash \w+\), but"):
        indexed.GPTDataset(plain, seq_length=16, tokenizer=t5, eod_mask_loss=True)
    with pytest.warns(IndexedWarning, match="different tokenizers"):
        indexed.build_splits(indexed.GPTDataset, [plain, fitting], split="1", seq_length=16)
    with warnings.catch_warnings():
        warnings.simplefilter("error", IndexedWarning)
        indexed.SpanCorruptionDataset(fitting, seq_length=16, tokenizer=t5)
        indexed.SpanCorruptionDataset(
            plain, seq_length=16, tokenizer=indexed.load_tokenizer("bytes", extra_ids=9)
        )


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, url = write_dataset("a", [[[1] * 99]]), "s3://bucket/x"
    for call in (
        lambda: indexed.GPTDataset(data, seq_length=8, cache_dir=url),
        lambda: indexed.convert(url, "f.bin", to="flat"),
        lambda: analyze([1], url, metrics=["seqlen"]),
        lambda: Project(url, data, seq_length=64),
    ):
        with pytest.raises(OptionError, match="must be a local path"):
            call()
    assert not os.path.exists("s3:")
