"""An npy build of random ids, for trying a training loop with no text and no network."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from indexed.errors import OptionError
from indexed.format import npy
from indexed.format.flat import BLOCK_TOKENS, flat_dtype
from indexed.storage.atomic import StrPath, check_local, staging_folder

_ZIPF_EXPONENT = 1.1
_MAX_VOCABULARY = 1 << 24


def build_synthetic(
    folder: StrPath,
    *,
    seq_length: int,
    vocab_size: int = 50257,
    max_tokens: int = 1_000_000,
    max_val_tokens: int = 100_000,
    seed: int = 0,
    force: bool = False,
) -> npy.Meta:
    """Draw each id on its own, id `i` with weight 1 / (i + 1)^1.1. The splits have separate generators."""
    folder, cut = os.path.expanduser(folder), npy.Cut(seq_length, max_tokens, max_val_tokens)
    check_local(folder)
    if not 0 < vocab_size <= _MAX_VOCABULARY:
        raise OptionError(f"--vocab-size must be between 1 and 2^24 for --synthetic, not {vocab_size}")
    if not 0 <= seed < 2**32:
        raise OptionError(f"--seed must be between 0 and 2^32 - 1, not {seed}")
    if not force:
        npy.refuse_existing(npy.build_files(folder))
    bounds = np.cumsum(np.arange(1, vocab_size + 1) ** -_ZIPF_EXPONENT)
    bounds /= bounds[-1]

    def draws(split: int, count: int) -> Iterator[np.ndarray]:
        generator = np.random.RandomState([seed, split])  # Its stream is fixed across numpy's releases.
        for done in range(0, count, BLOCK_TOKENS):
            yield bounds.searchsorted(generator.random_sample(min(BLOCK_TOKENS, count - done)), "right")

    train, val = (npy.Stream(draws(split, n), n) for split, n in enumerate((max_tokens, max_val_tokens)))
    origin = npy.Origin(vocab=vocab_size, dataset="synthetic", dataset_revision=f"seed {seed}")
    with staging_folder(os.path.join(folder, "build")) as scratch:
        meta = npy.stage_build(
            Path(scratch), train, val, cut=cut, dtype=flat_dtype(vocab_size), origin=origin
        )
        npy.publish_build(Path(scratch), folder)
    return meta
