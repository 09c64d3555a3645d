"""The parts that a map task leaves for the reduce task: DeepSpeed's files, each with a stamp."""

import json
import warnings
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from indexed.curriculum.files import SUM, StampedFiles, Table, read_numbers
from indexed.curriculum.metrics import Metric
from indexed.curriculum.stamps import SampleIdentity
from indexed.errors import FormatError, IndexedWarning, MissingFileError
from indexed.samples.data import array_digest
from indexed.storage.atomic import StrPath
from indexed.storage.commit import recover

_FAULTS_SHOWN = 10


class Part(NamedTuple):
    worker: int
    thread: int
    samples: range

    def prefix(self, save: StrPath, metric: Metric) -> str:
        what = SUM if metric.accumulate else "sample_to_metric"
        return str(
            Path(save, metric.name, f"worker{self.worker}_thread{self.thread}", f"{metric.name}_{what}")
        )


def _divided(samples: range, count: int) -> list[range]:
    edges = np.linspace(samples.start, samples.stop, count + 1, dtype=np.int64)
    return [range(*pair) for pair in pairwise(edges.tolist())]


def all_parts(samples: int, workers: int, threads: int) -> list[Part]:
    return [
        Part(worker, thread, piece)
        for worker, share in enumerate(_divided(range(samples), workers))
        for thread, piece in enumerate(_divided(share, threads))
    ]


def _stamp(identity: SampleIdentity, metric: Metric, part: Part, values: np.ndarray) -> dict[str, Any]:
    """The fields that a reduce compares one by one."""
    return {
        "version": 1,
        "data": identity.class_key,
        "range of samples": [part.samples.start, part.samples.stop],
        "metric": metric.version,
        "content": array_digest(values.astype(np.int64, copy=False)),
    }


def write_part(
    save: StrPath, identity: SampleIdentity, metric: Metric, part: Part, values: np.ndarray
) -> None:
    prefix = part.prefix(save, metric)
    stamp = _stamp(identity, metric, part, values) | {"samples": identity.record}
    lengths = [len(values)] if metric.accumulate else np.ones(len(values), np.int32)
    with StampedFiles(Path(f"{prefix}.stamp")) as files:
        files.add_table(prefix, Table(values, lengths, always_int64=True))
        files.add_stamp(Path(f"{prefix}.stamp"), json.dumps(stamp).encode())


def _read_part(
    save: StrPath, identity: SampleIdentity, metric: Metric, part: Part, size: int
) -> np.ndarray | str:
    """The part's values, or what is wrong with it."""
    prefix = part.prefix(save, metric)
    recover(f"{prefix}.stamp")
    try:
        values = read_numbers(prefix)
        stamp = dict(json.loads(path.read_bytes())) if (path := Path(f"{prefix}.stamp")).exists() else None
    except MissingFileError:
        return "is missing"
    except (ValueError, TypeError):
        return "is damaged"
    if stamp is None:
        message = (
            f"parts of {metric.name} have no stamp, as DeepSpeed's have none: only their sizes are checked"
        )
        warnings.warn(message, IndexedWarning, stacklevel=2)
    elif fields := [
        name for name, value in _stamp(identity, metric, part, values).items() if stamp.get(name) != value
    ]:
        return f"is stale: its {fields[0]} differs"
    elif identity.contradicts(stamp.get("samples", {})):
        return "is stale: its data differs"
    return values if len(values) == size else f"is stale: it has {len(values)} values, not {size}"


def join_parts(
    save: StrPath, identity: SampleIdentity, metric: Metric, parts: Sequence[Part], blank: np.ndarray
) -> np.ndarray:
    joined = blank.copy() if metric.accumulate else np.empty(parts[-1].samples.stop, np.int64)
    faults = []
    for part in parts:
        values = _read_part(save, identity, metric, part, len(blank if metric.accumulate else part.samples))
        if isinstance(values, str):
            redo = f"`worker_id={part.worker}` `specific_threads={part.thread}`"
            faults.append(f"{Path(part.prefix(save, metric)).parent} {values} (map it again with {redo})")
        elif metric.accumulate:
            joined += values.astype(np.int64)
        else:
            joined[part.samples.start : part.samples.stop] = values
    if faults:
        shown = "".join(f"\n  {fault}" for fault in faults[:_FAULTS_SHOWN])
        raise FormatError(f"{len(faults)} of {len(parts)} map parts cannot be reduced:{shown}")
    return joined
