import sys

from tests.commands import run

HEAVY = {
    "torch",
    "transformers",
    "tokenizers",
    "numba",
    "nltk",
    "sentencepiece",
    "fsspec",
    "llvmlite",
    "tiktoken",
    "yaml",
}


def test_importing_loads_nothing_heavy():
    loaded = set(
        run(sys.executable, "-c", "import sys; from indexed import *; print(*sys.modules)").stdout.split()
    )
    assert "numpy" in loaded
    assert not loaded & HEAVY
