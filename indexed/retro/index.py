"""The index-train and index-add tasks."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

from indexed.errors import MissingFileError, OptionError
from indexed.executors.base import Task
from indexed.retro import index_kinds as kinds
from indexed.retro.blocks import Block, Blocks
from indexed.retro.chunks import ChunkTable
from indexed.retro.db import Info, find_table
from indexed.retro.embed_chunks import ChunkEmbedder, Embedding
from indexed.retro.embedder import Embedder
from indexed.retro.index_file import IndexFile
from indexed.retro.index_recall import Nearest, probe_ids, tune
from indexed.retro.index_settings import IndexSettings
from indexed.retro.project import Project
from indexed.retro.publishing import Changes, work_folder
from indexed.storage.atomic import atomic_write
from indexed.storage.cache import content_key

# Makes or validates a folder's blocks. True if the task should go on to use all of them.
RunBlocks = Callable[[Blocks, Task], bool]


def _loaded(block: Block, fraction: float) -> int:
    return int(fraction * (block.end - block.start))


@dataclass(frozen=True)
class _Coding:
    """The task that makes blocks of codes, each with its chunks that are closest to the probes."""

    table: ChunkTable
    embed: ChunkEmbedder
    empty: IndexFile
    probes: Callable[[], np.ndarray] | None
    fraction: float

    def start(self) -> Callable[[Block], dict[str, np.ndarray]]:
        return partial(self._compute, self.empty.read(), self.probes() if self.probes else None)

    def _compute(self, index: Any, probes: np.ndarray | None, block: Block) -> dict[str, np.ndarray]:
        vectors = self.embed.block(self.table, block)
        arrays = {"data": kinds.encode(index, vectors)}
        if probes is not None and (count := _loaded(block, self.fraction)):
            arrays |= Nearest.among(probes, vectors[:count], block.start)._asdict()
        return arrays


@dataclass
class _IndexFiles:
    """The two places of an index: in the project, and in the work folder where a build writes it."""

    published: IndexFile
    staged: IndexFile
    _found: IndexFile | None = None

    def holding(self, key: Callable[[], str]) -> IndexFile | None:
        """`key` loads the embedder, so it is only called if there is a file to compare."""
        if self._found is None:
            files = (self.published, self.staged)
            self._found = next((file for file in files if (stored := file.key) and stored == key()), None)
        return self._found


class ChunkIndex:
    """A project's index under given settings, whether built yet or not.

    `infos` are those of `merge_db`, if this build ran it. Its tables may not be published yet.
    """

    def __init__(
        self, project: Project, settings: IndexSettings, embedder: Embedder, infos: list[Info] | None
    ) -> None:
        self.project, self.embedder = project, embedder
        self.chunks = ChunkTable(project, "train", find_table(project, "train", infos))
        self._sampled = ChunkTable(project, "sampled", find_table(project, "sampled", infos))
        self.settings = settings = settings.for_chunks(len(self.chunks))
        self.exact = settings.index_str == kinds.EXACT
        self._train_share = settings.index_train_load_fraction
        self._add_share = settings.index_add_load_fraction
        self._folder = project.index_dir / settings.index_type / settings.index_str
        self._empty = self._files("index-train", f"empty_{self._train_share:.3f}")
        self._added = self._files("index-add", f"added_{self._train_share:.3f}_{self._add_share:.3f}")
        self._vectors_name = f"train_{self._train_share:.3f}.bin"

    def _files(self, task: str, stem: str) -> _IndexFiles:
        work = work_folder(self.project, task, [self.settings.index_type, self.settings.index_str])
        return _IndexFiles(*(IndexFile(folder / f"{stem}.faissindex") for folder in (self._folder, work)))

    @cached_property
    def embed(self) -> ChunkEmbedder:
        return ChunkEmbedder(self.project, self.embedder)

    @property
    def empty(self) -> IndexFile:
        """The trained index."""
        return self._empty.holding(self._empty_key) or self._empty.published

    @property
    def added(self) -> IndexFile:
        """The filled index."""
        return self._added.holding(self._added_key) or self._added.published

    def is_trained(self) -> bool:
        return self._empty.holding(self._empty_key) is not None

    def is_filled(self) -> bool:
        return self.is_trained() and self._added.holding(self._added_key) is not None

    def require(self, task_name: str) -> None:
        """An error unless index-train or index-add has run under these settings."""
        if task_name == "index-train":
            file, is_done = self._empty.published, self.is_trained()
        else:
            file, is_done = self._added.published, self.is_filled()
        if not is_done:
            state = (
                "was made with other data, settings or embedder" if file.key else "is missing or incomplete"
            )
            raise MissingFileError(f"{file.path} {state}: run {task_name} first")

    def check_sizes(self) -> None:
        def loaded(table: ChunkTable, fraction: float) -> int:
            whole, rest = divmod(len(table), self.project.block_size)
            return whole * int(fraction * self.project.block_size) + int(fraction * rest)

        self.settings.check_training_size(loaded(self._sampled, self._train_share), len(self.chunks))
        if not loaded(self.chunks, self._add_share):
            raise OptionError(f"`index_add_load_fraction={self._add_share}` adds no chunk: raise it")

    def train(self, run: RunBlocks, *, validating: bool) -> None:
        index = kinds.new_index(self.settings.index_str, self.embedder.width)
        blocks, delete = self._embedding_blocks(), self.settings.index_delete_training_embeddings
        done = self.is_trained()
        needed = not done and not index.is_trained
        if (validating or needed or not delete) and not run(blocks, Embedding(self._sampled, self.embed)):
            return
        path = self._embedding_work() / self._vectors_name
        if needed or not delete:
            with atomic_write(path) as file:
                for _, vectors in self._read(blocks, self._train_share):
                    file.write(vectors.data)
        if needed:
            try:
                index.train(np.memmap(path, np.float32, "r").reshape(-1, index.d))
            except RuntimeError as error:
                raise OptionError(
                    f"the index {self.settings.index_str} cannot be trained: {kinds.reason(error)}"
                ) from None
        if not done:
            self._empty.staged.write(index, self._empty_key(), {})
        if delete:
            shutil.rmtree(self._embedding_work(), ignore_errors=True)

    def add(self, run: RunBlocks, *, validating: bool) -> None:
        done, delete = self.is_filled(), self.settings.index_delete_added_codes
        if done and delete and not validating:
            shutil.rmtree(self._code_work(), ignore_errors=True)  # A run may have stopped before it did.
            return
        blocks = self._code_blocks()
        probes = None if self.exact else lambda: self._probes
        if not run(blocks, _Coding(self.chunks, self.embed, self.empty, probes, self._add_share)) or done:
            return
        index = kinds.fill(self.empty.read(), self._read(blocks, self._add_share), gaps=self._add_share < 1)
        facts: dict[str, Any] = {"nprobe": 0}
        if not self.exact:
            used = (block for block in blocks if _loaded(block, self._add_share))
            parts = (Nearest(*(blocks.read(block, name) for name in Nearest._fields)) for block in used)
            exact, ef_search = reduce(Nearest.joined, parts), self.settings.query_ef_search
            own = probe_ids(len(self.chunks))
            nprobe, _ = tune(index, self._probes, own, exact, nprobe=None, ef_search=ef_search)
            facts = {"nprobe": nprobe, "probes": self._probes, **exact._asdict()}
        self._added.staged.write(index, self._added_key(), facts)
        if delete:
            shutil.rmtree(self._code_work(), ignore_errors=True)

    def training_changes(self) -> Changes:
        """What publishes the trained index, and keeps or deletes the embeddings."""
        blocks, folder = self._embedding_blocks(), self.project.index_dir / "train_emb"
        changes = Changes()
        if not self.settings.index_delete_training_embeddings:
            changes = blocks.changes()
            if (vectors := self._embedding_work() / self._vectors_name).exists():
                changes.moves[vectors] = folder / vectors.name
        if self.empty is self._empty.staged:
            changes.moves |= self._empty.staged.moves_to(self._empty.published)
            if self.settings.index_delete_training_embeddings:
                changes.removals = [*blocks.published_files(), *folder.glob("train_?.???.bin")]
        return changes

    def adding_changes(self) -> Changes:
        """What publishes the filled index, and keeps or deletes the codes."""
        blocks, delete = self._code_blocks(), self.settings.index_delete_added_codes
        changes = Changes() if delete else blocks.changes()
        if self.added is self._added.staged:
            changes.moves |= self._added.staged.moves_to(self._added.published)
            if delete:
                changes.removals = blocks.published_files()
        return changes

    def effort(self) -> dict[str, int]:
        nprobe = self.settings.query_nprobe or int(self.added.fact("nprobe"))
        return {"nprobe": nprobe, "ef_search": self.settings.query_ef_search}

    def measure(self) -> dict[str, Any]:
        """The recall of the filled index, searched as the settings say."""
        if self.exact:
            return {"exact": True, "recall_at_10": 1.0}
        exact, own = Nearest(*map(self.added.fact, Nearest._fields)), probe_ids(len(self.chunks))
        nprobe, recall = tune(self.added.read(), self.added.fact("probes"), own, exact, **self.effort())
        return {"exact": False, "recall_at_10": recall, "nprobe": nprobe}

    @cached_property
    def _probes(self) -> np.ndarray:
        return self.embed(self.chunks.tokens(probe_ids(len(self.chunks))))

    def _read(self, blocks: Blocks, fraction: float) -> Iterator[tuple[int, np.ndarray]]:
        for block in blocks:
            if count := _loaded(block, fraction):
                yield block.start, blocks.read(block, "data", slice(count))

    def _embedding_work(self) -> Path:
        return work_folder(self.project, "index-train", [self._embedding_key(), self.project.block_size])

    def _embedding_blocks(self) -> Blocks:
        folder, size = self.project.index_dir / "train_emb/blocks", self.project.block_size
        return Blocks(folder, len(self._sampled), size, self._embedding_key(), self._embedding_work())

    def _code_work(self) -> Path:
        return work_folder(self.project, "index-add", self._added_key())

    def _code_blocks(self) -> Blocks:
        folder, size = self._folder / "add_codes", self.project.block_size
        return Blocks(folder, len(self.chunks), size, self._added_key(), self._code_work())

    def _embedding_key(self) -> str:
        return content_key([self._sampled.key, self.embedder.identity])

    def _empty_key(self) -> str:
        settings = [self.settings.index_str, self.settings.index_ntrain, self._train_share]
        return content_key([self._embedding_key(), self.project.block_size, *settings])

    def _added_key(self) -> str:
        return content_key([self._empty_key(), int(self.empty.fact("digest")), self._add_share])
