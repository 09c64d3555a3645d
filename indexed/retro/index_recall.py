"""Recall against exact search, which is gathered block by block, so that no step holds all vectors."""

from typing import Any, NamedTuple

import numpy as np

from indexed.retro.index_kinds import list_count, load_faiss, set_effort

AT = 10
PROBES = 1000
# More than AT, so that chunks that tie for the last place are known.
_KEPT = 64
_TARGET = 0.95
_TIE = 1e-5


class Nearest(NamedTuple):
    """For each probe, the closest chunks seen so far, closest first."""

    distances: np.ndarray
    ids: np.ndarray

    @classmethod
    def among(cls, probes: np.ndarray, vectors: np.ndarray, start: int) -> "Nearest":
        distances, rows = load_faiss().knn(probes, vectors, _KEPT)
        return cls(distances, np.where(rows < 0, -1, rows + start))

    def joined(self, other: "Nearest") -> "Nearest":
        distances, ids = (np.hstack(pair) for pair in zip(self, other, strict=True))
        best = np.argsort(distances, axis=1, kind="stable")[:, :_KEPT]
        return Nearest(np.take_along_axis(distances, best, 1), np.take_along_axis(ids, best, 1))


def probe_ids(chunks: int) -> np.ndarray:
    return np.linspace(0, chunks - 1, min(PROBES, chunks)).astype(np.int64)


def recall(index: Any, probes: np.ndarray, own_ids: np.ndarray, exact: Nearest) -> float:
    """The share of the probes' true neighbours that the index finds. A probe is not its own neighbour."""
    hits = wanted = 0
    for found, own, distances, ids in zip(index.search(probes, AT + 1)[1], own_ids, *exact, strict=True):
        others = (ids != own) & (ids >= 0)
        if len(closest := distances[others][:AT]):
            good = ids[others & (distances <= closest[-1] * (1 + _TIE))]
            hits += int(np.isin(found[found != own][:AT], good).sum())
            wanted += len(closest)
    return hits / wanted if wanted else 1.0


def tune(
    index: Any, probes: np.ndarray, own_ids: np.ndarray, exact: Nearest, *, nprobe: int | None, ef_search: int
) -> tuple[int, float]:
    """The lists to search, chosen on half of the probes unless given, and the recall on the other half."""

    def measure(lists: int, half: int) -> float:
        set_effort(index, nprobe=lists, ef_search=ef_search)
        return recall(index, probes[half::2], own_ids[half::2], Nearest(*(each[half::2] for each in exact)))

    if nprobe is None:
        nprobe, reached = 8, measure(8, 1)
        while reached < _TARGET and nprobe < list_count(index):
            before, reached = reached, measure(nprobe := 2 * nprobe, 1)
            if reached - before < 0.002:  # The codes are the limit, not the lists.
                break
    return min(nprobe, list_count(index)), measure(nprobe, 0)
