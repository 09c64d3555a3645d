import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexed.rng import legacy
from indexed.rng.legacy_kernels import shuffle_with_twister


def check(make, rng, twin):
    ours, theirs = make(), make()
    legacy.shuffle(ours, rng)
    twin.shuffle(theirs)
    np.testing.assert_array_equal(ours, theirs)
    assert rng.standard_normal(700).tolist() == twin.standard_normal(700).tolist()


@given(st.integers(0, 3000), st.integers(0, 2**32 - 1), st.integers(0, 700))
def test_the_kernel_gives_numpys_order_and_state(size, seed, spent):
    rng = np.random.RandomState(seed)
    rng.bytes(4 * spent)
    _, key, used, *_ = rng.get_state()
    ours, theirs = np.arange(size, dtype=np.int32), np.arange(size)
    used = shuffle_with_twister(ours, key, used)
    rng.shuffle(theirs)
    assert ours.tolist() == theirs.tolist()
    assert (key.tolist(), used) == (rng.get_state()[1].tolist(), rng.get_state()[2])


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u2", "f8"])
@pytest.mark.parametrize("size", [5, 2**16 - 1, 2**16, 2**16 + 1, 300_000])
def test_any_size_and_type_with_a_normal_draw_pending(dtype, size):
    rng, twin = np.random.RandomState(size), np.random.RandomState(size)
    assert rng.standard_normal() == twin.standard_normal()
    check(lambda: np.arange(size).astype(dtype), rng, twin)


def test_strided_arrays_and_other_generators():
    check(lambda: np.arange(200_000)[::2], np.random.RandomState(1), np.random.RandomState(1))
    check(lambda: np.arange(100_000), *(np.random.RandomState(np.random.PCG64(1)) for _ in range(2)))
