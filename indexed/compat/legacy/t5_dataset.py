"""`megatron.data.t5_dataset`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from indexed.compat.legacy import host
from indexed.compat.legacy.masking import remembered_vocabulary
from indexed.compat.legacy.sentence_dataset import SentenceDataset, get_samples_mapping
from indexed.compat.masked import check_fits, check_sentinels, warn_of_little_room
from indexed.noise.masked_lm import Corrupted, Masking
from indexed.noise.masked_lm_examples import T5Example, moved_spans, t5_example
from indexed.rng.twister import borrowed
from indexed.samples.base import Item, whole_number
from indexed.samples.t5 import t5_item


class T5Dataset(SentenceDataset):
    def __init__(
        self,
        name: str,
        indexed_dataset: Any,
        data_prefix: str,
        num_epochs: int | None,
        max_num_samples: int | None,
        masked_lm_prob: float,
        max_seq_length: int,
        max_seq_length_dec: int,
        short_seq_prob: float,
        seed: int,
        *,
        documents: range | None = None,
    ) -> None:
        super().__init__(name, indexed_dataset, masked_lm_prob, max_seq_length, seed)
        self.max_seq_length_dec = whole_number("max_seq_length_dec", max_seq_length_dec, at_least=1)
        tokenizer = host.get_tokenizer()
        self.bos_id, self.eos_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.sentinel_tokens = tokenizer.additional_special_tokens_ids
        check_sentinels(self.sentinel_tokens)
        source, target = (indexed_dataset, data_prefix, num_epochs, max_num_samples), max_seq_length - 2
        self.samples_mapping = get_samples_mapping(
            *source, target, short_seq_prob, seed, name, False, documents=documents
        )
        warn_of_little_room(_masking(masked_lm_prob), target, len(self.sentinel_tokens), max_seq_length_dec)

    def __getitem__(self, idx: int) -> Item:
        sentences, target, stream = self._sample(idx)
        example = t5_example(
            sentences,
            target,
            self._vocabulary,
            _masking(self.masked_lm_prob),
            stream,
            sentinels=np.array(self.sentinel_tokens),
            decoder_length=self.max_seq_length_dec,
        )
        return _item(
            example, self.max_seq_length, self.max_seq_length_dec, self.bos_id, self.eos_id, self.pad_id
        )


@lru_cache
def _masking(probability: float) -> Masking:
    return Masking(probability, max_ngram=10, geometric=True)


@lru_cache(maxsize=1)
def _history(length: int) -> np.ndarray:
    return np.tri(length, dtype=np.int64)


def _item(example: T5Example, length: int, decoder_length: int, bos: int, eos: int, pad: int) -> Item:
    check_fits(len(example.encoder), length)
    item = t5_item(example, length, decoder_length, bos=bos, eos=eos, pad=pad)
    encoder, decoder = item["text_enc"], item["text_dec"]
    item["enc_mask"] = make_attention_mask(encoder, encoder)
    item["dec_mask"] = make_attention_mask(decoder, decoder)
    item["dec_mask"] &= _history(decoder_length)
    item["enc_dec_mask"] = make_attention_mask(decoder, encoder)
    return item


def build_training_sample(
    sample: Sequence[Any],
    target_seq_length: int,
    max_seq_length: int,
    max_seq_length_dec: int,
    vocab_id_list: Sequence[int],
    vocab_id_to_token_dict: Mapping[int, str],
    cls_id: int,
    sep_id: int,
    mask_id: int,
    pad_id: int,
    masked_lm_prob: float,
    np_rng: Any,
    bos_id: Any = None,
    eos_id: Any = None,
    sentinel_tokens: Any = None,
) -> Item:
    """The item of a list of sentences, drawn from `np_rng`."""
    check_sentinels(() if sentinel_tokens is None else sentinel_tokens)
    with borrowed(np_rng) as stream:
        example = t5_example(
            sample,
            int(target_seq_length),
            remembered_vocabulary(vocab_id_list, vocab_id_to_token_dict, cls_id, sep_id, mask_id),
            _masking(masked_lm_prob),
            stream,
            sentinels=np.array(sentinel_tokens),
            decoder_length=max_seq_length_dec,
        )
    return _item(example, max_seq_length, max_seq_length_dec, bos_id, eos_id, pad_id)


def pad_and_convert_to_numpy(
    tokens: Sequence[int],
    masked_positions: Sequence[int],
    masked_labels: Sequence[int],
    pad_id: int,
    max_seq_length: int,
    max_seq_length_dec: int,
    masked_spans: Any = None,
    bos_id: Any = None,
    eos_id: Any = None,
    sentinel_tokens: Any = None,
) -> tuple[np.ndarray, ...]:
    """The arrays of an item, from what `create_masked_lm_predictions` returned."""
    check_sentinels(() if sentinel_tokens is None else sentinel_tokens)
    corrupted = Corrupted.of(tokens, masked_spans or ())
    example = T5Example(*moved_spans(corrupted, np.array(sentinel_tokens), max_seq_length_dec), False)
    item = _item(example, max_seq_length, max_seq_length_dec, bos_id, eos_id, pad_id)
    keys = ("text_enc", "text_dec", "labels", "enc_mask", "dec_mask", "enc_dec_mask", "loss_mask")
    return tuple(item[key] for key in keys)


def make_attention_mask(source_block: np.ndarray, target_block: np.ndarray) -> np.ndarray:
    """1 where the row's id and the column's are both above 0."""
    # Each row is a copy of one of these two, which is faster than multiplying.
    rows = np.zeros((2, len(target_block)), np.int64)
    rows[1] = target_block > 0
    return rows.take(source_block > 0, axis=0)


def make_attention_mask_3d(source_block: Any, target_block: Any) -> Any:
    """The same for a batch of arrays or tensors, as booleans."""
    return (source_block > 0)[..., None] & (target_block > 0)[:, None]


def make_history_mask(block: np.ndarray) -> np.ndarray:
    return np.tri(len(block), dtype=np.int64)


def make_history_mask_3d(block: torch.Tensor) -> torch.Tensor:
    count, length = block.shape
    return block.new_ones((length, length), dtype=torch.bool).tril().expand(count, -1, -1)
