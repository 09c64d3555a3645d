"""A dataset is its content: the same bytes keep working, and others are never served or cached."""

import errno
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import indexed
from indexed.compat.core.indexed_dataset import IndexedDataset
from indexed.errors import FormatError, IndexedWarning
from indexed.storage import source
from indexed.storage.file_identity import HASHED_WHOLE_BYTES, Status

SMALL, LARGE = 100, HASHED_WHOLE_BYTES // 8
sizes = pytest.mark.parametrize("count", [SMALL, LARGE])
readers = pytest.mark.parametrize("reader", [indexed.MMapIndexedDataset, IndexedDataset])


def write(prefix, count=SMALL, *, first_id=0, lengths=None):
    lengths = 5 + np.arange(count) % 7 if lengths is None else lengths
    with indexed.MMapIndexedDatasetBuilder(prefix, np.int32) as builder:
        builder.add_documents(first_id + np.arange(lengths.sum()), lengths)
    return str(prefix)


def files(prefix):
    return [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]


def overwrite(prefix, other):
    """In place, as Megatron's builder does."""
    for path, new in zip(files(prefix), files(other), strict=True):
        path.write_bytes(new.read_bytes())
        os.utime(path, (1e9, 1e9))  # The clock may not have ticked.


def touch(prefix, _):
    for path in files(prefix):
        os.utime(path, (1e9, 1e9))


def remount(_, monkeypatch):
    plain = Status.of
    monkeypatch.setattr(Status, "of", lambda file: plain(file)._replace(device=-1, inode=-plain(file).inode))


@sizes
@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("change", [touch, remount])
def test_the_same_content_goes_on(tmp_path, monkeypatch, count, mmap, change):
    prefix = write(tmp_path / "a", count)
    unread, data = (indexed.MMapIndexedDataset(prefix, mmap=mmap) for _ in range(2))
    samples = indexed.GPTDataset(data, seq_length=8)
    expected, pickled = samples[3], pickle.dumps(samples)
    change(prefix, monkeypatch)
    shutil.rmtree(tmp_path / "indexed-cache")
    for again in (samples, pickle.loads(pickled), indexed.GPTDataset(unread, seq_length=8)):
        np.testing.assert_equal(again[3], expected)
        assert again.fingerprint == samples.fingerprint


@sizes
@readers
@pytest.mark.parametrize("in_place", [True, False])
def test_other_tokens_of_the_same_lengths_are_refused(tmp_path, count, reader, in_place):
    prefix = write(tmp_path / "a", count)
    unread, unmapped = reader(prefix), reader(prefix, mmap=False)
    pickled = pickle.dumps(unread)
    if in_place:
        overwrite(prefix, write(tmp_path / "b", count, first_id=1))
    else:
        write(prefix, count, first_id=1)
    for call in (lambda: unread[0], lambda: unmapped[0], lambda: pickle.loads(pickled)):
        with pytest.raises(FormatError, match="open it again"):
            call()


def test_a_new_large_file_is_refused_even_if_one_token_differs(tmp_path):
    prefix = write(tmp_path / "a", LARGE)
    pickled = pickle.dumps(indexed.MMapIndexedDataset(prefix))
    tokens = np.fromfile(f"{prefix}.bin", np.int32)
    tokens[2000] += 1  # Between the first two blocks that are hashed.
    tokens.tofile(tmp_path / "new")
    os.utime(tmp_path / "new", (1e9, 1e9))
    os.replace(tmp_path / "new", f"{prefix}.bin")
    with pytest.raises(FormatError, match="open it again"):
        pickle.loads(pickled)


@pytest.mark.parametrize("in_place", [True, False])
def test_another_order_never_reaches_the_old_key(tmp_path, in_place):
    lengths = 5 + np.arange(LARGE) % 7
    prefix, cache = write(tmp_path / "a", lengths=lengths), tmp_path / "cache"
    samples = indexed.GPTDataset(prefix, seq_length=8, cache_dir=cache)
    pickled = pickle.dumps(samples)
    worker = pickle.loads(pickled)
    assert worker.data.sequence_lengths[2000] == lengths[2000]  # The index is mapped from here on.
    lengths[[2000, 2001]] = lengths[[2001, 2000]]
    if in_place:
        overwrite(prefix, write(tmp_path / "b", lengths=lengths))
    else:
        write(prefix, lengths=lengths)
    shutil.rmtree(cache)
    for call in (lambda: pickle.loads(pickled), lambda: worker[0]):
        with pytest.raises(FormatError, match="open it again"):
            call()
    assert not list(cache.glob("*.arrays"))


def test_opening_reads_little_of_a_huge_file(tmp_path, monkeypatch):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**40)
    counts, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, count, at: counts.append(count) or pread(file, count, at))
    source.LocalFile(str(tmp_path / "huge"))
    assert sum(counts) == 1 << 16


@readers
def test_the_pickled_state_of_the_first_release_loads(tmp_path, reader):
    prefix = write(tmp_path / "a")
    if reader is IndexedDataset:
        state = (prefix, False, True, None, False, (SMALL, SMALL + 1), None), prefix, None
    else:
        state = prefix, (SMALL, SMALL, 795), (prefix, True, "int32", False, None)
    data = reader.__new__(reader)
    data.__setstate__(state)
    assert data[1].tolist() == list(range(5, 11))


def test_a_flat_file_follows_its_content_too(tmp_path):
    path = tmp_path / "flat.npy"
    np.save(path, np.arange(8).reshape(2, 4))
    pickled = pickle.dumps(indexed.FlatDataset(path))
    os.utime(path, (1e9, 1e9))
    assert pickle.loads(pickled)[1].tolist() == [4, 5, 6, 7]
    np.save(path, np.arange(1, 9).reshape(2, 4))
    with pytest.raises(FormatError, match="open it again"):
        pickle.loads(pickled)[1]


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(source.time, "sleep", (seconds := []).append)
    return seconds


@readers
@pytest.mark.parametrize("failures", [1, 1000])
def test_an_io_error_is_retried_for_a_while(tmp_path, monkeypatch, pauses, reader, failures):
    data, preadv = reader(write(tmp_path / "a"), mmap=False), os.preadv

    def failing(*arguments):
        if len(pauses) < failures:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", failing)
    with pytest.warns(IndexedWarning, match="Input/output error.*trying again"):
        if failures == 1:
            assert data[0].tolist() == list(range(5))
        else:
            with pytest.raises(OSError, match=r"Input/output error.*a\.idx"):
                data[0]
            assert sum(pauses) == pytest.approx(30)


@sizes
@pytest.mark.parametrize("mmap", [True, False])
def test_a_file_that_is_missing_for_three_seconds_is_waited_for(tmp_path, monkeypatch, count, mmap):
    data, waited = indexed.MMapIndexedDataset(write(tmp_path / "a", count), mmap=mmap), []
    os.rename(tmp_path / "a.bin", tmp_path / "away")

    def sleep(seconds):
        waited.append(seconds)
        if sum(waited) >= 3:
            os.rename(tmp_path / "away", tmp_path / "a.bin")

    monkeypatch.setattr(source.time, "sleep", sleep)
    with pytest.warns(IndexedWarning, match="trying again"):
        assert data[0].tolist() == list(range(5))


@pytest.mark.filterwarnings("ignore:cannot read")
def test_a_file_that_stays_away_is_an_error(tmp_path, pauses):
    data = indexed.MMapIndexedDataset(write(tmp_path / "a"), mmap=False)
    os.remove(tmp_path / "a.bin")
    with pytest.raises(FormatError, match="changed or removed"):
        data[0]
