import errno
import importlib.util
import sys
import types

import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile


@pytest.fixture
def fresh_kernel(tmp_path):
    """A kernel as a new process would have it."""
    path = tmp_path / "loops.py"
    path.write_text("from indexed.compiled import kernel\n@kernel\ndef first(array): return array[0]")

    def load():
        spec = importlib.util.spec_from_file_location("tests", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.first

    return load


def test_ranks_that_compile_for_two_dtypes_at_once_keep_their_own_code(fresh_kernel, monkeypatch):
    signed, unsigned = np.array([-1], np.int32), np.array([2**32 - 1], np.uint32)
    one, other, save_index = fresh_kernel(), fresh_kernel(), IndexDataCacheFile._save_index

    def overtaken(files, overloads):
        monkeypatch.undo()
        save_index(files, overloads)
        with pytest.MonkeyPatch.context() as patch:  # The other rank looked before that was written.
            patch.setattr(IndexDataCacheFile, "_load_index", lambda _: {})
            other(unsigned)

    monkeypatch.setattr(IndexDataCacheFile, "_save_index", overtaken)
    one(signed)

    later = fresh_kernel()
    assert (later(unsigned), later(signed)) == (2**32 - 1, -1)
    assert (later.stats.cache_hits.total(), later.stats.cache_misses.total()) == (2, 0)


def test_a_full_disk_does_not_stop_a_kernel(fresh_kernel, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_save_data", full)
    assert fresh_kernel()(np.arange(3, 5)) == 3


class ChangedCacheFile(IndexDataCacheFile):
    def load(self, key, context): ...


@pytest.mark.parametrize("replacement", [None, ChangedCacheFile, object])
def test_kernels_work_uncached_once_numbas_private_cache_changes(fresh_kernel, monkeypatch, replacement):
    """numba's own code keeps the module that it has imported, so only we see the change."""
    changed = types.ModuleType("numba.core.caching")
    if replacement is not None:
        changed.IndexDataCacheFile = replacement
    monkeypatch.setitem(sys.modules, "numba.core.caching", changed)
    monkeypatch.delitem(sys.modules, "indexed.compiled", raising=False)
    kernel = fresh_kernel()
    assert kernel(np.arange(3, 5)) == 3
    assert kernel.stats.cache_path is None
