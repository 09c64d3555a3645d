"""BERT and T5 items through the drop-in's classes, against megatron-core's."""

import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from unittest import mock

from benchmarks.harness import Row, Setting
from benchmarks.masked import item_speedup, write_corpus
from indexed.compat.legacy import dataset_utils, host
from tests.compat.masked_twins import OURS, THEIRS, masked_dataset
from tests.masked import differing_keys, host_tokenizer

# The older generation masks BERT's padding by position, and T5's masks are square.
_OLDER_MASKS = {"padding_mask", "enc_mask", "dec_mask", "enc_dec_mask"}


def rows(setting: Setting, *, items: int = 1_000) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=setting.scratch) as name:
        own, prefix = write_corpus(folder := Path(name), items)
        tokenizer = host_tokenizer(own, bos_token_id=own.bos, eos_token_id=own.eos)
        for model, length in product(("BERT", "T5"), (128, 512)):
            newer, theirs = (
                masked_dataset(package, model, prefix, tokenizer, folder, size=items, sequence_length=length)
                for package in (OURS, THEIRS)
            )
            with mock.patch.object(host, "get_tokenizer", return_value=tokenizer):
                kind = "t5" if model == "T5" else "standard_bert"
                older, _, _ = dataset_utils.build_train_valid_test_datasets(
                    [prefix], "mmap", "1", [items, 0, 0], length, 0.15, 0.1, 1234, True, True, 128, kind
                )
            for package, ours, exempt in (
                ("megatron.core", newer, set()),
                ("megatron.data", older, _OLDER_MASKS),
            ):
                for index in range(items):
                    if keys := set(differing_keys(ours[index], theirs[index])) - exempt:
                        raise RuntimeError(f"{model} item {index} of {package} differs in {keys}")
                job = f"{model} item of {length} tokens, as {package}"
                yield item_speedup(job, ours, theirs, items, setting.rounds)
