import errno
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from subprocess import PIPE, Popen

import numpy as np
import pytest

from indexed.storage import build_lock
from indexed.storage.array_cache import CachedArrays, cache_folders
from indexed.storage.source import open_source
from tests.commands import run, wait_until

ARRAYS = {"a": np.arange(7, dtype=np.int16), "empty": np.empty((0, 2), np.int32), "b": np.eye(3)}


def counted(path):
    with open(path, "a") as file:
        file.write("x")
    return ARRAYS


@pytest.fixture
def load(tmp_path):
    def call(folders=(tmp_path / "cache",), description=1, **options):
        entry = CachedArrays("test", description, partial(counted, tmp_path / "builds"), folders, **options)
        np.testing.assert_equal(dict(entry.arrays), ARRAYS)
        assert [array.dtype for array in entry.arrays.values()] == [np.int16, np.int32, np.float64]
        return entry

    call.builds = lambda: len((tmp_path / "builds").read_text())
    return call


def test_an_entry_is_built_once_for_each_description(load, tmp_path):
    load(), load(mmap=False), load(description=2)
    assert load.builds() == 2
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".arrays"] * 2


@pytest.mark.parametrize("keep", [0, 10, 30, 130, -1])
def test_a_cut_entry_is_built_again(load, tmp_path, keep):
    load(mmap=False)
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:keep])
    load(), load()
    assert load.builds() == 2


def test_unwritable_folders_are_passed_over(load, tmp_path):
    (tmp_path / "file").touch()
    load([tmp_path / "file/cache"])
    for _ in range(2):
        load([tmp_path / "file/cache", tmp_path / "other"])
    assert load.builds() == 2


def test_a_pickle_holds_no_arrays_and_works_where_the_cache_is_missing(load, tmp_path):
    pickled = pickle.dumps(load())
    assert b"numpy" not in pickled
    next((tmp_path / "cache").iterdir()).unlink()
    assert pickle.loads(pickled)["a"].tolist() == list(range(7))


@pytest.mark.parametrize("has_locks", [True, False])
def test_builders_at_once(load, monkeypatch, tmp_path, has_locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    if not has_locks:
        monkeypatch.setattr("fcntl.flock", no_locks)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: load(), range(6)))
    assert load.builds() == 1 or not has_locks
    assert len(list((tmp_path / "cache").glob("*.arrays"))) == 1


RANK = """
import os, pathlib, sys, numpy
from indexed.storage.array_cache import CachedArrays
root = pathlib.Path(sys.argv[1])
def build():
    with open(root / "builds", "a") as file:
        file.write("x")
    return {"a": numpy.zeros(9)}
print(flush=True)
sys.stdin.read()
for number in range(100):
    CachedArrays("test", number, build, [root / "cache", root / "fallback"])
"""


def test_six_ranks_build_each_entry_once_and_in_the_first_folder(tmp_path):
    ranks = [Popen([sys.executable, "-c", RANK, tmp_path], stdin=PIPE, stdout=PIPE) for _ in range(6)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
    assert [rank.wait() for rank in ranks] == [0] * 6
    assert len((tmp_path / "builds").read_text()) == 100
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".arrays"] * 100
    assert not (tmp_path / "fallback").exists()


def test_an_entry_that_is_replaced_while_it_is_opened_is_kept(load, monkeypatch, tmp_path):
    load()
    (entry,) = (tmp_path / "cache").iterdir()

    def replaced_after_opening(path):
        monkeypatch.setattr("indexed.storage.array_file.open_source", open_source)
        source = open_source(path)
        source.release()
        os.replace(shutil.copy(entry, tmp_path / "copy"), entry)
        return source

    monkeypatch.setattr("indexed.storage.array_file.open_source", replaced_after_opening)
    assert load()["a"].tolist() == list(range(7))
    assert load.builds() == 1


BUILDER = """
import os, pathlib, signal, sys, numpy
from indexed.storage.array_cache import CachedArrays
os.fsync = lambda _: os.kill(os.getpid(), getattr(signal, sys.argv[2]))
CachedArrays("test", 1, lambda: {"a": numpy.zeros(9)}, [pathlib.Path(sys.argv[1])])
"""


def test_a_killed_builder_leaves_nothing_that_lasts(load, tmp_path):
    assert run(sys.executable, "-c", BUILDER, tmp_path / "cache", "SIGKILL").returncode == -9
    load()
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".arrays"]


def test_a_stuck_builder_is_not_waited_for_forever(load, tmp_path, monkeypatch):
    monkeypatch.setattr(build_lock, "PATIENCE_SECONDS", 0.1)
    with Popen([sys.executable, "-c", BUILDER, tmp_path / "cache", "SIGSTOP"]) as builder:
        try:
            wait_until(lambda: list(tmp_path.glob("cache/*.staged")))
            load()
        finally:
            builder.kill()
    assert load.builds() == 1


def test_the_order_of_folders(tmp_path):
    assert cache_folders(tmp_path / "c", "/data/web")[0] == tmp_path / "c"
    assert str(cache_folders(None, "/data/web")[0]) == "/data/indexed-cache"
    assert len(cache_folders(None, "s3://bucket/web")) == 1
