"""From a window of tokens to what a GPT model takes: labels, masks, positions and boundaries."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from indexed.samples.base import Item


@lru_cache(maxsize=8)
def _templates(seq_length: int) -> tuple[np.ndarray, np.ndarray]:
    """A plain loss mask and plain positions. They are shared by all the datasets of a blend."""
    return np.ones(seq_length, np.float32), np.arange(seq_length, dtype=np.int64)


def _restart_positions(positions: np.ndarray, starts: list[int]) -> None:
    plain = _templates(len(positions))[1]
    for start, stop in zip(starts, [*starts[1:], len(positions)], strict=False):
        positions[start:stop] = plain[: stop - start]


@dataclass(frozen=True, kw_only=True)
class ItemMaker:
    seq_length: int
    eod: int | None = None
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    create_attention_mask: bool = False

    def item(self, window: np.ndarray, filled: int) -> Item:
        """Takes over `window`, which has `filled` tokens and then padding."""
        size = self.seq_length
        ones, plain = _templates(size)
        labels = window[1:].copy() if len(window) > size else np.append(window[1:], 0)
        tokens, loss_mask, positions = window[:size], ones.copy(), plain.copy()
        item = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "position_ids": positions}
        if filled <= size:
            loss_mask[max(filled - 1, 0) :] = 0
        starts = []
        if self.eod_mask_loss or self.reset_position_ids or self.reset_attention_mask:
            ends = (tokens[:filled] == self.eod).nonzero()[0]
            starts = (ends + 1).tolist()
            if self.eod_mask_loss:
                loss_mask[ends] = 0
            if self.reset_position_ids:
                _restart_positions(positions, starts)
        if self.create_attention_mask:
            hidden = plain[:, None] < plain
            if self.reset_attention_mask:
                for start, stop in zip(starts, [*starts[1:], size], strict=False):
                    hidden[start:stop, :start] = True
            item["attention_mask"] = hidden[None]
        return item

    def add_boundaries(self, item: Item, lengths: np.ndarray, *, extra_token: bool) -> None:
        """Add `cu_seqlens` and `max_seqlen` for a window whose pieces have these lengths."""
        size = self.seq_length
        if extra_token and lengths[-1] <= 1:
            lengths = lengths[:-1]  # That piece gave a label only.
        if len(lengths) > size:
            lengths = lengths[lengths > 0]  # Megatron keeps empty pieces, but here they would not fit.
        starts = lengths[:-1].cumsum()
        edges = np.full(size + 1, size, np.int32)  # Padding thus joins the last piece.
        edges[0], edges[1 : len(starts) + 1] = 0, starts
        item["position_ids"] = _templates(size)[1].copy()
        _restart_positions(item["position_ids"], starts.tolist())
        item["cu_seqlens"], item["max_seqlen"] = edges, np.diff(edges[: len(starts) + 2]).max()
