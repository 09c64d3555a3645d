"""Divides a job's input into parts, which one worker each reads and encodes without the parent.

A part is one file, a run of small files, or some bytes or row groups of a large one. A large file that can
be read only from its start would keep all other workers waiting, so the parent deals that out in units.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from indexed.errors import InputError
from indexed.executors.base import Executor
from indexed.format.manifest import Input
from indexed.pipeline.job import Job
from indexed.pipeline.journal import JobState
from indexed.pipeline.sharding import positions
from indexed.text.inputs.columnar import row_group_ends
from indexed.text.inputs.remote import is_url
from indexed.text.inputs.sources import Source
from indexed.text.inputs.units import is_plain

# Where the input allows, a part has up to this many units, and each worker gets at least this many parts.
_UNITS_IN_A_PART = 32
_PARTS_PER_WORKER = 4
# Each request to a cluster costs the parent milliseconds.
_UNITS_IN_A_CLUSTERS_PART = 128
# One parent decompresses enough for about this many workers that run the kernels.
_WORKERS_FED_BY_PARENT = 8
_NEAR_THE_SHORTEST = 1.25
_COMPRESSION_RATIO = 3
# Opening a local file costs about as much as this share of a unit, and opening a URL as much as a unit.
_FILES_IN_A_UNIT = 64
_MANY_FILES = 32


class Slice(NamedTuple):
    """The records of a source that start between two positions. Without `stop`, up to its share's end."""

    source: Source
    start: int
    stop: int | None
    bytes_before: int  # Of the stored file, for progress.

    def as_input(self) -> Input:
        source = self.source
        return Input(
            source.label, source.format, source.size, source.version, (self.bytes_before, source.size or 0)
        )


class Part(NamedTuple):
    first_source: int
    slices: list[Slice]  # One for each source from that one on.
    weight: int  # About the bytes of text in it.


class Stage(NamedTuple):
    """Neighbouring sources that reach the workers in the same way."""

    sources: range
    in_parts: bool


def stored_bytes(source: Source) -> int:
    return source.share[1] - source.share[0] if source.share else source.size or 0


def _text_bytes(source: Source, stored: int) -> int:
    is_packed = source.compression or source.format == "parquet"
    return stored * _COMPRESSION_RATIO if is_packed else stored


@dataclass(frozen=True)
class Plan:
    """The parts do not depend on how far the job is, so a later run finds those that an earlier one began."""

    job: Job
    stages: list[Stage]
    part_bytes: int
    row_groups: dict[int, list[int]]  # Where they end, in those Parquet files that are divided.

    def parts(self, sources: range, state: JobState) -> Iterator[Part]:
        """What is left of these sources after the units in `state`."""
        return self._parts_from(sources, state.cursor.source, state.cursor.position, state.bytes_of_source)

    def _parts_from(self, sources: range, source: int, position: int, bytes_done: int) -> Iterator[Part]:
        for part in self._all_parts(sources):
            passed = source - part.first_source
            if passed < 0:
                yield part
            elif passed < len(part.slices):
                first, *rest = part.slices[passed:]
                if first.stop is not None and first.stop <= position:
                    continue  # A slice with a stop is alone in its part.
                if first.start < position:
                    first = first._replace(start=position, bytes_before=bytes_done)
                yield Part(source, [first, *rest], part.weight)

    def _all_parts(self, sources: range) -> Iterator[Part]:
        unit_bytes = self.job.recipe.unit_bytes()
        run: list[Slice] = []
        run_weight = 0
        for number in sources:
            source = self.job.sources[number]
            weight = _text_bytes(source, stored_bytes(source))
            slices = self._slices(number) if weight > self.part_bytes else None
            weight += unit_bytes if is_url(source.path) else unit_bytes // _FILES_IN_A_UNIT
            if run and run_weight + weight > self.part_bytes:
                yield Part(number - len(run), run, run_weight)
                run, run_weight = [], 0
            if slices is None:
                run.append(Slice(source, 0, None, source.share[0] if source.share else 0))
                run_weight += weight
            else:
                yield from (Part(number, [each], self.part_bytes) for each in slices)
        if run:
            yield Part(sources.stop - len(run), run, run_weight)

    def _slices(self, number: int) -> Iterator[Slice] | None:
        """None if the source cannot be divided."""
        source, step = self.job.sources[number], self.part_bytes
        if number in self.row_groups:
            return _row_group_slices(source, self.row_groups[number], step)
        if not is_plain(source, self.job.reading):
            return None
        start, stop = positions(source, self.job.reading)
        end = (source.size or 0) if stop is None else stop
        return (Slice(source, first, min(first + step, end), first) for first in range(start, end, step))


def _row_group_slices(source: Source, ends: list[int], part_bytes: int) -> Iterator[Slice]:
    size, start = source.size or 0, 0
    for end in ends:
        if end == ends[-1] or _text_bytes(source, size * (end - start) // ends[-1]) >= part_bytes:
            yield Slice(source, start, end, size * start // ends[-1])
            start = end


def _gains_from_parts(job: Job, executor: Executor, total: int) -> bool:
    """Local workers write units in place, which saves a copy. That wins while the parent has little to do."""
    count = len(job.sources)
    if not executor.is_local or (count > _MANY_FILES and total < count * job.recipe.unit_bytes()):
        return True
    return executor.workers > 1 and count > 1 and not all(is_plain(each, job.reading) for each in job.sources)


def _row_groups(source: Source) -> list[int]:
    try:
        return row_group_ends(source)
    except (InputError, OSError):
        return []  # Whoever reads the file reports that, in its turn.


def _most_rows(ends: list[int]) -> float:
    """The share of a file's rows that its largest group has."""
    return max(end - start for start, end in pairwise([0, *ends])) / ends[-1]


class Lump(NamedTuple):
    """The largest stretch of a source that one worker would have to read alone."""

    weight: float
    source_weight: int
    source: int


def sources_to_deal(lumps: list[Lump], total: int, *, workers: int, fed: int) -> set[int]:
    """The fewest sources that the parent must deal out, to `fed` workers, for a time near the shortest."""
    lumps = sorted(lumps, reverse=True)
    dealt_weights = accumulate((lump.source_weight for lump in lumps), initial=0)
    largest_left = [*(lump.weight for lump in lumps), 0]
    times = [
        dealt / fed + max(largest, (total - dealt) / workers)
        for dealt, largest in zip(dealt_weights, largest_left, strict=True)
    ]
    good_enough = _NEAR_THE_SHORTEST * min(times)
    count = next(count for count, time in enumerate(times) if time <= good_enough)
    return {lump.source for lump in lumps[:count]}


def plan_parts(job: Job, executor: Executor) -> Plan:
    unit_bytes = job.recipe.unit_bytes()
    weights = [_text_bytes(source, stored_bytes(source)) for source in job.sources]
    total = sum(weights)
    if not _gains_from_parts(job, executor, total):
        return Plan(job, [Stage(range(len(weights)), in_parts=False)], unit_bytes, {})
    workers = executor.count_workers()
    most_units = _UNITS_IN_A_PART if executor.is_local else _UNITS_IN_A_CLUSTERS_PART
    fair_share = total // (workers * _PARTS_PER_WORKER)
    # In steps of two, so that mending a file seldom moves the parts.
    part_bytes = unit_bytes
    while part_bytes * 2 <= min(fair_share, unit_bytes * most_units):
        part_bytes *= 2
    row_groups = {
        number: _row_groups(source)
        for number, source in enumerate(job.sources)
        if source.format == "parquet" and not source.share and weights[number] > max(fair_share, part_bytes)
    }
    row_groups = {number: ends for number, ends in row_groups.items() if ends}
    lumps = [
        Lump(weight * _most_rows(row_groups[number]) if number in row_groups else weight, weight, number)
        for number, weight in enumerate(weights)
        if weight > part_bytes and not is_plain(job.sources[number], job.reading)
    ]
    if not executor.is_local:
        workers = max(workers, _WORKERS_FED_BY_PARENT)  # The cluster may still be growing.
    fed = workers if job.recipe.is_slow() else min(workers, _WORKERS_FED_BY_PARENT)
    dealt = sources_to_deal(lumps, total, workers=workers, fed=fed)
    stages = []
    for in_parts, group in groupby(
        range(len(weights)), lambda number: number not in dealt and job.sources[number].size is not None
    ):
        numbers = list(group)
        stages.append(Stage(range(numbers[0], numbers[-1] + 1), in_parts))
    return Plan(job, stages, part_bytes, row_groups)
