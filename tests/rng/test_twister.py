import numpy as np
import pytest

from indexed.errors import OptionError
from indexed.rng.twister import borrowed, mt19937, mt19937_64


def test_the_ten_thousandth_words_are_those_of_the_cpp_standard():
    assert mt19937(5489).take(10_000).item(-1) == 4123659995
    assert mt19937_64(5489).take(10_000).item(-1) == 9981545732273789042


@pytest.mark.parametrize("seed", [0, 1234, 2**32 - 1])
def test_draws_are_those_of_random_state(seed):
    stream, oracle = mt19937(seed), np.random.RandomState(seed)
    for size in [*range(1, 70), 700, 2000]:
        stream.peek(3 * size)
        assert stream.below(size) == oracle.randint(size)
        assert stream.coins(size).tolist() == (oracle.random(size) < 0.5).tolist()


def test_a_borrowed_generator_advances_by_what_was_used():
    lender, oracle = np.random.RandomState(3), np.random.RandomState(3)
    with borrowed(lender) as stream:
        stream.peek(5000)
        assert stream.coins(400).tolist() == (oracle.random(400) < 0.5).tolist()
    assert lender.random() == oracle.random()


def test_another_bit_generator_is_refused():
    with pytest.raises(OptionError, match="PCG64"), borrowed(np.random.RandomState(np.random.PCG64(0))):
        pass
