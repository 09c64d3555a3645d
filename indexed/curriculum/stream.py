"""DeepSpeed's stream of global batches, drawn from clusters that join as the difficulty grows."""

from collections.abc import Mapping

import numpy as np

from indexed.curriculum.pacing import Pacing
from indexed.curriculum.ranking import Ranking
from indexed.errors import OptionError


class Stream:
    """All clusters lie end to end in one array, so that a batch is gathered in one go."""

    def __init__(
        self,
        samples: int,
        pacings: Mapping[str, Pacing],
        rankings: Mapping[str, Ranking],
        batch_size: int,
        seed: int,
    ) -> None:
        self._samples, self._pacings, self._rankings, self._batch_size = (
            samples,
            pacings,
            rankings,
            batch_size,
        )
        self._rng = np.random.default_rng(seed)
        self._pool = np.empty(samples, np.int32 if samples < 2**31 else np.int64)
        self._edges = np.zeros(1, np.int64)
        self._cursors = np.zeros(0, np.int64)
        self._admitted = dict.fromkeys(rankings, 0)
        self._clustered = np.zeros(samples if len(rankings) > 1 else 0, bool)
        self._difficulties: dict[str, int] | None = None
        self.step = 0
        self.batch = self._pool[:0]

    def advance(self) -> None:
        self.step += 1
        difficulties = {name: pacing(self.step) for name, pacing in self._pacings.items()}
        if difficulties != self._difficulties:
            self._difficulties = difficulties
            self._add_cluster(self._newly_admitted(difficulties))
        if not len(self._cursors):
            raise OptionError(
                f"no sample is easy enough for the first step, at {difficulties}: raise min_difficulty"
            )
        sizes = np.diff(self._edges)
        picks = self._rng.choice(len(sizes), self._batch_size, p=sizes / self._edges[-1])
        counts = np.bincount(picks, minlength=len(sizes))
        firsts = counts.cumsum() - counts
        places = np.repeat(self._edges[:-1] + self._cursors - firsts, counts) + np.arange(self._batch_size)
        self.batch = self._pool.take(places, mode="clip")
        self._cursors += counts
        for cluster in np.flatnonzero(self._cursors > sizes).tolist():
            self._start_over(cluster, firsts[cluster] + counts[cluster])
        self._rng.shuffle(self.batch)

    def _start_over(self, cluster: int, end: int) -> None:
        """Fill what a cluster fell short by, which ends at `end` of the batch, from fresh shuffles."""
        members = self._pool[self._edges[cluster] : self._edges[cluster + 1]]
        while (short := self._cursors[cluster] - len(members)) > 0:
            self._rng.shuffle(members)
            taken = members[:short]
            self.batch[end - short : end - short + len(taken)] = taken
            self._cursors[cluster] = short

    def _newly_admitted(self, difficulties: Mapping[str, int]) -> np.ndarray:
        before = self._admitted
        self._admitted = {
            name: ranking.admitted(difficulties[name]) for name, ranking in self._rankings.items()
        }
        if not self._rankings:
            return np.arange(self._samples if self.step == 1 else 0)
        if len(self._rankings) == 1:
            ((name, ranking),) = self._rankings.items()
            return ranking.order[before[name] : self._admitted[name]]
        votes = np.zeros(self._samples, np.uint8)
        for name, ranking in self._rankings.items():
            votes[ranking.order[: self._admitted[name]]] += 1
        new = np.flatnonzero((votes == len(self._rankings)) & ~self._clustered)
        self._clustered[new] = True
        return new

    def _add_cluster(self, members: np.ndarray) -> None:
        if not len(members):
            return
        start, end = self._edges[-1], self._edges[-1] + len(members)
        if end > len(self._pool):  # A difficulty that fell and rose again admits samples twice.
            self._pool = np.resize(self._pool, end)
        self._pool[start:end] = members
        self._rng.shuffle(self._pool[start:end])
        self._edges, self._cursors = np.append(self._edges, end), np.append(self._cursors, 0)
