import os
import pickle

import numpy as np
import pytest

import indexed
from indexed.errors import OptionError
from indexed.samples import data as data_module
from indexed.samples.data import cached_indices, open_data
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
    monkeypatch.setattr(data_module, "_REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(data_module, "_SETTLED_SECONDS", -1)
    hashed, plain_hash = [], data_module._hash
    monkeypatch.setattr(data_module, "_hash", lambda source: hashed.append(1) or plain_hash(source))
    prefix = write_dataset(tmp_path / "a", [[[1, 2]], [[3]]])
    first, before = key(prefix), os.stat(f"{prefix}.idx")
    assert (key(prefix), len(hashed)) == (first, 1)

    while os.stat(f"{prefix}.idx").st_ctime_ns == before.st_ctime_ns:
        write_dataset(prefix, [[[1]], [[2, 3]]])
        os.utime(f"{prefix}.idx", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert key(prefix) != first
