"""The pass over the samples, on an executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexed.curriculum.metrics import Metric
from indexed.curriculum.samples import read_batch
from indexed.executors.base import Executor

_UNIT_SAMPLES = 4096

Values = dict[str, np.ndarray]


def blanks(dataset: Any, metrics: Sequence[Metric]) -> Values:
    """Each metric's result for no samples. Two trial batches show a wrong shape before the pass."""
    found: Values = {}
    for size in (min(len(dataset), 3), min(len(dataset), 2)):
        batch = read_batch(dataset, np.arange(size))
        for metric in metrics:
            result = metric.measure(batch, size, found.get(metric.name))
            found[metric.name] = np.zeros(len(result) if metric.accumulate else 0, np.int64)
    return found


class _Totals:
    """The results for a range of samples, as they come in, in order."""

    def __init__(self, metrics: Sequence[Metric], blank: Values, samples: range) -> None:
        self._metrics, self._first = metrics, samples.start
        self.values = {
            metric.name: blank[metric.name].copy() if metric.accumulate else np.empty(len(samples), np.int64)
            for metric in metrics
        }

    def add(self, samples: range, results: Values) -> None:
        for metric in self._metrics:
            if metric.accumulate:
                self.values[metric.name] += results[metric.name]
            else:
                self.values[metric.name][samples.start - self._first : samples.stop - self._first] = results[
                    metric.name
                ]


def _cut(samples: range, size: int) -> Iterator[range]:
    return (samples[first : first + size] for first in range(0, len(samples), size))


@dataclass(frozen=True)
class Pass:
    dataset: Any
    metrics: Sequence[Metric]
    blank: Values
    batch_size: int

    def start(self) -> Callable[[range], Values]:
        return self._measure

    def _measure(self, samples: range) -> Values:
        totals = _Totals(self.metrics, self.blank, samples)
        for part in _cut(samples, self.batch_size):
            batch = read_batch(self.dataset, np.arange(part.start, part.stop))
            totals.add(part, {m.name: m.measure(batch, len(part), self.blank[m.name]) for m in self.metrics})
        return totals.values

    def run(
        self, ranges: Sequence[range], executor: Executor, progress: Callable[[int, int], Any] | None
    ) -> Iterator[Values]:
        """The results for each range, in order."""
        size = max(_UNIT_SAMPLES, self.batch_size)
        results: Any = executor.map(self, (unit for samples in ranges for unit in _cut(samples, size)))
        done, total = 0, sum(map(len, ranges))
        with closing(results):
            for samples in ranges:
                totals = _Totals(self.metrics, self.blank, samples)
                for unit in _cut(samples, size):
                    totals.add(unit, next(results))
                    done += len(unit)
                    if progress:
                        progress(done, total)
                yield totals.values
            next(results, None)  # Reaching the end keeps the workers for the next pass.
