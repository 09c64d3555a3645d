"""`indexed trace`: the samples that a run reads at given steps, and the steps that read given tokens.

A sample's position is the number of samples that all ranks together have read before it. Within a step,
positions go micro-batch by micro-batch, and within those rank by rank.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from indexed.audit.runs.sample_layouts import Fragment, PackedLayout, WindowLayout, blocks, find_all
from indexed.audit.runs.source_lines import SourceLines
from indexed.audit.runs.training_run import TrainingRun, open_indices
from indexed.errors import IndexedWarning, OptionError
from indexed.order.sampling import Batching


@dataclass(frozen=True, kw_only=True)
class SamplerOptions:
    """The sampler's options. Only the cyclic order needs the two sizes."""

    micro_batch_size: int | None = None
    world_size: int | None = None
    data_sharding: bool = True
    seed: int = 0


class RankOrder:
    """Which item of the train split is read at each position of the run, and by which rank."""

    def __init__(self, length: int, sampler: SamplerOptions, *, cyclic: bool) -> None:
        self._sampler, self._cyclic = sampler, cyclic
        self.knows_ranks = bool(sampler.micro_batch_size and sampler.world_size)
        self._batching = batching = Batching(
            length=length, micro_batch_size=sampler.micro_batch_size or 1, world_size=sampler.world_size or 1
        )
        if cyclic and not self.knows_ranks:
            raise OptionError("the cyclic order depends on `micro_batch_size` and `world_size`: give both")
        if cyclic and not batching.epoch_size:
            raise OptionError(
                f"the train split has {length} samples, too few for a micro-batch on each of "
                f"{batching.world_size} ranks: lower `micro_batch_size`, or add data"
            )

    def is_ambiguous(self, positions: np.ndarray) -> bool:
        """Without sharding, Megatron's first ranks may start an epoch with a batch left from the last one."""
        batching = self._batching
        if not self._cyclic or self._sampler.data_sharding:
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
        sampler = self._sampler
        return self._batching.cyclic_epoch(epoch, data_sharding=sampler.data_sharding, seed=sampler.seed)


class Sample(NamedTuple):
    step: int
    rank: int | None
    position: int  # How many samples the run reads before this one.
    item: int  # In the train split.
    dataset: int  # In the blend.
    fragments: list[Fragment]


class Trace:
    """The train split of a run, with the means to go from a step to its tokens and back."""

    def __init__(self, run: TrainingRun, sampler: SamplerOptions) -> None:
        train = run.open_splits(train_only=True, remember_check=True)[0]
        self.run, self.data, self.labels = run, train.sources.data, train.sources.labels
        self.parts = train.plan.parts
        self.source_lines = cache(SourceLines)
        self._indices = indices = open_indices(run, train)
        self._layouts = [(PackedLayout if run.packed else WindowLayout)(each) for each in indices.datasets]
        self._rank_order = RankOrder(indices.length, sampler, cyclic=run.cyclic)
        enough_for = run.schedule.whole_steps(indices.length)
        if run.steps is None:
            self.steps = enough_for
        elif run.cyclic:
            self.steps = run.steps
        else:
            self.steps = min(run.steps, enough_for)

    def choose(self, steps: Sequence[int] | None, rank: int | None, positions: np.ndarray) -> np.ndarray:
        """Which of `positions` belong to these steps and this rank. None is any."""
        chosen = np.ones(len(positions), bool)
        if steps is not None:
            chosen &= np.isin(self.run.schedule.steps_of(positions), steps)
        if rank is not None:
            chosen &= self._rank_order.ranks(positions) == rank
        return chosen

    def positions_of(self, steps: Sequence[int], rank: int | None) -> np.ndarray:
        """The samples of these steps, for one rank or for all."""
        positions = np.concatenate([self._positions_of_step(step) for step in steps])
        return positions[self.choose(None, rank, positions)]

    def _positions_of_step(self, step: int) -> np.ndarray:
        if not 1 <= step <= self.steps:
            is_cut = self.run.steps is not None and self.steps < self.run.steps
            raise OptionError(
                f"there is no step {step}: steps count from 1, and the "
                f"{'data runs out after' if is_cut else 'run ends with'} step {self.steps}"
            )
        return np.arange(self.run.schedule.consumed(step - 1), self.run.schedule.consumed(step))

    def samples(self, positions: np.ndarray) -> Iterator[Sample]:
        rank_order = self._rank_order
        self._warn_if_ambiguous(positions)
        columns = (
            self.run.schedule.steps_of(positions),
            rank_order.ranks(positions),
            positions,
            rank_order.items(positions),
        )
        for step, rank, position, item in zip(*(column.tolist() for column in columns), strict=True):
            dataset, sample = self._indices.locate(item)
            fragments = self._layouts[dataset].fragments(sample)
            yield Sample(step, rank if rank_order.knows_ranks else None, position, item, dataset, fragments)

    def find_reads(self, spans: Mapping[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each time that a sample holds part of a span: its position, its dataset and the span's row.

        `spans` has rows of (start, stop) for each dataset of the blend that is to be traced.
        """
        found = [self._layouts[dataset].samples(*rows.T) for dataset, rows in spans.items()]
        samples, rows = map(np.concatenate, zip(*found, strict=True))
        datasets = np.repeat(list(spans), [len(each) for each, _ in found])
        items, which = self._items(datasets, samples)
        stop = self.run.schedule.consumed(self.steps)
        positions, read = self._rank_order.positions(items, stop)
        self._warn_if_ambiguous(np.array([stop - 1]))
        return positions, datasets[which[read]], rows[which[read]]

    def _items(self, datasets: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blend's items that are these samples of these datasets, and which of them."""
        if (blend := self._indices.blend) is None:
            return samples, np.arange(len(samples))
        lengths = np.array([len(dataset) for dataset in self._indices.datasets])
        # Number all datasets' samples in a row. A spare number after each catches any out of range.
        bases = np.cumsum(lengths + 1) - lengths - 1
        pairs = zip(*map(blocks, blend), strict=True)
        names = (bases[owners] + np.minimum(numbers, lengths[owners]) for owners, numbers in pairs)
        return find_all(names, bases[datasets] + samples)

    def _warn_if_ambiguous(self, positions: np.ndarray) -> None:
        if self._rank_order.is_ambiguous(positions):
            message = (
                "with `data_sharding=False` and this many samples, Megatron's first ranks begin a later "
                "epoch with a micro-batch left from the one before. "
                "PretrainingSampler and this trace leave it out"
            )
            warnings.warn(message, IndexedWarning, stacklevel=3)
