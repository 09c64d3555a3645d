"""The samples that a run reads at given steps, and the steps at which it reads given tokens."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from indexed.audit.runs.dealing import Dealing, Loader
from indexed.audit.runs.joins import blocks, find_all
from indexed.audit.runs.layouts import PackedLayout, Stretch, WindowLayout
from indexed.audit.runs.served import serve
from indexed.audit.runs.source_lines import SourceLines
from indexed.audit.runs.training_run import TrainingRun
from indexed.errors import IndexedWarning, OptionError


class Sample(NamedTuple):
    step: int
    rank: int | None
    position: int  # How many samples the run reads before this one.
    item: int  # In the train split.
    dataset: int  # In the blend.
    stretches: list[Stretch]


class Trace:
    def __init__(self, run: TrainingRun, loader: Loader) -> None:
        train = run.open_splits(train_only=True, remember_check=True)[0]
        self.run, self.data, self.labels = run, train.sources.data, train.sources.labels
        self.parts = train.plan.parts
        self.source_lines = cache(SourceLines)
        self._served = served = serve(run, train)
        self._layouts = [(PackedLayout if run.packed else WindowLayout)(each) for each in served.datasets]
        self._dealing = Dealing(served.length, loader, cyclic=run.cyclic)
        enough_for = run.schedule.whole_steps(served.length)
        self.steps = (
            enough_for if run.steps is None else run.steps if run.cyclic else min(run.steps, enough_for)
        )

    def choose(self, steps: Sequence[int] | None, rank: int | None, positions: np.ndarray) -> np.ndarray:
        """Which of `positions` belong to these steps and this rank. None is any."""
        chosen = np.ones(len(positions), bool)
        if steps is not None:
            chosen &= np.isin(self.run.schedule.steps_of(positions), steps)
        if rank is not None:
            chosen &= self._dealing.ranks(positions) == rank
        return chosen

    def positions_of(self, step: int) -> np.ndarray:
        if not 1 <= step <= self.steps:
            is_cut = self.run.steps is not None and self.steps < self.run.steps
            raise OptionError(
                f"there is no step {step}: steps count from 1, and the "
                f"{'data runs out after' if is_cut else 'run ends with'} step {self.steps}"
            )
        return np.arange(self.run.schedule.consumed(step - 1), self.run.schedule.consumed(step))

    def samples(self, positions: np.ndarray) -> Iterator[Sample]:
        dealing = self._dealing
        self._warn_if_ambiguous(positions)
        columns = (
            self.run.schedule.steps_of(positions),
            dealing.ranks(positions),
            positions,
            dealing.items(positions),
        )
        for step, rank, position, item in zip(*(column.tolist() for column in columns), strict=True):
            dataset, sample = self._served.locate(item)
            stretches = self._layouts[dataset].stretches(sample)
            yield Sample(step, rank if dealing.knows_ranks else None, position, item, dataset, stretches)

    def readings(self, spans: Mapping[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each time that a sample holds part of a span: its position, its dataset and the span's row.

        `spans` has rows of (start, stop) for each dataset of the blend that is to be traced.
        """
        found = [self._layouts[dataset].samples(*rows.T) for dataset, rows in spans.items()]
        samples, rows = map(np.concatenate, zip(*found, strict=True))
        datasets = np.repeat(list(spans), [len(each) for each, _ in found])
        items, which = self._items(datasets, samples)
        stop = self.run.schedule.consumed(self.steps)
        positions, read = self._dealing.positions(items, stop)
        self._warn_if_ambiguous(np.array([stop - 1]))
        return positions, datasets[which[read]], rows[which[read]]

    def _items(self, datasets: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blend's items that are these samples of these datasets, and which of them."""
        if (blend := self._served.blend) is None:
            return samples, np.arange(len(samples))
        lengths = np.array([len(dataset) for dataset in self._served.datasets])
        # One number names a sample of any dataset. The spare one after each stands for all that it lacks.
        bases = np.cumsum(lengths + 1) - lengths - 1
        pairs = zip(*map(blocks, blend), strict=True)
        names = (bases[owners] + np.minimum(numbers, lengths[owners]) for owners, numbers in pairs)
        return find_all(names, bases[datasets] + samples)

    def _warn_if_ambiguous(self, positions: np.ndarray) -> None:
        if self._dealing.is_ambiguous(positions):
            message = (
                "with --no-data-sharding and this many samples, Megatron's first ranks begin a later epoch "
                "with a micro-batch left from the one before. PretrainingSampler and this trace leave it out"
            )
            warnings.warn(message, IndexedWarning, stacklevel=3)
