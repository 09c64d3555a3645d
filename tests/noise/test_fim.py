import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from indexed.noise.fim import FillInTheMiddle


class Scripted:
    """Gives out prepared draws, and checks that they are asked for in that order."""

    def __init__(self, *draws):
        self.draws = list(draws)

    def binomial(self, count, rate):
        expected, value = self.draws.pop(0)
        assert (count, rate) == (1, expected)
        return value

    def randint(self, high, size):
        expected, value = self.draws.pop(0)
        assert (high, size) == (expected, 2)
        return value


def apply(text, rng, **options):
    markers = dict(zip(("prefix", "middle", "suffix", "eod"), b"PMS.", strict=True))
    rule = FillInTheMiddle(encode=str.encode, decode=lambda ids: bytes(ids).decode(), **markers, **options)
    return bytes(rule(np.frombuffer(text.encode(), np.uint8), rng).tolist()).decode()


def test_both_layouts_and_the_order_of_draws():
    rng = Scripted((0.3, 1), (6, [3, 1]), (0.6, 0), (0.3, 0), (0.3, 1), (4, [1, 2]), (0.6, 1), (0.3, 0))
    assert apply(".abcde..fg.hij.", rng, rate=0.3, spm_rate=0.6) == "PaSdeMbc.fg.PSjMhi."
    assert not rng.draws


def test_fragments_and_exempt_texts():
    rng = Scripted((0.3, 1), (0.9, 1), (0.9, 1), (3, [0, 1]), (0.5, 0), (0.3, 0))
    options = {"fragment_separator": ord("/"), "fragment_rate": 0.9, "exempt_start": "#"}
    assert apply("#a//bc.d/e", rng, rate=0.3, **options) == "#a/PScMb.d/e"
    assert not rng.draws


@given(st.text("abcé猫"), st.integers(0, 99))
def test_the_text_can_be_put_together_again(text, seed):
    head, rest = apply(text, np.random.RandomState(seed), rate=1, spm_rate=0)[1:].split("S")
    tail, gap = rest.split("M")
    assert head + gap + tail == text
