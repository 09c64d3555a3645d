"""The chunks of the blended GPT samples, which are what neighbours are found for."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from indexed.errors import OptionError
from indexed.order.split import SPLIT_NAMES
from indexed.retro.blocks import Blocks
from indexed.retro.chunks import database_key
from indexed.retro.project import Project
from indexed.samples.blended import BlendedDataset
from indexed.samples.gpt import GPTDataset
from indexed.samples.splits import build_split, plan_splits
from indexed.storage.cache import content_key


class QueryBatch(NamedTuple):
    tokens: np.ndarray  # int64, a row for each query.
    samples: np.ndarray  # The sample that each query is from.
    documents: np.ndarray  # Rows of (sample, dataset, document): all that those samples touch.


class Queries:
    """Query `q` of a split is chunk `q % chunks_per_sample` of sample `q // chunks_per_sample`."""

    def __init__(self, project: Project, split: str) -> None:
        if split not in SPLIT_NAMES:
            raise OptionError(f"there is no split called {split!r}: use 'train', 'valid' or 'test'")
        self.project, self.split = project, split
        self.sample_count = project.sample_counts[split]
        wanted = [self.sample_count * (name == split) for name in SPLIT_NAMES]
        blend = dict(zip(project.datasets, project.data.values(), strict=True))
        plans = plan_splits(GPTDataset, blend, split=project.split, num_samples=wanted)
        if (planned := plans[SPLIT_NAMES.index(split)]) is None:
            raise OptionError(
                f"the {split} split has no samples: give it a larger share of {project.split!r}"
            )
        options = {"seq_length": project.seq_length, "seed": project.seed}
        self.blend = cast(BlendedDataset, build_split(GPTDataset, *planned, project.cache_dir, True, options))
        facts = [database_key(project), self.blend.fingerprint, self.sample_count, project.block_size]
        self.key = content_key(facts)[:16]

    def __len__(self) -> int:
        return self.sample_count * self.project.chunks_per_sample

    def read_samples(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The samples' tokens, with the extra one, and their `QueryBatch.documents`."""
        owners, numbers = self.blend.dataset_index[samples], self.blend.dataset_sample_index[samples]
        tokens = np.empty((len(samples), self.project.seq_length + 1), np.int64)
        documents = [np.empty((0, 3), np.int64)]
        for owner in np.unique(owners).tolist():
            own = owners == owner
            tokens[own], _, pieces = self.blend.datasets[owner].windows.batch(numbers[own])
            documents.append(
                np.column_stack([samples[own][pieces[:, 0]], np.full(len(pieces), owner), pieces[:, 1]])
            )
        return tokens, np.unique(np.concatenate(documents), axis=0)

    def batch(self, start: int, end: int) -> QueryBatch:
        per_sample = self.project.chunks_per_sample
        tokens, documents = self.read_samples(np.arange(start // per_sample, -(-end // per_sample)))
        chunks = tokens[:, :-1].reshape(-1, self.project.chunk_length)[start % per_sample :][: end - start]
        return QueryBatch(chunks, np.arange(start, end) // per_sample, documents)

    def batches(self, start: int, end: int, size: int = 4096) -> Iterator[QueryBatch]:
        for first in range(start, end, size):
            yield self.batch(first, min(first + size, end))

    def neighbor_blocks(self, search: Any) -> Blocks:
        """Where the neighbours go. `search` is JSON of all else that decides them, such as the index."""
        return self.blocks_named(f"{self.split}_{self.key}{content_key(search)[:16]}")

    def blocks_named(self, name: str) -> Blocks:
        """The blocks in the folder that config.json names, if that holds the answers to these queries."""
        if not name.startswith(f"{self.split}_{self.key}"):
            raise OptionError(
                f"the neighbours in {self.project.query_dir / name} were found for other data or settings: "
                "build the project again"
            )
        return Blocks(self.project.query_dir / name, len(self), self.project.block_size, name)
