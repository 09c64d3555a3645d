"""Holds the kernels against a reference, with no probe in between that could hide a fault."""

import json
import os
import random
import sys
import unicodedata
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest

from indexed.text.engines import rows
from indexed.text.engines.encoder import KernelEncoder
from indexed.text.engines.probe import FRAGMENTS, mixed_texts
from indexed.text.engines.program import build_program
from indexed.text.engines.stages import Buffers
from indexed.text.tokenizer.base import Encoded

PROSE = [text[:1500] for text in list(topics.values())[:12]]
# INDEXED_FUZZ=30 runs 30 times as many seeds, and every published tokenizer.
FUZZ = int(os.environ.get("INDEXED_FUZZ", 1))
_FENCE, _FILLING = 64, 0xF5


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * FUZZ))


class FencedBuffers(Buffers):
    """Buffers of exactly the size asked for, full of rubbish, between fences that no kernel may touch."""

    def __init__(self):
        super().__init__()
        self._given = []

    def get(self, name, size, dtype):
        memory = np.full(size * np.dtype(dtype).itemsize + 2 * _FENCE, _FILLING, np.uint8)
        self._given.append((name, memory))
        return memory[_FENCE:-_FENCE].view(dtype)

    def overrun(self):
        given, self._given = self._given, []
        return [name for name, each in given if (np.r_[each[:_FENCE], each[-_FENCE:]] != _FILLING).any()]


class Comparison:
    def __init__(self, tokenizer, program=None):
        self.tokenizer = tokenizer
        self._encoder = KernelEncoder(tokenizer, program or build_program(tokenizer), load_seconds=np.inf)
        self._encoder._buffers = FencedBuffers()

    def check(self, texts, *, by_reference=0.0):
        """At most the share `by_reference` may be left to the reference, which would prove nothing."""
        expected = self.tokenizer.encode_batch(texts)
        for _ in ("from the model", "from the word cache"):
            batch = self._encoder.encode(texts)
            assert self._encoder._buffers.overrun() == []
            wrong = [texts[row] for row in rows.differing(Encoded(batch.ids, batch.lengths), expected)]
            assert not wrong, f"{len(wrong)} texts differ, such as {min(wrong, key=len)[:200]!a}"
        assert batch.left_to_reference <= by_reference * len(texts)
        return batch


@cache
def characters_of_every_kind():
    kinds = {}
    for character in map(chr, range(sys.maxunicode // 8)):
        kind = unicodedata.category(character), unicodedata.combining(character) > 0
        kinds.setdefault((*kind, unicodedata.is_normalized("NFKD", character)), []).append(character)
    return [found for kind, found in kinds.items() if kind[0] != "Cs"]


def awkward_texts(seed, extra=(), count=300):
    generator = random.Random(seed)
    rare = tuple(generator.choice(kind) for kind in characters_of_every_kind() for _ in range(2))
    common = tuple(fragment for fragment in FRAGMENTS if fragment != "<unk>")
    few = (*generator.sample(common, 4), *extra, " ", "a")
    return [
        "",
        *mixed_texts(common + tuple(extra), count // 3, seed),
        *mixed_texts(common + rare, count // 3, seed),
        *mixed_texts(few, count // 3, seed),
        "",
    ]


def long_words(seed):
    """Around the sizes at which the kernels change their method."""
    generator = random.Random(seed)
    sizes = (15, 16, 17, 127, 128, 254, 255, 256, 257, 258, 700, 4095, 4096, 4097)
    return [
        "".join(generator.choices(letters, k=size))
        for letters in ("etaoins", generator.choice(["-", " ", "я", "a😀", "中文", "01"]))
        for size in sizes
    ]


def saved(config, folder):
    (path := folder / "tokenizer.json").write_text(json.dumps(config))
    return path
