"""Folders of HDF5 blocks. Each block is whole or absent, and holds the key of the settings that made it."""

import math
import random
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexed.errors import FormatError, MissingDependencyError, MissingFileError, OptionError
from indexed.executors.base import Executor, Task
from indexed.format.shards import Shard
from indexed.retro.publishing import Changes
from indexed.storage.atomic import StagingFolder, publish

OnBlocks = Callable[[int, int], object]  # Gets the blocks done, and the blocks to do.

_BLOCK_NAME = re.compile(r"\d+-\d+\.hdf5")
_MISSING_SHOWN = 5


def open_hdf5(path: Path, mode: str = "r") -> Any:
    try:
        import h5py
    except ImportError:
        raise MissingDependencyError.of("h5py", "Retro") from None
    # No file changes once it has its name, and many cluster file systems refuse locks.
    return h5py.File(path, mode, locking=False)


@contextmanager
def write_hdf5(path: Path, key: str) -> Iterator[Any]:
    """An open file that replaces `path`, marked with `key`, if the block ends without an error."""
    with StagingFolder(path) as folder:
        staged = Path(folder, "file")
        with open_hdf5(staged, "w") as file:
            yield file
            file.attrs["key"] = key
        publish(staged, path)


def stored_key(path: Path) -> str | None:
    """None for a file that is absent, unreadable or another program's."""
    try:
        with open_hdf5(path) as file:
            return file.attrs.get("key")
    except (OSError, KeyError):
        return None


class Block(NamedTuple):
    start: int
    end: int
    path: Path


@dataclass(frozen=True)
class Blocks:
    """`total` rows in blocks of `size`. `key` is a `content_key` of all that decides their content.

    A task's `start()` returns a function from a `Block` to a dict of its arrays. Without an executor
    it runs in this process.

    A build writes new blocks to `work`, and they reach `folder` when it publishes. `copy` is another
    folder with the same blocks, such as that of a dataset which has moved since.
    """

    folder: Path
    total: int
    size: int
    key: str
    work: Path | None = None
    copy: Path | None = None

    def __len__(self) -> int:
        return -(-self.total // self.size)

    def __iter__(self) -> Iterator[Block]:
        return map(self.holding, range(0, self.total, self.size))

    def holding(self, row: int) -> Block:
        start = row - row % self.size
        end = min(start + self.size, self.total)
        # Not log10: Megatron's names follow this quotient's rounding.
        digits = math.ceil(math.log(self.total) / math.log(10)) + 1
        return Block(start, end, self.folder / f"{start:0{digits}}-{end:0{digits}}.hdf5")

    def missing(self, shard: Shard | None = None) -> list[Block]:
        return [block for block in self._share(shard) if self.find(block) is None]

    def find(self, block: Block) -> Path | None:
        paths = (folder / block.path.name for folder in (self.folder, self.work, self.copy) if folder)
        return next((path for path in paths if stored_key(path) == self.key), None)

    def require(self, task_name: str) -> None:
        """An error unless all blocks are there. `task_name` is the task that makes them."""
        if missing := self.missing():
            names = ", ".join(block.path.name for block in missing[:_MISSING_SHOWN])
            if len(missing) > _MISSING_SHOWN:
                names += ", ..."
            raise MissingFileError(
                f"{self.folder} lacks {len(missing):,} of its {len(self):,} blocks for these settings "
                f"({names}): run {task_name} first"
            )

    def write(self, block: Block, arrays: Mapping[str, np.ndarray]) -> None:
        with write_hdf5((self.work or self.folder) / block.path.name, self.key) as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array)

    @contextmanager
    def open(self, block: Block) -> Iterator[Any]:
        path = block.path if self.work is None else self.find(block) or block.path
        with open_hdf5(path) as file:
            if file.attrs.get("key") != self.key:
                raise FormatError(f"{path} was made with other settings: run its task again")
            yield file

    def read(self, block: Block, name: str, rows: Any = ()) -> np.ndarray:
        with self.open(block) as file:
            return file[name][rows]

    def published_files(self) -> list[Path]:
        """All blocks in `folder`, whatever made them."""
        return sorted(path for path in self.folder.glob("*.hdf5") if _BLOCK_NAME.fullmatch(path.name))

    def changes(self) -> Changes:
        """What leaves `folder` with these blocks and no others. Nothing, if some are not made yet."""
        found = {block.path: path for block in self if (path := self.find(block))}
        if self.work is None or len(found) < len(self):
            return Changes()
        moves = {}
        for final, path in found.items():
            if path.parent == self.copy and path != final:
                with StagingFolder(self.work / path.name) as folder:
                    publish(shutil.copyfile(path, folder / "file"), self.work / path.name)
            if path != final:
                moves[self.work / path.name] = final
        # Megatron's readers take every block in a folder, so those of another size must go.
        return Changes(moves, removals=[path for path in self.published_files() if path not in found])

    def run(
        self,
        task: Task,
        *,
        executor: Executor | None = None,
        shard: Shard | None = None,
        progress: OnBlocks | None = None,
    ) -> int:
        """Make the missing blocks, or only those of `shard`. Returns how many that was."""
        return _run_on_blocks(_Writing(self, task), self.missing(shard), executor, progress)

    def validate(
        self,
        task: Task,
        fraction: float,
        *,
        task_name: str,
        executor: Executor | None = None,
        shard: Shard | None = None,
        progress: OnBlocks | None = None,
        same: Callable[[np.ndarray, np.ndarray], bool] = np.array_equal,
    ) -> int:
        """Compute a random `fraction` of the blocks again and compare them. Returns how many that was."""
        if not 0 < fraction <= 1:
            raise OptionError(f"`validate` must be above 0 and at most 1, not {fraction}")
        self.require(task_name)
        share = self._share(shard)
        chosen = sorted(random.SystemRandom().sample(share, math.ceil(fraction * len(share))))
        return _run_on_blocks(_Comparing(self, task, task_name, same), chosen, executor, progress)

    def _share(self, shard: Shard | None) -> list[Block]:
        # A share of all blocks, not of the missing ones, so that shards may start at any time.
        return list(self)[shard.number :: shard.total] if shard else list(self)


@dataclass(frozen=True)
class _Writing:
    blocks: Blocks
    task: Task

    def start(self) -> Callable[[Block], None]:
        compute = self.task.start()
        return lambda block: self.blocks.write(block, compute(block))


@dataclass(frozen=True)
class _Comparing:
    blocks: Blocks
    task: Task
    task_name: str
    same: Callable[[np.ndarray, np.ndarray], bool]

    def start(self) -> Callable[[Block], None]:
        compute = self.task.start()

        def compare(block: Block) -> None:
            for name, array in compute(block).items():
                stored = self.blocks.read(block, name)
                if stored.shape != array.shape or not self.same(stored, array):
                    raise FormatError(
                        f"{name} in {self.blocks.find(block)} differs from a fresh computation: "
                        f"delete the file and run {self.task_name} again"
                    )

        return compare


def _run_on_blocks(
    task: Task, blocks: list[Block], executor: Executor | None, progress: OnBlocks | None
) -> int:
    if blocks:
        results = executor.map(task, blocks) if executor else map(task.start(), blocks)
        for done, _ in enumerate(results, 1):
            if progress:
                progress(done, len(blocks))
    return len(blocks)
