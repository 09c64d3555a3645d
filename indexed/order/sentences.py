"""Which runs of sentences make the samples of BERT, T5 and ICT, and in what order.

Document i is the sentences `firsts[i]` up to `lasts[i]`. Epochs are whole: the last one is that in
which `max_samples` is reached. Data that yields nothing gives an empty map at once.
"""

import math

import numpy as np

from indexed.errors import FormatError, OptionError
from indexed.order.memory import check_index_fits
from indexed.rng.twister import mt19937, mt19937_64

# Megatron leaves out a document that has a longer sentence, whatever the sequence length.
LONGEST_SENTENCE = 512
UNLIMITED = 2**63 - 1

_BLOCK = 1 << 15


def sentence_map(
    firsts: np.ndarray,
    lasts: np.ndarray,
    lengths: np.ndarray,
    *,
    epochs: int = UNLIMITED,
    max_samples: int = UNLIMITED,
    max_length: int,
    short_probability: float,
    seed: int,
    min_sentences: int,
) -> np.ndarray:
    """Megatron's `build_mapping`: rows of first sentence, end sentence and target length."""
    if max_length < 2 or min_sentences < 1:
        raise OptionError(
            f"a sample needs at least 2 tokens and 1 sentence, not {max_length} and {min_sentences}"
        )
    if not 0 <= short_probability <= 1:
        raise OptionError(f"the probability of a short sequence must be 0 to 1, not {short_probability!r}")
    kept = usable_documents(firsts, lasts, lengths, min_sentences=min_sentences)
    # C rounds a half up, where Python rounds it to even.
    short_one_in = math.floor(min(1 / short_probability, 2**62) + 0.5) if short_probability else 0
    rule = (max_length, short_one_in, min_sentences, 2)
    rows = _cut(firsts[kept], lasts[kept], lengths, np.empty(0), epochs, max_samples, seed, rule)
    return _shuffled(rows, seed)


def block_map(
    edges: np.ndarray,
    lengths: np.ndarray,
    title_lengths: np.ndarray,
    *,
    epochs: int = UNLIMITED,
    max_samples: int = UNLIMITED,
    max_length: int,
    seed: int,
    min_sentences: int,
) -> np.ndarray:
    """Megatron's `build_blocks_mapping`: rows of first sentence, end sentence, document and block number."""
    firsts, lasts = edges[:-1], edges[1:]
    if len(title_lengths) < len(firsts):
        raise OptionError(f"{len(firsts)} documents need a title each, but there are {len(title_lengths)}")
    kept = (lasts - firsts >= min_sentences) & ~_has_long_sentence(firsts, lasts, lengths)
    titles = title_lengths[: len(firsts)][kept]
    rule = (max_length, 0, min_sentences, min_sentences)
    epoch = _cut(firsts[kept], lasts[kept], lengths, titles, 1, UNLIMITED, seed, rule)
    count = len(epoch)
    repeats = min(epochs, -(-max_samples // count)) if count else 0
    rows = _room(repeats * count, 4, epoch.dtype)
    by_epoch = rows.reshape(repeats, count, 4)
    by_epoch[..., :2] = epoch[:, :2]
    by_epoch[..., 2] = np.searchsorted(edges, epoch[:, 0], "right") - 1
    by_epoch[..., 3] = np.arange(count)
    return _shuffled(rows, seed)


def usable_documents(
    firsts: np.ndarray, lasts: np.ndarray, lengths: np.ndarray, *, min_sentences: int
) -> np.ndarray:
    """Whether `sentence_map` draws on each document."""
    counts = lasts - firsts
    return (counts >= min_sentences) & ((counts == 1) | ~_has_long_sentence(firsts, lasts, lengths))


def _has_long_sentence(firsts: np.ndarray, lasts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    if not len(firsts):
        return np.zeros(0, bool)
    low, high = int(firsts.min()), int(lasts.max())
    if low < 0 or high > len(lengths) or (lasts < firsts).any():
        raise FormatError(f"the document index is damaged: it must rise within 0 to {len(lengths)} sentences")
    long = np.flatnonzero(lengths[low:high] > LONGEST_SENTENCE) + low
    return np.append(long, high)[np.searchsorted(long, firsts)] < lasts


def _room(count: int, columns: int, dtype: np.dtype) -> np.ndarray:
    check_index_fits(count, count * columns * dtype.itemsize)
    return np.empty((count, columns), dtype)


def _cut(
    firsts: np.ndarray,
    lasts: np.ndarray,
    lengths: np.ndarray,
    reserved: np.ndarray,
    epochs: int,
    max_samples: int,
    seed: int,
    rule: tuple[int, int, int, int],
) -> np.ndarray:
    from indexed.order.sentences_kernels import cut

    max_visits, max_samples = min(int(epochs) * len(firsts), UNLIMITED), min(int(max_samples), UNLIMITED)
    # Each visit makes a row, so this many are certain.
    rows = _room(min(max_visits, max_samples), 3, np.dtype(np.uint32 if len(lengths) < 2**32 else np.uint64))
    if not len(rows):
        return rows
    firsts, lasts, reserved = (np.asarray(column, np.int64) for column in (firsts, lasts, reserved))
    lengths = np.ascontiguousarray(lengths, np.int32).view()
    lengths.flags.writeable = False  # As a mapped file's are, so that one compiled version serves.
    block = _BLOCK + int((lasts - firsts).max())
    stream, visited, made = mt19937(seed), 0, 0
    while visited < max_visits and (visited % len(firsts) or made < max_samples):
        words = stream.peek(block)
        if len(rows) < made + len(words):
            rows.resize((made + made // 16 + len(words), 3), refcheck=False)
        visited, made, used = cut(
            rows,
            firsts,
            lasts,
            lengths,
            reserved,
            words,
            visited,
            made,
            max_visits,
            max_samples,
            *map(int, rule),
        )
        stream.skip(used)
    rows.resize((made, 3), refcheck=False)
    return rows


def _shuffled(rows: np.ndarray, seed: int) -> np.ndarray:
    from indexed.order.sentences_kernels import swap_down

    # Megatron adds the 1 in 32 signed bits.
    stream = mt19937_64((int(seed) + 1 + 2**31) % 2**32 - 2**31)
    for top in range(len(rows) - 1, 0, -_BLOCK):
        swap_down(rows, top, stream.take(min(_BLOCK, top)))
    return rows
