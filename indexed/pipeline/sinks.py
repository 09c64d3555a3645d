"""How a worker's tokens reach the .bin files, in input order, without passing through the parent."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from indexed.executors.base import Executor, Paused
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


def sink_for(executor: Executor, space: Workspace, starts: Sequence[int]) -> Sink:
    return InPlaceSink([str(space.tokens(output)) for output in range(len(starts))], tuple(starts))
