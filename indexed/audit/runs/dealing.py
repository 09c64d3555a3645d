"""Which item of the train split is read at each position of the run, and by which rank.

A position counts the samples that all ranks have read before: micro-batch after micro-batch, rank by rank.
"""

from dataclasses import dataclass

import numpy as np

from indexed.audit.runs.joins import blocks, find_all
from indexed.errors import OptionError
from indexed.order.sampling import Batching


@dataclass(frozen=True, kw_only=True)
class Loader:
    """The sampler's options. Only the cyclic order needs the two sizes."""

    micro_batch_size: int | None = None
    world_size: int | None = None
    data_sharding: bool = True
    seed: int = 0


class Dealing:
    def __init__(self, length: int, loader: Loader, *, cyclic: bool) -> None:
        self._loader, self._cyclic = loader, cyclic
        self.knows_ranks = bool(loader.micro_batch_size and loader.world_size)
        self._batching = batching = Batching(
            length=length, micro_batch_size=loader.micro_batch_size or 1, world_size=loader.world_size or 1
        )
        if cyclic and not self.knows_ranks:
            raise OptionError(
                "the cyclic order depends on --micro-batch-size and --data-parallel-size: give both"
            )
        if cyclic and not batching.epoch_size:
            raise OptionError(
                f"the train split has {length} samples, too few for a micro-batch on each of "
                f"{batching.world_size} ranks: lower --micro-batch-size, or add data"
            )

    def is_ambiguous(self, positions: np.ndarray) -> bool:
        """Without sharding, Megatron's first ranks may start an epoch with a batch left from the last one."""
        batching = self._batching
        if not self._cyclic or self._loader.data_sharding:
            return False
        spare = (
            (batching.length - batching.epoch_size) // batching.micro_batch_size * batching.micro_batch_size
        )
        # Ranks take turns sample by sample, so the first needs this many to fill one more micro-batch.
        is_uneven = spare > (batching.micro_batch_size - 1) * batching.world_size
        return is_uneven and bool((positions >= batching.epoch_size).any())

    def ranks(self, positions: np.ndarray) -> np.ndarray:
        return positions // self._batching.micro_batch_size % self._batching.world_size

    def items(self, positions: np.ndarray) -> np.ndarray:
        if not self._cyclic:
            return positions
        epochs, places = np.divmod(positions, self._batching.epoch_size)
        items = np.empty_like(positions)
        for epoch in set(epochs.tolist()):
            items[epochs == epoch] = self._epoch(epoch).flat[places[epochs == epoch]]
        return items

    def positions(self, items: np.ndarray, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Each position below `stop` that reads one of `items`, and which of them."""
        if self._cyclic:
            epochs = range(-(-stop // self._batching.epoch_size))
            positions, which = find_all(
                (part for e in epochs for part in blocks(self._epoch(e).ravel())), items
            )
        else:
            positions, which = items, np.arange(len(items))
        return positions[positions < stop], which[positions < stop]

    def _epoch(self, epoch: int) -> np.ndarray:
        loader = self._loader
        return self._batching.cyclic_epoch(epoch, data_sharding=loader.data_sharding, seed=loader.seed)
