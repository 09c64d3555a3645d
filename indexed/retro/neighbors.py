"""The query-neighbors task."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from indexed.errors import IndexedWarning
from indexed.retro.blocks import Block, Blocks
from indexed.retro.index import ChunkIndex, RunBlocks
from indexed.retro.index_kinds import set_effort
from indexed.retro.publishing import work_folder
from indexed.retro.queries import Queries, QueryBatch

_WARN_ABOVE_SHARE = 0.5


def _is_own(sequences: np.ndarray, batch: QueryBatch, document_edges: dict[int, np.ndarray]) -> np.ndarray:
    """Whether each (dataset, sequence) in a query's row lies in a document that its sample touches.

    `document_edges` has only the datasets whose documents have several sequences.
    """

    def packed(pairs: np.ndarray) -> np.ndarray:
        owners, numbers = pairs[..., 0].astype(np.int64), pairs[..., 1].astype(np.int64)
        for owner, edges in document_edges.items():
            numbers[owners == owner] = edges.searchsorted(numbers[owners == owner], "right")
        return owners << 32 | numbers

    found = packed(sequences)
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
        every = enumerate(data.document_indices for data in self.index.project.datasets)
        split_up = {owner: edges for owner, edges in every if np.diff(edges).max(initial=0) > 1}

        def neighbors(batch: QueryBatch) -> np.ndarray:
            ids = searched.search(self.index.embed(batch.tokens), settings.query_num_neighbors_query)[1]
            ids[_is_own(self.index.chunks.documents(ids), batch, split_up)] = -1
            first = np.argsort(ids < 0, axis=1, kind="stable")[:, : settings.query_num_neighbors_save]
            return np.take_along_axis(ids, first, 1)

        return lambda block: {
            "neighbors": np.concatenate([neighbors(b) for b in self.queries.batches(block.start, block.end)])
        }


def query_neighbors(index: ChunkIndex, queries: Queries, run: RunBlocks) -> Blocks:
    """Returns the split's blocks."""
    counts = [index.settings.query_num_neighbors_query, index.settings.query_num_neighbors_save]
    blocks = queries.neighbor_blocks(
        [index.added.key, int(index.added.fact("digest")), index.effort(), counts]
    )
    blocks = replace(blocks, work=work_folder(index.project, "query-neighbors", blocks.key))
    if run(blocks, _Searching(index, queries)):
        lacking = np.mean(blocks.read(blocks.holding(0), "neighbors")[:, 0] < 0)
        if lacking > _WARN_ABOVE_SHARE:
            warnings.warn(
                f"{lacking:.0%} of the first {queries.split} chunks have no neighbour outside their own "
                "documents: raise `query_num_neighbors_query`, or use more and shorter documents",
                IndexedWarning,
                stacklevel=2,
            )
    return blocks
