"""Cutting a dataset's documents into chunks, a block at a time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from indexed.retro.blocks import Block, Blocks, stored_key
from indexed.retro.chunks import read_chunks
from indexed.retro.db_text import BertLengths, ChunkDecoder
from indexed.retro.project import Project
from indexed.retro.publishing import work_folder
from indexed.samples.data import Data
from indexed.storage.cache import content_key
from indexed.text.engines import EngineChoice

_BATCH_TOKENS = 1 << 18


def individual_blocks(project: Project) -> list[Blocks]:
    """The blocks of each dataset of the blend."""
    found: list[Blocks] = []
    root, size = project.db_dir / "individual", project.doc_block_size
    # A dataset that was renamed or moved finds its blocks by their key.
    first_blocks = {(path.name, stored_key(path)): path.parent for path in _first_blocks(root)}
    repeats: Counter[str] = Counter()
    for prefix, data, data_key in zip(project.data, project.datasets, project.data_keys, strict=True):
        # An absolute prefix would lead out of the project.
        name = f"{Path(prefix).name}-{content_key(prefix)[:8]}" if Path(prefix).is_absolute() else prefix
        key = content_key([data_key, project.tokenizer_facts, project.chunk_length])
        repeats[key] += 1  # Two datasets with the same tokens each need their own files.
        work = work_folder(project, "db-build", [key, size, repeats[key]])
        blocks = Blocks(root / name, len(data), size, key, work)
        if len(blocks):
            blocks = replace(blocks, copy=first_blocks.get((blocks.holding(0).path.name, key)))
        found.append(blocks)
    return found


def _first_blocks(root: Path) -> list[Path]:
    return [path for path in root.rglob("0*-*.hdf5") if not path.name.partition("-")[0].strip("0")]


def cut_documents(data: Data, documents: np.ndarray, chunk_length: int, eod: int) -> np.ndarray:
    """Rows of (document, start, end), without a document's final EOD."""
    lengths = data.sequence_lengths[documents].astype(np.int64)
    last_tokens = np.column_stack([documents, lengths - 1, lengths])[lengths > 0]
    lengths[lengths > 0] -= read_chunks(data, last_tokens, 1, eod)[:, 0] == eod
    counts = -(-lengths // chunk_length)
    starts = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * chunk_length
    ends = np.minimum(starts + chunk_length, np.repeat(lengths, counts))
    return np.column_stack([np.repeat(documents, counts), starts, ends])


@dataclass(frozen=True)
class Chunking:
    """The task that makes a dataset's blocks."""

    data: Data
    chunk_length: int
    eod: int
    decoder: ChunkDecoder
    bert: EngineChoice

    def start(self) -> Callable[[Block], dict[str, np.ndarray]]:
        bert_lengths = BertLengths(self.decoder, self.bert)
        step = max(1, _BATCH_TOKENS // self.chunk_length)

        def compute(block: Block) -> dict[str, np.ndarray]:
            documents = np.arange(block.start, block.end)
            spans = cut_documents(self.data, documents, self.chunk_length, self.eod)
            chunks = np.empty((len(spans), 4), np.uint32)
            chunks[:, :3] = spans
            for first in range(0, len(spans), step):
                batch = spans[first : first + step]
                tokens = read_chunks(self.data, batch, self.chunk_length, self.eod)
                lengths = batch[:, 2] - batch[:, 1]
                ids = tokens[np.arange(self.chunk_length) < lengths[:, None]]
                chunks[first : first + step, 3] = bert_lengths.count(ids, lengths)
            valid, invalid = chunks[chunks[:, 3] > 0], chunks[chunks[:, 3] == 0]
            offsets = np.column_stack([documents, valid[:, 0].searchsorted(documents, "right")])
            return {  # Megatron's empty tables have no columns.
                "chunks_valid": valid if len(valid) else valid.ravel(),
                "chunks_invalid": invalid if len(invalid) else invalid.ravel(),
                "doc_offsets": offsets.astype(np.uint64),
            }

        return compute
