"""Samples for left-to-right language models, in Megatron's order."""

import warnings
from collections.abc import Sequence

import numpy as np

from indexed.errors import IndexedWarning, OptionError
from indexed.order.gpt import Documents
from indexed.samples.base import Item, SampleDataset, whole_number
from indexed.samples.data import (
    Data,
    DataLike,
    checked_tokenizer,
    open_data,
    recorded_tokenizer,
    warn_of_missing_eod,
)
from indexed.samples.gpt_fim import check_rate, fim_rule
from indexed.samples.gpt_items import ItemMaker
from indexed.samples.windows import Windows
from indexed.storage.atomic import StrPath
from indexed.text.tokenizer.base import Tokenizer
from indexed.text.tokenizer.load import load_tokenizer

_LARGE_MASK_BYTES = 1 << 26


def _find_eod(data: Data, tokenizer: Tokenizer | None) -> int:
    # The manifest knows which id was written, even where that was not the tokenizer's default.
    eod = recorded_tokenizer(data).special_id("eod")
    if eod is None and tokenizer is not None:
        eod = tokenizer.eod
    if eod is None:
        raise OptionError(
            "the reset options, eod_mask_loss and fim_rate need the id that ends a document, and "
            f"{data.path_prefix} has no manifest that gives it: pass eod=, or a tokenizer= that has one"
        )
    return eod


def _check_masks(maker: ItemMaker, inter_document_masking: bool) -> None:
    if maker.create_attention_mask and inter_document_masking:
        raise OptionError("inter_document_masking replaces the dense mask: leave out create_attention_mask")
    if maker.create_attention_mask and maker.seq_length**2 >= _LARGE_MASK_BYTES:
        message = (
            f"create_attention_mask takes {maker.seq_length**2 >> 20:,} MiB for every sample. Leave it out "
            "for causal attention, or pass inter_document_masking=True to get boundaries instead"
        )
    elif maker.reset_attention_mask and not (maker.create_attention_mask or inter_document_masking):
        message = "reset_attention_mask does nothing without create_attention_mask or inter_document_masking"
    else:
        return
    warnings.warn(message, IndexedWarning, stacklevel=3)


class GPTDataset(SampleDataset):
    """Items of `tokens`, `labels`, `loss_mask` and `position_ids`, each `seq_length` long.

    `create_attention_mask` adds `attention_mask`, and `inter_document_masking` adds `cu_seqlens` and
    `max_seqlen`. docs/gpt.md describes every option.
    """

    def __init__(
        self,
        data: DataLike,
        *,
        seq_length: int,
        num_samples: int | None = None,
        seed: int = 1234,
        cache_dir: StrPath | None = None,
        documents: Documents | None = None,
        extra_token: bool = True,
        drop_last: bool = True,
        shuffle_each_epoch: bool = False,
        tokenizer: StrPath | Tokenizer | None = None,
        eod: int | None = None,
        reset_position_ids: bool = False,
        reset_attention_mask: bool = False,
        eod_mask_loss: bool = False,
        create_attention_mask: bool = False,
        inter_document_masking: bool = False,
        fim_rate: float = 0.0,
        fim_spm_rate: float = 0.5,
        fim_tokens: Sequence[str | int] | None = None,
    ) -> None:
        self.seq_length = whole_number("seq_length", seq_length, at_least=1)
        check_rate("fim_rate", fim_rate)
        check_rate("fim_spm_rate", fim_spm_rate)
        if fim_rate and tokenizer is None:
            raise OptionError("fim_rate cuts documents as text, so it needs tokenizer=")
        self.data = open_data(data)
        self._fim = None
        if fim_rate or reset_position_ids or reset_attention_mask or eod_mask_loss:
            loaded = None if tokenizer is None else checked_tokenizer(load_tokenizer(tokenizer), self.data)
            eod = _find_eod(self.data, loaded) if eod is None else whole_number("eod", eod, at_least=0)
            given = {
                "reset_position_ids": reset_position_ids,
                "reset_attention_mask": reset_attention_mask,
                "eod_mask_loss": eod_mask_loss,
            }
            if any(given.values()):
                warn_of_missing_eod(self.data, eod, [name for name in given if given[name]])
            if fim_rate and loaded is not None:
                self._fim = fim_rule(loaded, fim_tokens, eod=eod, rate=fim_rate, spm_rate=fim_spm_rate)
        self._maker = ItemMaker(
            seq_length=self.seq_length,
            eod=eod,
            reset_position_ids=reset_position_ids,
            reset_attention_mask=reset_attention_mask,
            eod_mask_loss=eod_mask_loss,
            create_attention_mask=create_attention_mask,
        )
        _check_masks(self._maker, inter_document_masking)
        self._with_boundaries = inter_document_masking
        self.windows = Windows(
            self.data,
            seq_length=seq_length,
            num_samples=num_samples,
            seed=seed,
            cache_dir=cache_dir,
            documents=documents,
            extra_token=extra_token,
            drop_last=drop_last,
            shuffle_each_epoch=shuffle_each_epoch,
        )
        self.fingerprint = self.windows.fingerprint

    @staticmethod
    def splittable_count(data: Data) -> int:
        return len(data)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Item:
        return self._items((index,))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        if type(self).__getitem__ is not GPTDataset.__getitem__:
            return super().__getitems__(indices)
        return self._items(indices)

    def _items(self, indices: Sequence[int]) -> list[Item]:
        windows, filled, pieces = self.windows.batch(indices)
        if self._fim is not None:
            for row, index in enumerate(indices):
                rng = np.random.RandomState(np.random.PCG64([self.windows.seed, self._position(index)]))
                changed = self._fim(windows[row, : filled[row]], rng)[: windows.shape[1]]
                filled[row] = len(changed)
                windows[row, : len(changed)], windows[row, len(changed) :] = changed, 0
        items = self._maker.items(windows, filled)
        if self._with_boundaries:
            edges = pieces[:, 0].searchsorted(np.arange(len(items) + 1))
            for row, item in enumerate(items):
                if self._fim is None:
                    lengths = pieces[edges[row] : edges[row + 1], 3]
                else:  # The pieces have moved, so their EODs must tell where they end.
                    ends = np.flatnonzero(windows[row, : filled[row]][:-1] == self._fim.eod) + 1
                    lengths = np.diff(ends, prepend=0, append=filled[row])
                self._maker.add_boundaries(item, lengths, extra_token=self.windows.extra_token)
        return items
