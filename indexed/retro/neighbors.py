"""The query-neighbors task."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from indexed.retro.blocks import Block
from indexed.retro.index import ChunkIndex, RunBlocks
from indexed.retro.index_kinds import set_effort
from indexed.retro.queries import Queries, QueryBatch


def _is_own(documents: np.ndarray, batch: QueryBatch) -> np.ndarray:
    """Whether each (dataset, document) in a query's row is one that its sample touches."""

    def packed(pairs: np.ndarray) -> np.ndarray:
        return pairs[..., 0].astype(np.int64) << 32 | pairs[..., 1]

    found = packed(documents)
    known, ranks = np.unique(packed(batch.documents[:, 1:]), return_inverse=True)
    at = known.searchsorted(found).clip(max=len(known) - 1)
    touched = batch.documents[:, 0] * len(known) + ranks
    return (known[at] == found) & np.isin(batch.samples[:, None] * len(known) + at, touched)


@dataclass(frozen=True)
class _Searching:
    index: ChunkIndex
    queries: Queries

    def start(self) -> Callable[[Block], dict[str, np.ndarray]]:
        searched, settings = self.index.added.read(), self.index.settings
        set_effort(searched, **self.index.effort())

        def neighbors(batch: QueryBatch) -> np.ndarray:
            ids = searched.search(self.index.embed(batch.tokens), settings.query_num_neighbors_query)[1]
            ids[_is_own(self.index.chunks.documents(ids), batch)] = -1
            first = np.argsort(ids < 0, axis=1, kind="stable")[:, : settings.query_num_neighbors_save]
            return np.take_along_axis(ids, first, 1)

        return lambda block: {
            "neighbors": np.concatenate([neighbors(b) for b in self.queries.batches(block.start, block.end)])
        }


def query_neighbors(index: ChunkIndex, queries: Queries, run: RunBlocks) -> str:
    """Returns the name of the split's folder."""
    counts = [index.settings.query_num_neighbors_query, index.settings.query_num_neighbors_save]
    blocks = queries.neighbor_blocks(
        [index.added.key, int(index.added.fact("digest")), index.effort(), counts]
    )
    run(blocks, _Searching(index, queries))
    return blocks.folder.name
