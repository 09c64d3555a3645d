"""The steps of a masked sample, on lists and a `RandomState`, as `dataset_utils` offers them."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from indexed.compat.masked import (
    as_predictions,
    check_fits,
    from_predictions,
    host_vocabulary,
    permutation_stream,
)
from indexed.noise.masked_lm import Masking, Vocabulary, corrupt
from indexed.noise.masked_lm_examples import BERTExample, joined, segments, trimmed
from indexed.rng.twister import borrowed
from indexed.samples.bert import bert_item
from indexed.samples.sentences import padded

_REMEMBERED = 8
# Each entry holds its list and dict, so that their ids are not reused.
_vocabularies: dict[tuple, tuple[Vocabulary, Sequence[int], Mapping[int, str]]] = {}


def remembered_vocabulary(ids: Sequence[int], spellings: Mapping[int, str], *special: Any) -> Vocabulary:
    """`host_vocabulary`, for callers that pass the same list and dict with every sample."""
    key = (id(ids), len(ids), id(spellings), len(spellings), special)
    if (entry := _vocabularies.get(key)) is None:
        if len(_vocabularies) >= _REMEMBERED:
            _vocabularies.clear()
        entry = _vocabularies[key] = host_vocabulary(ids, spellings, *special), ids, spellings
    return entry[0]


def is_start_piece(piece: str) -> bool:
    return piece[:2] != "##"


def get_a_and_b_segments(sample: Sequence[Any], np_rng: Any) -> tuple[list[int], list[int], bool]:
    with borrowed(np_rng) as stream:
        first, second, swapped = segments(sample, stream, pairs=True)
    return first.tolist(), second.tolist(), swapped


def truncate_segments(
    tokens_a: list[int], tokens_b: list[int], len_a: int, len_b: int, max_num_tokens: int, np_rng: Any
) -> bool:
    """Shorten both lists in place, and say whether that was needed."""
    excess = int(len_a + len_b) - int(max_num_tokens)
    if excess > 0:
        first, second = trimmed(np.array(tokens_a), np.array(tokens_b), np_rng.random(excess) < 0.5)
        tokens_a[:], tokens_b[:] = first.tolist(), second.tolist()
    return excess > 0


def create_tokens_and_tokentypes(
    tokens_a: Sequence[int], tokens_b: Sequence[int], cls_id: int, sep_id: int
) -> tuple[list[int], list[int]]:
    tokens = joined(np.array(tokens_a, np.int64), np.array(tokens_b, np.int64), cls_id, sep_id).tolist()
    return tokens, [int(at >= len(tokens_a) + 2) for at in range(len(tokens))]


def create_masked_lm_predictions(
    tokens: Sequence[int],
    vocab_id_list: Sequence[int],
    vocab_id_to_token_dict: Mapping[int, str],
    masked_lm_prob: float,
    cls_id: int,
    sep_id: int,
    mask_id: int,
    max_predictions_per_seq: float,
    np_rng: Any,
    max_ngrams: int = 3,
    do_whole_word_mask: bool = True,
    favor_longer_ngram: bool = False,
    do_permutation: bool = False,
    geometric_dist: bool = False,
    masking_style: str = "bert",
) -> tuple[list, list, list, list, list | None]:
    """Tokens, positions, labels, word boundaries and spans. With a probability of 0, the spans are None."""
    vocabulary = remembered_vocabulary(vocab_id_list, vocab_id_to_token_dict, cls_id, sep_id, mask_id)
    masking = Masking(
        masked_lm_prob, max_ngrams, do_whole_word_mask, favor_longer_ngram, geometric_dist, do_permutation
    )
    shared = nullcontext() if np_rng is np.random else permutation_stream(masking)
    with borrowed(np_rng) as stream, shared as second_stream:
        corrupted = corrupt(
            np.asarray(tokens),
            vocabulary,
            masking,
            stream,
            max_predictions=max_predictions_per_seq,
            style=masking_style,
            permutation_stream=second_stream,
        )
    predictions = as_predictions(corrupted, vocabulary)
    return predictions if masked_lm_prob else (*predictions[:4], None)


def pad_and_convert_to_numpy(
    tokens: Sequence[int],
    tokentypes: Sequence[int],
    masked_positions: Sequence[int],
    masked_labels: Sequence[int],
    pad_id: int,
    max_seq_length: int,
) -> tuple[np.ndarray, ...]:
    """Tokens, types, labels, padding mask and loss mask."""
    check_fits(len(tokens), max_seq_length)
    example = BERTExample(from_predictions(tokens, masked_positions, masked_labels), 0, False, False)
    item = bert_item(example, max_seq_length, pad=pad_id)
    types = padded(np.asarray(tokentypes), max_seq_length, pad_id)
    return item["text"], types, item["labels"], item["padding_mask"], item["loss_mask"]
