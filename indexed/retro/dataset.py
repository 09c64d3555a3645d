"""GPT samples with the neighbours of each of their chunks."""

import numpy as np

from indexed.errors import MissingFileError, OptionError
from indexed.retro.chunks import ChunkTable
from indexed.retro.project import Project, read_config
from indexed.retro.queries import Queries
from indexed.samples.base import Item, SampleDataset, whole_number
from indexed.storage.atomic import StrPath


class RetroDataset(SampleDataset):
    """Items of `dataset_id`, `text`, `neighbor_chunks` and `neighbor_tokens`, from a finished project.

    Each neighbour comes with the chunks after it, `num_retrieved_chunks` in all. A missing one has
    the ids -1 and EOD for tokens. docs/retro.md gives the shapes.
    """

    def __init__(
        self, folder: StrPath, split: str = "train", *, num_neighbors: int = 2, num_retrieved_chunks: int = 2
    ) -> None:
        self.num_neighbors = whole_number("num_neighbors", num_neighbors, at_least=1)
        self.num_retrieved_chunks = whole_number("num_retrieved_chunks", num_retrieved_chunks, at_least=1)
        config = read_config(folder)  # Only once, as another build may replace it.
        self.project = Project.from_config(folder, config)
        self._chunks = ChunkTable(self.project)
        self._chunk_count = len(self._chunks)  # This maps the table, so a later build does not disturb it.
        self._queries = Queries(self.project, split)
        name = config.get("retro_neighbor_dirs", {}).get(split)
        if name is None:
            raise MissingFileError(f"{folder} has no neighbours for the {split} split: run query-neighbors")
        self._blocks = self._queries.blocks_named(name)
        self._blocks.require("query-neighbors")
        saved = len(self._blocks.read(self._blocks.holding(0), "neighbors", 0))
        if num_neighbors > saved:
            raise OptionError(
                f"`num_neighbors` is {num_neighbors}, but only {saved} were saved: lower it, or run "
                "query-neighbors with a larger `query_num_neighbors_save`"
            )
        self.fingerprint = f"retro-{name}"

    def __len__(self) -> int:
        return len(self._queries.blend)

    def __getitem__(self, index: int) -> Item:
        # A blend rounds its size up, so the last few items have no neighbours of their own.
        sample = self._position(index) % self._queries.sample_count
        found = self._neighbors(sample)[:, :, None]
        ids = np.where(found < 0, -1, (found + np.arange(self.num_retrieved_chunks)) % self._chunk_count)
        tokens = np.full((*ids.shape, self.project.chunk_length), self.project.eod, np.int64)
        tokens[ids >= 0] = self._chunks.tokens(ids[ids >= 0])
        owner, number = self._queries.blend.locate(sample)
        return {
            "dataset_id": np.int16(owner),
            "text": self._queries.blend.datasets[owner].windows.read(number),
            "neighbor_chunks": ids,
            "neighbor_tokens": tokens.reshape(*ids.shape[:2], -1),
        }

    def _neighbors(self, sample: int) -> np.ndarray:
        start, end = (at * self.project.chunks_per_sample for at in (sample, sample + 1))
        parts = []
        while start < end:
            block = self._blocks.holding(start)
            rows = slice(start - block.start, min(end, block.end) - block.start)
            parts.append(self._blocks.read(block, "neighbors", (rows, slice(self.num_neighbors))))
            start = block.end
        return np.concatenate(parts)
