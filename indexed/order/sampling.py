"""Which samples a rank gets once all ranks together have consumed a given number."""

from dataclasses import dataclass

import numpy as np

# Odd, so that no two seeds share a first epoch, and large, so that seed 1 is not seed 0 an epoch later.
_SEED_STRIDE = 0x9E3779B9


@dataclass(frozen=True, kw_only=True)
class Batching:
    """`length` samples dealt to ranks. In one step, every rank takes one micro-batch.

    The cyclic order needs at least one full step, and a `consumed` that is a whole number of steps.
    """

    length: int
    micro_batch_size: int
    world_size: int

    @property
    def step_size(self) -> int:
        return self.micro_batch_size * self.world_size

    @property
    def epoch_size(self) -> int:
        """The samples in one cyclic epoch, which leaves out a last partial step."""
        return self.length - self.length % self.step_size

    def sequential_batch(self, consumed: int, *, rank: int) -> range:
        """The next micro-batch of `rank`. Short or empty where the data ends."""
        first = consumed + rank * self.micro_batch_size
        return range(first, min(first + self.micro_batch_size, self.length))

    def cyclic_epoch(self, epoch: int, *, data_sharding: bool, seed: int = 0) -> np.ndarray:
        """`cyclic_batches` of all ranks at once, from one shuffle: indexed by step, rank and slot."""
        from indexed.rng.torch_permutation import randperm

        size, ranks, epoch_seed = self.micro_batch_size, self.world_size, epoch + seed * _SEED_STRIDE
        if data_sharding:
            share = self.epoch_size // ranks
            return randperm(share, epoch_seed).reshape(-1, 1, size) + np.arange(ranks)[:, None] * share
        shuffled = randperm(self.length - self.length % size, epoch_seed)[: self.epoch_size]
        return shuffled.reshape(-1, size, ranks).swapaxes(1, 2)

    def cyclic_batches(
        self, consumed: int, *, rank: int, data_sharding: bool, seed: int = 0, uneven: bool = False
    ) -> np.ndarray:
        """The micro-batches of `rank` from here to the epoch's end, one a row. Seed 0 is Megatron's.

        Without sharding Megatron reads on past the last full step, which can give the first ranks one
        batch more. `uneven` does so too.
        """
        from indexed.rng.torch_permutation import randperm

        epoch, done = divmod(consumed, self.epoch_size)
        epoch_seed = epoch + seed * _SEED_STRIDE
        if data_sharding:
            share = self.epoch_size // self.world_size
            mine = np.add(
                randperm(share, epoch_seed)[done // self.world_size :], rank * share, dtype=np.int64
            )
        else:
            shuffled = randperm(self.length - self.length % self.micro_batch_size, epoch_seed)
            mine = shuffled[done + rank : None if uneven else self.epoch_size : self.world_size]
            mine = mine[: len(mine) - len(mine) % self.micro_batch_size].astype(np.int64)
        return mine.reshape(-1, self.micro_batch_size)
