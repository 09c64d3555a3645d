"""How a worker's tokens reach the .bin files, in input order."""

import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from indexed.errors import WorkerError
from indexed.executors.base import Executor, Paused
from indexed.format.manifest import Block
from indexed.pipeline.report import UnitReport
from indexed.pipeline.workspace import Workspace


class Sink(ABC):
    @abstractmethod
    def put(self, report: UnitReport, tokens: list[memoryview]) -> Any:
        """In a worker: store a unit's tokens, one buffer for each file. Returns the unit's result."""

    def answerer(self) -> Callable[[Any], Any] | None:
        """In the parent: what answers the workers' questions."""
        return None

    def collect(self, result: Any) -> UnitReport:
        """In the parent, in unit order: once this returns, the unit's tokens are in the files."""
        return result


def write_at(path: str, data: memoryview, offset: int) -> None:
    # Without O_CREAT: a run whose folder was taken over must fail, not start a file with holes.
    descriptor = os.open(path, os.O_WRONLY)
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class InPlaceSink(Sink):
    """A worker asks for its offsets and writes there. That is safe on one machine only."""

    paths: Sequence[str]
    starts: Sequence[int]

    def put(self, report: UnitReport, tokens: list[memoryview]) -> Paused:
        def write(offsets: list[int]) -> UnitReport:
            for path, data, offset in zip(self.paths, tokens, offsets, strict=True):
                write_at(path, data, offset)
            return report

        return Paused([len(data) for data in tokens], write)

    def answerer(self) -> Callable[[list[int]], list[int]]:
        ends = list(self.starts)

        def reserve(sizes: list[int]) -> list[int]:
            offsets = ends.copy()
            ends[:] = [offset + size for offset, size in zip(offsets, sizes, strict=True)]
            return offsets

        return reserve


class PartFileSink(Sink):
    """A worker writes a file of its own, and the parent appends it. That is safe on a shared folder."""

    def __init__(self, folder: Path, paths: Sequence[str], starts: Sequence[int]) -> None:
        self._folder, self._paths, self._ends = folder, paths, list(starts)

    def put(self, report: UnitReport, tokens: list[memoryview]) -> tuple[UnitReport, str]:
        # Each attempt has its own name: a node that was given up for lost may still be writing.
        part = self._folder / uuid.uuid4().hex
        part.touch(exist_ok=False)
        offset = 0
        for data in tokens:
            write_at(str(part), data, offset)
            offset += len(data)
        return report, part.name

    def collect(self, result: tuple[UnitReport, str]) -> UnitReport:
        report, part = result[0], self._folder / result[1]
        if not part.exists():
            raise WorkerError(f"a node wrote {part}, but it is not there: all nodes must share that folder")
        with open(part, "rb") as file:
            for output, piece in enumerate(report.pieces):
                data = file.read(piece.block.size)
                if Block.of(data) != piece.block:
                    raise WorkerError(
                        f"{part} differs from what its node wrote; "
                        "check the shared file system, and repeat the command"
                    )
                write_at(self._paths[output], memoryview(data), self._ends[output])
                self._ends[output] += len(data)
        part.unlink()
        return report


def sink_for(executor: Executor, space: Workspace, starts: Sequence[int]) -> Sink:
    paths, parts = [str(space.tokens(output)) for output in range(len(starts))], space.folder / "parts"
    shutil.rmtree(parts, ignore_errors=True)  # A killed run's.
    if executor.is_local:
        return InPlaceSink(paths, tuple(starts))
    parts.mkdir(exist_ok=True)
    return PartFileSink(parts, paths, starts)
