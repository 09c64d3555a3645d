"""From chunks of tokens to their vectors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from indexed.retro.blocks import Block
from indexed.retro.chunks import ChunkTable
from indexed.retro.db_text import ChunkDecoder
from indexed.retro.embedder import Embedder
from indexed.retro.project import Project


class ChunkEmbedder:
    def __init__(self, project: Project, embedder: Embedder) -> None:
        self._decoder, self._eod, self._embedder = ChunkDecoder(project.gpt), project.eod, embedder

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """A vector for each row, whose EODs are left out."""
        is_eod = tokens == self._eod
        packed = np.take_along_axis(tokens, np.argsort(is_eod, axis=1, kind="stable"), 1)
        return self._embedder(self._decoder.decode(packed, (~is_eod).sum(axis=1)))

    def block(self, table: ChunkTable, block: Block) -> np.ndarray:
        return np.concatenate([self(tokens) for tokens in table.batches(block.start, block.end)])


@dataclass(frozen=True)
class Embedding:
    """The task that makes blocks of a table's vectors."""

    table: ChunkTable
    embed: ChunkEmbedder

    def start(self) -> Callable[[Block], dict[str, np.ndarray]]:
        return lambda block: {"data": self.embed.block(self.table, block)}
