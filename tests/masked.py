"""A small WordPiece vocabulary, and megatron-core's BERT and T5 datasets under our options."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from megatron.core.datasets import bert_dataset, t5_dataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split

import indexed

FIRST_WORD = 5


def write_tokenizer(folder: Path, words: int, sentinels: int = 100) -> Any:
    """A fifth of its words continue another."""
    lines = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    lines += [f"w{number}" if number % 5 else f"##w{number}" for number in range(words)]
    (folder / "vocab.txt").write_text("\n".join([*lines, ""]))
    return indexed.load_tokenizer(
        type="BertWordPieceLowerCase", vocab_file=folder / "vocab.txt", legacy=True, extra_ids=sentinels
    )


def host_tokenizer(tokenizer: Any, **changes: int) -> Any:
    fields = {role: getattr(tokenizer, role) for role in ("cls", "sep", "mask", "bos", "eos", "pad")}
    fields["inv_vocab"] = dict(sorted((value, token) for token, value in tokenizer.vocabulary().items()))
    fields["additional_special_tokens_ids"] = list(tokenizer.sentinels)
    return SimpleNamespace(**{**fields, **changes}, unique_identifiers="test")


def megatron_twin(
    ours: Any, host: Any, cache: Path, num_samples: int, short_seq_probability: float = 0.1
) -> Any:
    masking = ours.masking
    if hasattr(ours, "classification_head"):
        kind, config = bert_dataset.BERTMaskedWordPieceDataset, bert_dataset.BERTMaskedWordPieceDatasetConfig
        own = {"classification_head": ours.classification_head}
    else:
        kind, config = t5_dataset.T5MaskedWordPieceDataset, t5_dataset.T5MaskedWordPieceDatasetConfig
        own = {"sequence_length_decoder": ours.decoder_seq_length}
    prefix = ours.data.path_prefix
    options = config(
        random_seed=ours.seed,
        sequence_length=ours.seq_length,
        blend=([prefix], None),
        split="1",
        path_to_cache=str(cache),
        tokenizer=host,
        masking_probability=masking.probability,
        short_sequence_probability=short_seq_probability,
        masking_max_ngram=masking.max_ngram,
        masking_do_full_word=masking.whole_words,
        masking_do_permutation=masking.permutation,
        masking_use_longer_ngrams=masking.longer_ngrams,
        masking_use_geometric_distribution=masking.geometric,
        **own,
    )
    with mock.patch("torch.distributed.get_rank", return_value=0):
        return kind(
            IndexedDataset(prefix), prefix, np.array(ours.documents), num_samples, Split.train, options
        )


def differing_keys(ours: dict, theirs: dict) -> list[str]:
    def same(a: Any, b: Any) -> bool:
        return type(a) is type(b) and np.asarray(a).dtype == np.asarray(b).dtype and np.array_equal(a, b)

    return [key for key in {**ours, **theirs} if not same(ours.get(key), theirs.get(key))]
