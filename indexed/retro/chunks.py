"""Reading chunks: their rows in the merged tables, and their tokens."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from indexed.errors import MissingFileError
from indexed.retro.blocks import open_hdf5, stored_key
from indexed.retro.project import Project
from indexed.samples.data import Data
from indexed.storage.cache import content_key


def read_chunks(data: Data, spans: np.ndarray, width: int, padding: int) -> np.ndarray:
    """An int64 row of `width` tokens for each (document, start, end) of `spans`."""
    documents, starts, ends = spans.astype(np.int64).T
    return data.read_pieces(documents, starts, ends - starts, width=width, fill=padding)


def table_path(project: Project, name: str) -> Path:
    return project.db_dir / "merged" / f"{name}.hdf5"


def database_key(project: Project) -> str:
    """All that decides the train and valid tables."""
    train_ends = [documents.stop for documents in project.documents("train")]
    return content_key([project.data_keys, project.tokenizer_facts, project.chunk_length, train_ends])


class ChunkTable:
    """The "train", "valid" or "sampled" chunks. A chunk's id is its row in the train table.

    `path` is for a table that is not published yet.
    """

    def __init__(self, project: Project, name: str = "train", path: Path | None = None) -> None:
        self.project, self.path = project, path or table_path(project, name)
        self.key = stored_key(self.path) or ""
        if not self.key.startswith(database_key(project)):
            state = "was made with other data or settings" if self.path.exists() else "does not exist"
            raise MissingFileError(f"{self.path} {state}: run db-build first")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def rows(self) -> np.ndarray:
        """Dataset, document, start, end and BERT length. Mapped, as HDF5 handles do not survive a fork."""
        with open_hdf5(self.path) as file:
            if file.attrs.get("key") != self.key:
                raise MissingFileError(f"{self.path} was replaced after it was opened: open it again")
            chunks = file["chunks"]
            if not len(chunks):
                return np.empty(chunks.shape, chunks.dtype)
            return np.asarray(np.memmap(self.path, chunks.dtype, "r", chunks.id.get_offset(), chunks.shape))

    def documents(self, ids: slice | np.ndarray) -> np.ndarray:
        """The (dataset, document) of each chunk, along a new last axis."""
        return self.rows[ids, :2]

    def tokens(self, ids: slice | np.ndarray) -> np.ndarray:
        """An int64 row for each chunk, padded with EOD to the chunk length."""
        rows, project = self.rows[ids], self.project
        tokens = np.empty((len(rows), project.chunk_length), np.int64)
        for number in np.unique(rows[:, 0]).tolist():
            own = rows[:, 0] == number
            tokens[own] = read_chunks(project.datasets[number], rows[own, 1:4], tokens.shape[1], project.eod)
        return tokens

    def batches(self, start: int, end: int, size: int = 4096) -> Iterator[np.ndarray]:
        for first in range(start, end, size):
            yield self.tokens(slice(first, min(first + size, end)))
