"""A kernel's machine code is only ever a cache."""

import weakref

import numpy as np
import pytest

from indexed.native import NativeKernel


def kernel_at(*paths):
    kernel = NativeKernel("indexed.text.kernels.primitives", "fill_joined")
    kernel._paths = list(paths)
    return kernel


def check_runs(kernel):
    joined = np.zeros(128 * 128, np.uint8)
    assert kernel(joined, np.array([1, 2, -1, 3], np.int32), 4) == 4
    assert np.flatnonzero(joined).tolist() == [128 + 2]


@pytest.mark.parametrize(
    "damage", [lambda code: b"", lambda code: code[:-99], lambda code: code[:-1] + b"\x7f"]
)
def test_damaged_code_is_compiled_again_and_then_reused(tmp_path, monkeypatch, damage):
    check_runs(kernel_at(path := tmp_path / "code"))
    path.write_bytes(damage(path.read_bytes()))
    assert kernel_at(path)._cached() is None
    check_runs(kernel_at(path))
    monkeypatch.delattr(NativeKernel, "_compiled")
    check_runs(kernel_at(path))


def test_code_stays_usable_when_a_second_thread_links_the_kernel_too(tmp_path):
    kernel = kernel_at(tmp_path / "code")
    check_runs(kernel)
    engines = [weakref.ref(each) for each in kernel._engines]
    NativeKernel._linked.func(kernel)
    assert [engine() is not None for engine in engines] == [True]
    check_runs(kernel)


def test_places_that_cannot_be_written_are_passed_over(tmp_path):
    (tmp_path / "file").touch()
    check_runs(kernel_at(tmp_path / "file" / "code"))
    check_runs(kernel_at(tmp_path / "file" / "code", tmp_path / "code"))
    assert (tmp_path / "code").exists()


@pytest.mark.parametrize("characters", [np.zeros(4, np.int64), np.zeros(8, np.int32)[::2]])
def test_an_array_that_the_kernel_would_misread_is_refused(characters):
    with pytest.raises(TypeError, match="contiguous int32"):
        NativeKernel("indexed.text.kernels.primitives", "fill_joined")(np.zeros(1, np.uint8), characters, 4)
